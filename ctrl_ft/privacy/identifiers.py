"""Find whatever may identify a person or a thing: e-mail addresses, URLs, long numbers and keys.

This is for telling whether a sample repeats one from the training text, where a false alarm costs little.
"""

import re
from collections.abc import Iterable, Iterator

from ctrl_ft.text import words

LONGEST, SHORTEST = 256, 6
# Each kind begins only at the start of a word and is bounded, so a search is linear in the text.
_KINDS = {
    "address": r"[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,6}",
    "url": r"(?:https?://|www\.|(?:[\w-]{1,63}\.){1,4}(?:com|org|net|io|edu|gov)\b/)[^\s<>\"']{0,200}[\w/]",
    "date": r"(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{4}|[12]\d{3}-[12]\d{3})(?![\w-]|\.\d)",
    "key": r"(?=(?:[a-z_-]*+\d){3}|(?=[a-z_-]*+\d)[a-z0-9_-]{20})(?=[\d_-]*+[a-z])[a-z0-9_-]{8,200}+(?![a-z0-9_-])",
    "number": r"(?<!\d )\d(?:[ ().-]{0,2}\d){6,18}(?![ ().-]{0,2}\d)|\d(?:[().-]{0,2}\d){6,100}",
}
_ANY = re.compile(
    "(?<![a-z0-9_-])(?:" + "|".join(_KINDS.values()) + r")|(?<=[a-z]-)" + f"(?:{_KINDS['number']})", re.I | re.A
)
_DATE, _NUMBER = re.compile(_KINDS["date"]), re.compile(r"[\d ().-]+")
_HINT = re.compile(r"[@\d/]|www\.", re.I)


def find(text: str) -> Iterator[str]:
    """As they are spelled. Dates and round numbers are passed over, since unrelated texts share them."""
    if _HINT.search(text):
        found = _ANY.finditer(words.ascii_digits(text))
        rare = (each for each in found if not _DATE.fullmatch(each[0]) and len(set(key(each[0]))) > 2)
        yield from (text[each.start() : each.end()] for each in rare)


def key(identifier: str) -> str:
    """One spelling for all of its spellings: a number is its digits, and a URL has no scheme."""
    if _NUMBER.fullmatch(identifier := words.ascii_digits(identifier)):
        return re.sub(r"\D", "", identifier)
    return re.sub(r"^(https?://)?(www\.)?", "", identifier.casefold()).rstrip("/")[:LONGEST]


def masked(identifier: str) -> str:
    """With stars for all its letters and digits but the last two."""
    return re.sub(r"\w", "*", identifier[:-2]) + identifier[-2:]


def mask_in(text: str, found: Iterable[str]) -> str:
    """Each character keeps its place."""
    for identifier in sorted(found, key=len, reverse=True):
        text = text.replace(identifier, masked(identifier))
    return text
