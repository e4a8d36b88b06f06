"""Tell a payment card's number from that of an order, a parcel or a product.

One number in ten passes Luhn's check by chance. So that check counts only with an issuer's prefix or a word such as
"card", and not where the number is called something else.
"""

import re
from collections.abc import Container, Iterator

import regex
from stdnum import ean, luhn

from ctrl_ft.privacy import captions
from ctrl_ft.privacy.kinds import Found

_FEWEST_DIGITS = 12  # Maestro's shortest.
_MOST_DIGITS = 19  # By ISO/IEC 7812.
_FEWEST_BEFORE_A_GROUP = 14  # A shorter number that four more digits follow is only the start of one.

_SEPARATOR = r"(?:[ ]-[ ]|[ ]{1,2}|[._-])"
_CANDIDATE = re.compile(
    rf"""
    (?<![\d+]) [1-9] \d{{3,18}} (?!\d)
    (?: (?: {_SEPARATOR} | \n(?=\d{{4}}) ) \d{{1,13}} (?!\d) ){{0,4}}
    """,
    re.VERBOSE,
)
_USUAL_LAYOUT = re.compile(rf"\d+|\d{{4}}({_SEPARATOR})(?:\d{{6}}\1\d{{4,5}}|\d{{4}}\1\d{{4}}(?:\1\d{{1,5}}){{0,2}})")
_GROUP = re.compile(r"\d+")
_ANOTHER_GROUP = re.compile(rf"{_SEPARATOR}\d{{4}}")
_JOINED_BEFORE = re.compile(r"(?:[A-Za-z]|\d[.-]|(?<![\w,])0,)\Z")  # It ends a longer code, or is a fraction.
_JOINED_AFTER = re.compile(r"[A-Za-z]|\.(?!0\b)\d")  # Tables write a whole number with .0 at its end.
_ISSUED = re.compile(
    r"""
      4 (?: \d{12} | \d{15} | \d{18} )                                   # Visa
    | (?: 2[2-7] | 5\d ) \d{14} | 220[0-4] \d{13,15}                     # Mastercard, Mir
    | 3[47] \d{13}                                                       # American Express
    | 3[0689] \d{12} | 3 \d{15} | 3[05689] \d{15,17}                     # Diners Club, JCB
    | (?: 2131 | 1800 ) \d{11}                                           # JCB's old ranges
    | 6 \d{15,18}                                                        # Discover, UnionPay, RuPay
    | (?: 5018 | 5020 | 5038 | 5893 | 6304 | 6759 | 676[1-3] ) \d{8,15}  # Maestro
    | 50[67] \d{15,16}                                                   # Verve
    | (?: 8[12]\d\d | 8600 | 9704 | 9792 | 9860 ) \d{12}                 # RuPay, Uzcard, Napas, Troy, Humo
    """,
    re.VERBOSE,
)
_SAYS_CARD = regex.compile(
    r"""
      \b (?: (?:master|credit|debit|bank|euro)?card(?:s|no|num|number)? | cc | ccn | pan
           | visa | amex | american\ express | maestro | jcb | diners | unionpay | rupay | uatp ) \b
    | karte | kaart | \bcart[ea]\b | cartão | tarjeta | \bkart[aıyu]?\b
    | карт | کارت | بطاق | कार्ड | 卡 | カード | 카드 | บัตร
    """,
    regex.VERBOSE | regex.IGNORECASE,
)
_MAY_BE_A_CARD = "", "account"  # A card's number is also called that of its account.


def _readings(candidate: re.Match[str]) -> Iterator[Found]:
    """Yield each start of the candidate that has a card's length, longest first. A date or a code may follow a card."""
    text = candidate.string
    start = candidate.start()
    groups = list(_GROUP.finditer(text, *candidate.span()))
    while groups:
        digits = "".join(group[0] for group in groups)
        end = groups.pop().end()
        is_cut_short = len(digits) < _FEWEST_BEFORE_A_GROUP and _ANOTHER_GROUP.match(text, end)
        if _FEWEST_DIGITS <= len(digits) <= _MOST_DIGITS and not is_cut_short:
            yield Found(start, end, "card number", digits)


def _looks_like_a_card(text: str, reading: Found, before: str) -> bool:
    """Whether its form alone shows it to be one."""
    spelled = text[reading.start : reading.end]
    if _JOINED_BEFORE.search(before) or _JOINED_AFTER.match(text, reading.end):
        return False
    is_a_barcode = len(spelled) == 13 and ean.is_valid(spelled)
    return bool(_ISSUED.fullmatch(reading.key) and _USUAL_LAYOUT.fullmatch(spelled)) and not is_a_barcode


def _at_the_start_of(candidate: re.Match[str], context: str, known: Container[str]) -> Found | None:
    """Return the card number that the candidate begins with, if there is one."""
    text = candidate.string
    readings = list(_readings(candidate))
    for reading in readings:
        if reading.key in known:
            return reading
    if not readings:
        return None

    before = captions.text_before(text, candidate.start(), context)
    caption = captions.read(before, text[candidate.end() : candidate.end() + captions.CONTEXT])
    is_named = bool(_SAYS_CARD.search(caption.sentence))
    is_grouped = not text[candidate.start() : readings[-1].end].isdigit()
    outweighs_the_caption = caption.is_an_aside and (is_grouped or is_named)
    if caption.other not in _MAY_BE_A_CARD and not outweighs_the_caption:
        return None

    checked = [reading for reading in readings if luhn.is_valid(reading.key)]
    likeliest_first = [reading for reading in checked if _looks_like_a_card(text, reading, before)]
    if is_named:
        likeliest_first += [reading for reading in checked if _ISSUED.fullmatch(reading.key)]
        likeliest_first += [reading for reading in readings if _ISSUED.fullmatch(reading.key)]  # It is mistyped.
        likeliest_first += checked
    return likeliest_first[0] if likeliest_first else None


def find(text: str, context: str, known: Container[str]) -> Iterator[Found]:
    """Yield the card numbers in a decoded text. One whose key is `known` counts wherever it stands."""
    place = 0
    while candidate := _CANDIDATE.search(text, place):
        found = _at_the_start_of(candidate, context, known)
        place = found.end if found else candidate.start() + 1
        if found:
            yield found
