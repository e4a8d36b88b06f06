"""Read a text through the escapes of URLs, HTML, JSON and Markdown, and find the way back to its own characters.

JSON is read in this way too, and not parsed. So it may be nested in a string, quoted in prose or cut into passages,
and it keeps its layout. A span of the decoded text covers whole escapes, so replacing it leaves the JSON valid.
"""

import bisect
import html
import json
import re
import urllib.parse
from collections.abc import Iterator
from typing import NamedTuple

from ctrl_ft.text import words

_MOST_LAYERS = 4  # Enough for a URL in a URL, in JSON in a JSON string.

_HEX = "[0-9A-Fa-f]"
_PERCENT = rf"%[0-7]{_HEX}|%[C-Fc-f]{_HEX}(?:%[89ABab]{_HEX}){{1,3}}"  # One character of UTF-8.
_ENTITY = rf"&\#[0-9]{{1,7}};?|&\#[Xx]{_HEX}{{1,6}};?|&[A-Za-z]{{2,8}};"
_INVISIBLE = "[\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]"  # Soft hyphens, marks of direction.
_BACKSLASH = rf"""\\u[Dd][89ABab]{_HEX}{{2}}\\u{_HEX}{{4}}|\\u{_HEX}{{4}}|\\x{_HEX}{{2}}|\\[bfnrt"'\\/@_.+()*-]"""
_ESCAPE = re.compile(f"{_PERCENT}|{_ENTITY}|{_INVISIBLE}|{_BACKSLASH}")
_ESCAPE_OUTSIDE_JSON = re.compile(f"{_PERCENT}|{_ENTITY}|{_INVISIBLE}")

_PLAIN_PUNCTUATION = str.maketrans(
    dict.fromkeys("\xa0\u2002\u2003\u2007\u2009\u200a\u202f\u3000", " ")
    | dict.fromkeys("\u2010\u2011\u2012\u2013\u2212\uff0d", "-")
    | {"\uff08": "(", "\uff09": ")", "\uff0b": "+", "\uff0e": ".", "\uff20": "@", "\ufe6b": "@"}
)


class _Escape(NamedTuple):
    start: int  # In the decoded text.
    end: int
    spelled_start: int  # In the text that was decoded.
    spelled_end: int


def _meaning(escape: str) -> str:
    """Return the text that an escape stands for."""
    if escape.startswith("%"):
        return urllib.parse.unquote(escape)
    if escape.startswith("&"):
        return html.unescape(escape)
    if escape.startswith("\\x"):
        return chr(int(escape[2:], 16))
    if escape.startswith("\\"):
        return str(json.loads(f'"{escape}"')) if escape[1].isalpha() else escape[1]
    return ""


def _decode_once(text: str, pattern: re.Pattern[str]) -> tuple[str, list[_Escape]]:
    """Return the text with one layer of escapes decoded, and where those were."""
    escapes: list[_Escape] = []

    def decode(match: re.Match[str]) -> str:
        meaning = _meaning(match[0])
        saved = escapes[-1].spelled_end - escapes[-1].end if escapes else 0
        start = match.start() - saved
        escapes.append(_Escape(start, start + len(meaning), *match.span()))
        return meaning

    return pattern.sub(decode, text), escapes


def _spelling(escapes: list[_Escape], place: int) -> tuple[int, int]:
    """Return the span that spelled the character at `place`, before these escapes were decoded."""
    count = bisect.bisect_right(escapes, place, key=lambda escape: escape.start)
    if count:
        last = escapes[count - 1]
        if place < last.end:
            return last.spelled_start, last.spelled_end
        place += last.spelled_end - last.end
    return place, place + 1


class Decoded:
    """`text` has no escapes and no invisible characters, and has ASCII's digits, spaces and hyphens."""

    def __init__(self, spelled: str) -> None:
        self._layers: list[list[_Escape]] = []
        text = spelled
        pattern = _ESCAPE
        while len(self._layers) < _MOST_LAYERS and pattern.search(text):
            holds_more_json = '\\"' in text or "%5C" in text  # Otherwise a decoded backslash is just a backslash.
            text, escapes = _decode_once(text, pattern)
            self._layers.append(escapes)
            pattern = _ESCAPE if holds_more_json else _ESCAPE_OUTSIDE_JSON
        self.text = text if text.isascii() else words.ascii_digits(text).translate(_PLAIN_PUNCTUATION)

    def spelled_span(self, start: int, end: int) -> tuple[int, int]:
        """Return the span of the original text that spells `text[start:end]`."""
        for escapes in reversed(self._layers):
            start, _ = _spelling(escapes, start)
            _, end = _spelling(escapes, end - 1)
        return start, end

    def alphanumeric_spans(self) -> Iterator[tuple[int, int]]:
        """Yield the span of the original text that spells each letter and digit."""
        for place, character in enumerate(self.text):
            if character.isalnum():
                yield self.spelled_span(place, place + 1)
