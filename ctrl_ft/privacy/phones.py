"""Tell a phone number from a date, a price, a sum or an order's number, without knowing its country.

Nearly any ten digits are a valid number somewhere. So one counts only if its form, a word before it or the script
around it says that it is a phone number. libphonenumber knows each country's numbers.
"""

import functools
import re

import phonenumbers
import regex

# Groups parted by spaces come first, and those parted by hyphens or dots last, so a number that follows stays apart.
CANDIDATE = (
    r"(?:\+ ?)?(?:\d{3,5} ?/ ?|0\d{1,3}-(?=\d{2,3} \d\d \d\d))?(?:\(\+?\d{1,5}\)[ .-]?|\d{1,8} |\d{1,4}-?(?=\()){0,7}"
    r"\d{1,15}(?:(?:[.-]| - )\d{1,10}){0,5}"
)
CONTEXT = 40  # Characters on either side of a number that may say what it is.

_SAYS_PHONE = regex.compile(
    r"\b(?:\w*phone|tel|tél|tlf|tfn|ph|call|dial|ring|rang|mob|mobile|cell|fax|text|sms|reach|contact|hotline|landline"
    r"|whatsapp|telegram|(?:my|his|her|our|their|new|home|work) (?:number|no))(?:s|ed|ing)?\b"
    r"|\b(?:t[eé]l[eé](?:f|ph)[oó]n|handy|mobil|(?:an)?ruf|m[oó]vil|celular|cellulare|ll[aá]m|ligu|appel|chiam)"
    r"|\b(?:[ck]onta[ckt]t|contác?t|contat|av[ií]s[ae]|l[ií]nea\b|(?:mi|meu|mon|mio) n[uú]m[eé]ro|meine nummer)"
    r"|\bтел|звон|τηλ|تلفن|تماس|موبایل|همراه|شماره من|هاتف|جوال|اتصل|رقمي|טלפון|điện thoại"
    r"|फ\u093c?ोन|मोबाइल|कॉल|संपर्क|मेरा नंबर|ফোন|মোবাইল|โทร|เบอร์"
    r"|电话|電話|手机|手機|致电|拨打|联系|携帯|連絡|전화|연락|휴대폰",
    regex.IGNORECASE,
)
_SAYS_OTHER = regex.compile(
    r"(?:\b(?:order|invoice|ref|reference|isbn|issn|id|sku|part|serial|tracking|ticket|case|account|policy|version)"
    r"(?: (?:number|no|id))?(?: is)?|订单号?|شماره سفارش|заказа?)[\s.:#№-]*$|[$€£¥₹=*^%]\s?$",
    regex.IGNORECASE,
)
_FOLLOWS_AN_AMOUNT = re.compile(r"\s?(?:[=*^%€£$¥₹元円]|[+-] \d|(?:USD|EUR|GBP|dollars|euros|times|bytes|руб)\b)|,\d")
_NO_PHONE = re.compile(
    r"\d{4}([-/.])\d\d?\1\d\d?(?: .*)?|\d\d?([-/. ])\d\d?\2(?:19|20)\d\d(?: .*)?|(?:19|20)\d\d(?:[ /-]+(?:19|20)\d\d)+"
    r"|(?!\+\d{1,3}\.\d{8})[^.]+\.[^.]+|\d{1,3}(?:\.\d{1,3}){3}|\d{5}-\d{4}|\d+ - \d+|0123456789|.*\b\d \d \d\b.*"
)  # Dates, years, decimals, IP addresses, US postcodes, differences, and lists of digits.
_NORTH_AMERICAN = re.compile(
    r"(?:1[ .-]?)?(?:\([2-9]\d\d\)[ -]?\d{3}[ .-]?|[2-9]\d\d([.-])\d{3}\1|[2-9]\d\d \d{3}-)\d{4}"
)
_NATIONAL = re.compile(r"\(?0[1-9].*|\(\d{2,4}\).*|8[ -]?\(?\d{3}\)?[ -]\d{3}[ -]\d\d[ -]\d\d")  # With a trunk prefix.
_REGIONS_OF_GROUPS = {
    (3, 3, 4): ["US"],
    (5, 5): ["IN"],
    (3, 4, 4): ["CN"],
    (2, 3, 2, 2): ["ES", "PL"],
    (3, 2, 2, 2): ["ES"],
}
_NUMBERS_BEFORE, _NUMBERS_AFTER, _SERIES = re.compile(r"(?: \d+)+ \Z"), re.compile(r"\A(?: \d+)+ "), 4
_REGIONS_OF_SCRIPTS = {
    regex.compile(rf"\p{{{script}}}"): regions.split()
    for script, regions in {"Han": "CN", "Devanagari": "IN NP", "Cyrillic": "RU", "Arabic": "IR"}.items()
}
_COMMON_REGIONS = "GB DE FR IT IR PK EG SA JP KR TH ID NG BD IN AU BR TR US".split()  # noqa: SIM905


@functools.lru_cache(4096)
def _is_valid(number: str, region: str | None, has_the_length: bool = False) -> bool:
    try:
        parsed = phonenumbers.parse(number, region)
    except phonenumbers.NumberParseException:
        return False
    if has_the_length:
        return phonenumbers.is_possible_number_with_reason(parsed) == phonenumbers.ValidationResult.IS_POSSIBLE
    return phonenumbers.is_valid_number(parsed)


def _is_in_a_series(lengths: tuple[int, ...], before: str, after: str) -> bool:
    """Among many numbers, some have the grouping of a phone number by chance. In a list of phone numbers, all do."""
    neighbours = "".join(_NUMBERS_BEFORE.findall(before) + _NUMBERS_AFTER.findall(after)).split()
    return len(neighbours) >= _SERIES and any(len(each) not in lengths for each in neighbours)


def is_phone(number: str, before: str, after: str) -> bool:
    """`number` has ASCII digits, and stands between the texts `before` and `after`."""
    groups = re.findall(r"\d+", number)
    count = sum(map(len, groups))
    if not 7 <= count <= 16 or _NO_PHONE.fullmatch(number) or len(set("".join(groups))) < 3:
        return False
    if _SAYS_OTHER.search(before.removesuffix("=")) or _FOLLOWS_AN_AMOUNT.match(after):
        return False
    if _NORTH_AMERICAN.fullmatch(number) or _SAYS_PHONE.search(re.split(r"[.!?]\s+(?=[A-Z])", before)[-1]):
        return True
    if international := re.match(r"\(?\+(?! )|\+ (?=\d{1,3} )|00(?=[1-9])", number):
        is_grouped = len(groups) > 1 and "+" in number
        return _is_valid(f"+{number[international.end() :]}", None, has_the_length=is_grouped)
    lengths = tuple(map(len, groups))
    is_by_chance = number == " ".join(groups) and _is_in_a_series(lengths, before, after)
    regions = [] if is_by_chance else [*_REGIONS_OF_GROUPS.get(lengths, ())]
    if count >= 9 + (len(groups) == 1) and _NATIONAL.fullmatch(number):
        regions += ["RU"] if number[0] == "8" else _COMMON_REGIONS
    elif count >= 10 and not (around := before + after).isascii():
        regions += (each for script, own in _REGIONS_OF_SCRIPTS.items() if script.search(around) for each in own)
    return any(_is_valid(number, region) for region in regions)
