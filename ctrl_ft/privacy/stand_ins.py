"""Stand-ins for personal identifiers: of the same shape and script, but never real.

An address is at example.com. A phone or card number begins with 000, and an IBAN has the check digits 00. The rest is
drawn without a look at the identifier, so it cannot be traced back. It is a multiple of 997, which marks it as ours.
"""

import random
import re
import unicodedata

from stdnum import luhn

from ctrl_ft.privacy import personal
from ctrl_ft.privacy.personal import Found
from ctrl_ft.text import words

_SIGNATURE, _ZEROS = 997, 3
_MOST_DIGITS = {"e-mail address": 6, "phone number": 6, "card number": 12, "IBAN": 11}  # Those that are drawn.
_MOST_REMEMBERED = 100_000  # In one document.
_HINT = re.compile(r"user\d|(?:[0\u0660-\U0001fbf9](?<=\d)\W{0,3}){3}")
_SHAPE = re.compile(r"user(\d+)@example\.com|(?<!\d)((?:[A-Za-z]{2}(?=00))?(?:0\W{0,3}){3}\d(?:\W{0,3}\d){3,30})")
_DIGIT, _GROUP, _NEXT_GROUP = re.compile(r"\d"), re.compile(r"\d+"), re.compile(r"\W{0,3}\d")


def _zero_of(spelled: str) -> int:
    """The code point of 0 in the script of its digits."""
    digit = next((character for character in spelled if character.isdecimal()), "0")
    return ord(digit) - unicodedata.digit(digit)


def _in_the_shape_of(spelled: str, found: Found, number: int) -> str:
    if found.kind == "e-mail address":
        return f"user{number}@example.com"
    kept = 2 if found.kind == "IBAN" else 0  # Its country.
    count, zero = sum(map(str.isalnum, spelled[kept:])), _zero_of(spelled)
    digits = iter(str(number).zfill(count)[3 - count :].zfill(count))
    return spelled[:kept] + "".join(chr(zero + int(next(digits))) if c.isalnum() else c for c in spelled[kept:])


class StandIns:
    """An identifier gets the same one until `forget` is called, at the end of a document."""

    def __init__(self, rng: random.Random) -> None:
        self._rng, self._numbers, self._taken = rng, dict[str, int](), set[int]()
        self.replaced: list[tuple[Found, str]] = []  # Each with how it was spelled. The caller may empty this.

    def forget(self) -> None:
        self._numbers.clear()
        self._taken.clear()

    def _drawn(self, found: Found, spelled: str) -> int:
        digits = min(_MOST_DIGITS[found.kind], sum(map(str.isalnum, spelled)) - _ZEROS)
        for _ in range(100):
            number = _SIGNATURE * self._rng.randrange(1, 10 ** max(digits, 4) // _SIGNATURE + 1)
            stand_in = _in_the_shape_of(spelled, found, number)
            is_real = luhn.is_valid(str(number)) if found.kind == "card number" else personal.is_an_iban(stand_in)
            if not is_real and number not in self._taken:
                break
        if len(self._numbers) >= _MOST_REMEMBERED:
            self.forget()
        self._taken.add(number)
        return number

    def applied(self, text: str, context: str = "", only_known: bool = False) -> str:
        """The text with stand-ins. With `only_known`, an identifier that has none yet stays."""
        parts, at = [], 0
        for found in personal.find(text, context, self._numbers):
            spelled = text[found.start : found.end]
            if (only_known and found.key not in self._numbers) or not blanked(spelled).strip("+( "):
                continue
            if found.key not in self._numbers:
                self._numbers[found.key] = self._drawn(found, spelled)
            parts += [text[at : found.start], _in_the_shape_of(spelled, found, self._numbers[found.key])]
            at = found.end
            self.replaced.append((found, spelled))
        return "".join(parts) + text[at:]


def blanked(text: str) -> str:
    """With spaces in place of its stand-ins, so that texts compare equal whichever they drew."""
    if not _HINT.search(text):
        return text
    plain, characters, at = words.ascii_digits(text), list(text), 0
    while match := _SHAPE.search(plain, at):
        at, number = match.start() + 1, 0
        for group in _GROUP.finditer(plain, match.start(), match.end()):  # Other numbers may follow it.
            number = number * 10 ** len(group[0]) + int(group[0])
            goes_on = (_DIGIT if int(group[0]) else _NEXT_GROUP).match(plain, group.end())  # Zeros may begin another.
            if number and not number % _SIGNATURE and not goes_on:
                at = match.end() if match[1] else group.end()
        if at > match.start() + 1:
            characters[match.start() : at] = " " * (at - match.start())
    return "".join(characters)
