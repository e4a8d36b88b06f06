"""Fake values for personal identifiers, in the same shape and script.

A fake value is a fixed prefix and a random number. That number is sampled without a look at the identifier, so it
cannot be traced back. It is a multiple of 997, which marks the value as fake.
"""

import random
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stdnum import luhn

from ctrl_ft.privacy import ibans, personal
from ctrl_ft.privacy.escapes import Decoded
from ctrl_ft.privacy.kinds import Found, Kind

_SIGNATURE = 997
_PHONE_PREFIX = "009"  # No emergency number begins so, as 000 to 003 do, and it leads to no country when 0 follows.
_JSON_PHONE_PREFIX = "4900"  # A JSON number cannot begin with 0. Ten digits that begin so are valid in two regions.
_CARD_PREFIX = "8010"  # No card network's. It has no leading 0, so that a JSON number stays one.
_IBAN_PREFIX = "000"  # No IBAN has the check digits 00.
_COUNTRY_LETTERS = 2  # An IBAN keeps them.
_FEWEST_RANDOM_DIGITS = 4  # Three would leave only 997 itself.
_MOST_RANDOM_DIGITS: dict[Kind, int] = {"e-mail address": 6, "phone number": 6, "card number": 12, "IBAN": 11}
_MOST_ATTEMPTS = 100  # Then two short numbers share a fake value.
_MOST_REMEMBERED = 100_000  # In one document.

_JSON_CONTEXT = 120  # Characters, to reach over deep indentation.
_BEFORE_A_JSON_VALUE = re.compile(r"""(?:\A|["'] ?:|\[|(?:["'\]}\d]|null|true|false),)\s*-?\Z""")
_AFTER_A_JSON_NUMBER = re.compile(r"(?:\.\d+)?\s*(?:[,\]}]|\Z)")

_GAP = r"\W{0,3}"
_DIGIT = re.compile(r"\d")
_GROUP = re.compile(r"\d+")
_NEXT_GROUP = re.compile(rf"{_GAP}\d")
_FAKE = re.compile(
    rf"""
      user (?P<address> \d{{1,6}} ) @example\.com
    | (?<!\d) (?: {_GAP.join(_PHONE_PREFIX)} | {_GAP.join(_JSON_PHONE_PREFIX)} ) (?P<phone> (?:{_GAP}\d){{4,20}} )
    | (?<!\d) {_GAP.join(_CARD_PREFIX)} (?P<card> (?:{_GAP}\d){{8,20}} )
    | (?<!\d) (?: [A-Za-z]{{2}} (?=00) )? (?P<zeros> (?:0{_GAP}){{3}} \d (?:{_GAP}\d){{3,30}} )
    """,
    re.VERBOSE,
)
_HINT = re.compile(rf"user\d|\d{_GAP}\d")


class _Fake(NamedTuple):
    prefix: str
    number: int

    def digits(self, count: int) -> str:
        """Return its digits, with zeros after the prefix so that there are at least `count`."""
        return self.prefix + str(self.number).zfill(count - len(self.prefix))


def _zero_of(spelled: str) -> int:
    """Return the code point of 0 in the script of a text's digits."""
    digit = next((character for character in spelled if character.isdecimal()), "0")
    return ord(digit) - unicodedata.digit(digit)


def _digit_spans(spelled: str, kind: Kind) -> list[tuple[int, int]]:
    """Return the spans of an identifier that its fake value fills with digits."""
    spans = list(Decoded(spelled).alphanumeric_spans())
    return spans[_COUNTRY_LETTERS:] if kind == "IBAN" else spans


def _in_the_shape_of(spelled: str, kind: Kind, fake: _Fake) -> str:
    """Return the fake value with the punctuation of an identifier, and in the script of its digits."""
    if kind == "e-mail address":
        return f"user{fake.number}@example.com"
    spans = _digit_spans(spelled, kind)
    zero = _zero_of(spelled)
    digits = [chr(zero + int(digit)) for digit in fake.digits(len(spans))]
    parts = []
    place = 0
    for (start, end), digit in zip(spans, digits, strict=False):
        parts += [spelled[place:start], digit]
        place = end
    return "".join(parts + digits[len(spans) :])  # A short spelling of a longer number has too few places.


def _is_a_json_number(text: str, context: str, found: Found) -> bool:
    spelled = text[found.start : found.end]
    if not spelled.isascii() or not spelled.isdigit() or spelled.startswith("0"):
        return False
    before = context + text[max(0, found.start - _JSON_CONTEXT) : found.start]
    after = text[found.end : found.end + _JSON_CONTEXT]
    return bool(_BEFORE_A_JSON_VALUE.search(Decoded(before).text) and _AFTER_A_JSON_NUMBER.match(Decoded(after).text))


def _could_be_real(spelled: str, kind: Kind, fake: _Fake) -> bool:
    """Whether the fake value of a card number or an IBAN has valid check digits by chance."""
    if kind == "card number":
        return bool(luhn.is_valid(fake.digits(len(_digit_spans(spelled, kind)))))
    return kind == "IBAN" and ibans.has_valid_check_digits(Decoded(_in_the_shape_of(spelled, kind, fake)).text)


def _begins_with_a_signed_number(number: int) -> bool:
    """Whether its first digits are a multiple of 997 too, so that `blanked` might take it to end there."""
    digits = str(number)
    return any(int(digits[:count]) % _SIGNATURE == 0 for count in range(1, len(digits)))


class Surrogates:
    """An identifier gets the same fake value until `forget` is called, at the end of a document."""

    def __init__(self, rng: random.Random) -> None:
        self._rng = rng
        self._fakes: dict[str, _Fake] = {}
        self._taken: set[int] = set()

    def forget(self) -> None:
        self._fakes.clear()
        self._taken.clear()

    def find(self, texts: Sequence[str], contexts: Sequence[str]) -> list[list[Found]]:
        """Return the identifiers of each text that are not fake already. Each context is the text just before."""
        found = personal.find_in_all(texts, contexts, self._fakes.keys())
        return [_real_ones(text, its_own) for text, its_own in zip(texts, found, strict=True)]

    def replace(self, texts: Sequence[str], contexts: Sequence[str], found: Sequence[list[Found]]) -> list[str]:
        """Return the texts with fake values in place of what was `found` in each."""
        if len(self._fakes) >= _MOST_REMEMBERED:
            self.forget()
        json_numbers = {
            each.key
            for text, context, its_own in zip(texts, contexts, found, strict=True)
            for each in its_own
            if each.kind == "phone number" and _is_a_json_number(text, context, each)
        }
        return [self._replaced(text, its_own, json_numbers) for text, its_own in zip(texts, found, strict=True)]

    def applied(self, text: str) -> str:
        """Return the text with fake values in place of all its identifiers."""
        return self.replace([text], [""], self.find([text], [""]))[0]

    def _replaced(self, text: str, found: list[Found], json_numbers: set[str]) -> str:
        parts = []
        place = 0
        for start, end, kind, key in found:
            spelled = text[start:end]
            if key not in self._fakes:
                self._fakes[key] = self._sample(spelled, kind, _prefix(kind, key in json_numbers))
            elif key in json_numbers:  # It may have got a leading zero far earlier in a long document.
                self._fakes[key] = self._fakes[key]._replace(prefix=_JSON_PHONE_PREFIX)
            parts += [text[place:start], _in_the_shape_of(spelled, kind, self._fakes[key])]
            place = end
        return "".join(parts) + text[place:]

    def _sample(self, spelled: str, kind: Kind, prefix: str) -> _Fake:
        """Return a new fake value that fits the length of an identifier."""
        room = len(_digit_spans(spelled, kind)) - len(prefix)
        digits = max(_FEWEST_RANDOM_DIGITS, min(room, _MOST_RANDOM_DIGITS[kind]))
        attempts = 0
        while True:
            attempts += 1
            fake = _Fake(prefix, _SIGNATURE * self._rng.randint(1, 10**digits // _SIGNATURE))
            if _begins_with_a_signed_number(fake.number) or _could_be_real(spelled, kind, fake):
                continue
            if fake.number not in self._taken or attempts >= _MOST_ATTEMPTS:
                self._taken.add(fake.number)
                return fake


def _prefix(kind: Kind, is_a_json_number: bool) -> str:
    if kind == "phone number":
        return _JSON_PHONE_PREFIX if is_a_json_number else _PHONE_PREFIX
    return {"card number": _CARD_PREFIX, "IBAN": _IBAN_PREFIX, "e-mail address": ""}[kind]


def _real_ones(text: str, found: list[Found]) -> list[Found]:
    """Return those of a text's identifiers that are not fake values."""
    if not found:
        return found
    real = blanked(text)
    return [each for each in found if any(map(str.isalnum, Decoded(real[each.start : each.end]).text))]


def _signed_groups(match: re.Match[str], name: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield each number that a part of the match begins with and that is a multiple of 997, with its last group."""
    number = 0
    for group in _GROUP.finditer(match.string, *match.span(name)):
        number = number * 10 ** len(group[0]) + int(group[0])
        if number and number % _SIGNATURE == 0 and not _DIGIT.match(match.string, group.end()):
            yield number, group


def _end_of_the_fake(match: re.Match[str]) -> int | None:
    """Return where the fake value ends that the match begins with, if it is one. Other numbers may follow it."""
    if match["address"]:
        return match.end() if any(_signed_groups(match, "address")) else None
    if match["zeros"]:  # An IBAN, or any number in the records of earlier releases.
        groups = [group for _, group in _signed_groups(match, "zeros")]
        # A group of zeros that more digits follow may begin another.
        ends = [group.end() for group in groups if int(group[0]) or not _NEXT_GROUP.match(match.string, group.end())]
        return max(ends, default=None)
    name = "phone" if match["phone"] else "card"
    limit = 10 ** _MOST_RANDOM_DIGITS["phone number" if match["phone"] else "card number"]
    return next((group.end() for number, group in _signed_groups(match, name) if number < limit), None)


def blanked(text: str) -> str:
    """Return the text with spaces in place of its fake values, so that texts compare equal whichever they got."""
    if not _HINT.search(text):
        return text
    decoded = Decoded(text)
    parts = []
    copied = 0
    place = 0
    while match := _FAKE.search(decoded.text, place):
        fake_end = _end_of_the_fake(match)
        place = fake_end or match.start() + 1
        if fake_end:
            start, end = decoded.spelled_span(match.start(), fake_end)
            parts += [text[copied:start], " " * (end - start)]
            copied = end
    return "".join(parts) + text[copied:]
