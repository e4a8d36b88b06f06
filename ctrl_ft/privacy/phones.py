"""Tell a phone number from a date, a price, a sum or an order's number, without knowing its country.

Nearly any ten digits are a valid number somewhere. So one counts only if its form or a word beside it says that it is
a phone number. Other numbers may follow it closely, so each run of digits is read up to each of its groups.
"""

import re
from collections.abc import Container, Iterator
from typing import NamedTuple

import regex

from ctrl_ft.privacy import captions, numbering
from ctrl_ft.privacy.kinds import Found

_FEWEST_DIGITS = 7  # A local number. So many at the end are the same with a country's code and without.
_MOST_DIGITS = 17  # Fifteen by E.164, after the prefix for a call abroad.
_COMPLETE = 9  # After so many digits, a change of punctuation ends the number.
_NEAR = 1  # Words between "call" and a number that leave no doubt what it is about.

_HOUR = r"\d\d?(?:[ ]?[AaPp]\.?[Mm]\b|h\b|:\d\d\b)"  # As in 9am or 10:30.
_RUN = re.compile(
    rf"""
    (?<!\d) (?= (?:\(?\+[ ]?)? \(? \d (?:\W{{0,3}}\d){{6}} )
    (?: \(?\+[ ]? )? (?: \( (?=\d{{1,5}}\)) )? \d{{1,17}} (?!\d)
    (?: (?! \.0\b )                                        # Tables write a whole number with .0 at its end.
        (?: [ ]?[/-][ ]? | [ .+] | \)?[ .-]?\( (?=\d{{1,5}}\)) | \)[ .-]? )
        (?!{_HOUR}) \d{{1,17}} (?!\d)
    ){{0,9}}
    """,
    re.VERBOSE | re.ASCII,
)
_GROUP = re.compile(r"\d+")
_PLUS_BETWEEN_GROUPS = re.compile(r"(?<=\d)\+")
_IN_A_QUERY = re.compile(r"[?&][\w.-]+=\S*\Z")  # There a plus is a space.
_WITHIN_A_CODE = re.compile(r"(?:\d[A-Za-z]+|\b[A-Z]{1,2})\Z")  # As in the part number AB415-555-0142.
_JOINED_BEFORE = re.compile(r"(?:[A-Za-z]|[0-9A-Za-z]_|\d[.:/-])\Z")
_JOINED_AFTER = re.compile(
    rf"""
      [A-WYZa-wyz]                                         # An x begins an extension.
    | _[0-9A-Za-z]
    | (?!\.0\b) [.:+-] (?!{_HOUR}) \d
    | /\d\d?/
    """,
    re.VERBOSE,
)
_IN_GROUPS = re.compile(r"[ .()-]")
_AFTER_ANOTHER_NUMBER = re.compile(r"(?!1\b)[1-9]\d*[ -](?:\D*\d){10}")  # As in "12 415-555-0142".
_ANOTHER_GROUP = re.compile(r" \d")
_ONE_MORE_GROUP = re.compile(r"[.-]\d{1,4}(?![\w:.-])")  # As in the part number 415-555-0142-22.
_LONG_GROUP = re.compile(r"[.-]\d{3}")
_JOINED_BY_HABIT = re.compile(r"(?:\d{4}/|\b(?:on|at|or))\Z")  # In a list of numbers, or where a space is left out.
_IN_A_FRACTION = re.compile(r"\d\.\Z")
_ENDS_HYPHENATED = re.compile(r"[.-]\d+\Z")
_CODE_GOES_ON = re.compile(r"[A-Za-z]{1,3}\d(?<!x\d)(?<!ext\d)|[Ee][+-]\d")  # As in a hash, or 1234567E-9.

_SAYS_PHONE = regex.compile(
    r"""
      \b (?: (?:tele|cell|mobile|home|work|day)?phone(?:no|num|number)? | tel | tél | tlf | tfn | ph | mob | mobile
           | cell | call | caller | callback[ ]n\w+ | dial | ring | rang | fax | sms | reach | contact
           | hotline | helpline | landline
           | (?<!\b(?:the|this|a)[ ]) text (?!") | whats[ ]?app | wa\.me | telegram | msisdn
           | (?:my|his|her|our|their|new|home|work) [ ] (?:number|no) ) (?:s|ed|ing)? \b
    | \b (?: t[eé]l[eé](?:f|ph)[oó]n | handy | mobil | (?:an)?ruf | m[oó]vil | celular | cellulare | ll[aá]m | ligu
           | appel | chiam | [ck]onta[ckt]t | contác?t | contat | av[ií]s[ae] | l[ií]nea\b
           | (?:mi|meu|mon|mio) [ ] n[uú]m[eé]ro | meine[ ]nummer )
    | \bтел | звон | τηλ | تلفن | تماس | موبایل | همراه | شماره[ ]من | هاتف | جوال | اتصل | رقمي | טלפון | điện[ ]thoại
    | फ\u093c?ोन | मोबाइल | कॉल | संपर्क | मेरा[ ]नंबर | ফোন | মোবাইল | โทร | เบอร์
    | 电话 | 電話 | 手机 | 手機 | 致电 | 拨打 | 联系 | 携帯 | 連絡 | 전화 | 연락 | 휴대폰
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
_SAYS_PHONE_AFTER = re.compile(
    r" is (?:my|his|her|our|their) (?:new |home |work )?(?:number|phone|mobile|cell)\b| ?\((?:mobile|cell|phone|fax)\)"
)
_WORD = re.compile(r"[^\W\d_]+")
# A mark, a name, or a short word such as "on" or "is". After a noun such as "seat", the number is that noun's.
_LEADS_TO_A_NUMBER = regex.compile(r"(?:[^a-z\s]|\b(?:\w{1,3}|\p{Lu}\w+|under|unter|number|please|\w*[^\0-z]\w*))\s*\Z")
_CURRENCY_BEFORE = re.compile(r"[$€£¥₹]\s?\Z")
_UNIT_AFTER = re.compile(r"(?:,\d\d?)?\s?(?:[%€£$¥₹元円](?!\s?\d)|(?:USD|EUR|GBP|dollars|euros|times|bytes|ms|руб)\b)")
_OPERATOR_BEFORE = re.compile(r"\d\s?[*^%]\s?\Z|=\s\Z")
_OPERATOR_AFTER = re.compile(r"\s?[=*^]\s?\d|\s?[+-] \d+(?![\w:])")


class _Reading(NamedTuple):
    """A run of digits, read up to the end of one of its groups."""

    number: str
    digits: str
    after: str  # The text that follows it.

    @property
    def key(self) -> str:
        return self.digits[-_FEWEST_DIGITS:]


def _readings(text: str, start: int, run: str) -> list[_Reading]:
    """Return the readings that have the length of a phone number, longest first."""
    readings = []
    digits = ""
    for group in _GROUP.finditer(run):
        digits += group[0]
        if _FEWEST_DIGITS <= len(digits) <= _MOST_DIGITS:
            end = start + group.end()
            readings.append(_Reading(run[: group.end()], digits, text[end : end + captions.CONTEXT]))
    return readings[::-1]


def _is_known(reading: _Reading, before: str, known: Container[str]) -> bool:
    """Whether it ends like a phone number that was found elsewhere, and is no date or decimal."""
    if reading.key not in known or _AFTER_ANOTHER_NUMBER.match(reading.number):
        return False
    is_cut_out = _IN_A_FRACTION.search(before) or _LONG_GROUP.match(reading.after)
    return not is_cut_out and not numbering.is_something_else(reading.number)


def _is_unmistakable(reading: _Reading, before: str) -> bool:
    """Whether it has a form that hardly any other number has, so that no mark beside it matters."""
    if _CODE_GOES_ON.match(reading.after) or numbering.is_something_else(reading.number):
        return False
    if "+" in reading.number:
        is_a_sum = before[-1:].isdigit() and reading.number[1:].isdigit()
        return not is_a_sum and numbering.is_international(reading.number)
    goes_on = _ONE_MORE_GROUP.match(reading.after)
    return numbering.is_north_american(reading.number) and not goes_on and not _WITHIN_A_CODE.search(before)


def _is_likely(reading: _Reading, before: str) -> bool:
    """Whether it is a valid number that stands by itself, outside of any code or sum."""
    number, _, after = reading
    if _JOINED_BEFORE.search(before) or _JOINED_AFTER.match(after) or _UNIT_AFTER.match(after):
        return False
    may_be_a_term = number[0] not in "0("
    if may_be_a_term and (_OPERATOR_BEFORE.search(before) or _OPERATOR_AFTER.match(after)):
        return False
    if numbering.is_something_else(number):
        return False
    return numbering.is_international(number) or numbering.is_national(number, before, after)


def _whole(readings: list[_Reading]) -> _Reading:
    """Return the reading up to the first clear end, such as the dash of "020 7946 0958 - 24 hours"."""
    for reading in reversed(readings):
        ends = (" ", "/") if _ENDS_HYPHENATED.search(reading.number) else (" -", " /", "/")
        if len(reading.digits) >= _COMPLETE and reading.after.startswith(ends):
            return reading
    return readings[0]


def _is_named(reading: _Reading, before: str, sentence: str) -> bool:
    """Whether a word such as "call" says that it is a phone number."""
    number, _, after = reading
    cues = list(_SAYS_PHONE.finditer(sentence))
    if not cues and not _SAYS_PHONE_AFTER.match(after):
        return False
    if numbering.is_something_else(number) or _UNIT_AFTER.match(after):
        return False
    if _CODE_GOES_ON.match(after) or _LONG_GROUP.match(after):
        return False
    between = sentence[cues[-1].end() :] if cues else ""
    if _JOINED_BEFORE.search(before) and between and not _JOINED_BY_HABIT.search(before):
        return False
    if len(_WORD.findall(between)) <= _NEAR or _LEADS_TO_A_NUMBER.search(between):
        return True
    return bool(_IN_GROUPS.search(number)) or numbering.is_valid_in_a_common_region(number)


def _is_called_other(reading: _Reading, caption: captions.Caption) -> bool:
    """Whether it is the number of an order or the like. After "Orders:", one in groups is the number to call."""
    if not caption.other or caption.is_an_aside:
        return False
    return not (caption.is_a_topic and _IN_GROUPS.search(reading.number))


def _best(readings: list[_Reading], before: str, known: Container[str]) -> _Reading | None:
    """Return the reading that is a phone number, if one is."""
    for reading in readings:
        if _is_known(reading, before, known):
            return reading
    whole = _whole(readings)
    caption = captions.read(before, whole.after)
    is_denied = _is_called_other(whole, caption) or _CURRENCY_BEFORE.search(before)
    if is_denied and "+" not in whole.number:
        return None
    unmistakable = [reading for reading in readings if _is_unmistakable(reading, before)]
    if unmistakable:
        return whole if whole in unmistakable else unmistakable[0]
    if is_denied:
        return None
    is_named = _is_named(whole, before, caption.sentence)
    if is_named and not _ANOTHER_GROUP.match(whole.after):
        return whole
    for reading in [whole, *readings]:
        if _is_likely(reading, before):
            return reading
    return whole if is_named else None


def find(text: str, context: str, known: Container[str]) -> Iterator[Found]:
    """Yield the phone numbers in a decoded text. One whose key is `known` counts wherever it stands."""
    place = 0
    while match := _RUN.search(text, place):
        start = match.start()
        before = captions.text_before(text, start, context)
        parts = _PLUS_BETWEEN_GROUPS.split(match[0])
        run = " ".join(parts) if _IN_A_QUERY.search(before) else parts[0]
        readings = _readings(text, start, run)
        best = _best(readings, before, known) if readings else None
        place = start + len(best.number) if best else start + 1
        if best:
            yield Found(start, place, "phone number", best.key)
