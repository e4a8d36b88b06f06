"""Find IBANs, by their country's length and their check digits."""

import functools
import re
from collections.abc import Container, Iterator

from stdnum import numdb
from stdnum.iso7064 import mod_97_10

from ctrl_ft.privacy import captions
from ctrl_ft.privacy.kinds import Found
from ctrl_ft.text import words

_HEAD = 4  # The country and the check digits.
_CANDIDATE = re.compile(r"[A-Za-z]{2}[ ]?\d\d(?:[ .-]{0,2}[0-9A-Za-z]){11,30}")
_UNREGISTERED = re.compile(r"..\d{20,28}")  # Countries that the registry lacks, such as Iran, use only digits.
_CHARACTER = re.compile(r"[0-9A-Za-z]")


def _bare(spelled: str) -> str:
    return "".join(_CHARACTER.findall(spelled)).upper()


def has_valid_check_digits(spelled: str) -> bool:
    bare = _bare(words.ascii_digits(spelled))
    return bool(mod_97_10.is_valid(bare[_HEAD:] + bare[:_HEAD]))


@functools.cache
def _registered_length(country: str) -> int:
    """Return the length of a country's IBANs, or 0 if the registry lacks it."""
    _, properties = numdb.get("iban").info(country)[0]
    sizes = re.findall(r"\d+", properties.get("bban", ""))
    return _HEAD + sum(map(int, sizes)) if sizes else 0


def _at_the_start_of(candidate: re.Match[str], context: str, known: Container[str]) -> Found | None:
    """Return the IBAN that the candidate begins with, if there is one."""
    text = candidate.string
    start = candidate.start()
    bare = _bare(candidate[0])
    length = _registered_length(bare[:2])
    if not length and candidate[0][2].isdigit() and (unregistered := _UNREGISTERED.match(bare)):
        length = unregistered.end()
    if not 0 < length <= len(bare):
        return None
    end = list(_CHARACTER.finditer(text, *candidate.span()))[length - 1].end()
    found = Found(start, end, "IBAN", bare[:length])
    if found.key in known:
        return found

    before = captions.text_before(text, start, context).lower()
    begins_a_word = not _CHARACTER.match(before[-1:]) or before.endswith("iban")
    ends_a_word = not _CHARACTER.match(text, end)
    is_named = "iban" in before
    is_valid = has_valid_check_digits(found.key)
    if begins_a_word and ends_a_word:
        return found if is_named or is_valid else None
    return found if is_named and is_valid else None


def find(text: str, context: str, known: Container[str]) -> Iterator[Found]:
    """Yield the IBANs in a decoded text. A mistyped one counts too, if it is called an IBAN or its key is `known`."""
    place = 0
    while candidate := _CANDIDATE.search(text, place):
        found = _at_the_start_of(candidate, context, known)
        place = found.end if found else candidate.start() + 1
        if found:
            yield found
