"""Read one value of a tool call, as JSON, as Python, or with a template's own quotes around its strings."""

import json
import math
import re
from typing import Any

from ctrl_ft.tokenizers.calls import PYTHON_QUOTE

CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
# A backslash and what follows it, in a syntax that Python and llguidance share. As in Python, an unknown one stays.
ESCAPE = r"""\\(?:u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|x[0-9a-fA-F]{2}|[uUx][^0-9a-fA-F'"\\]|[^uUx])"""
# The next character or two between each of Python's quotes.
# Some templates escape nothing, so `'O'Brien'` is one string.
CHARACTERS = {
    "'": rf"(?:[^'\\]|{ESCAPE}|'[^'\\,:)\]}}])",
    '"': rf'(?:[^"\\]|{ESCAPE})',
}
# What reads as exactly one character there.
ONE_CHARACTER = r"""(?s:.|\\(?:u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2}|[\\'"/bfnrt]))"""
BARE_KEY = r"[^\x00-\x20'\x22<>(){}\[\],:][^\x00-\x1f<>(){}\[\],:]*"  # Of an object, where strings have own quotes.
_SHORT_ESCAPES = dict(zip("\\'\"/bfnrt", "\\'\"/\b\f\n\r\t", strict=True))
_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"


class Cursor:
    """The part of a text that is still to be parsed."""

    def __init__(self, text: str) -> None:
        self.rest = text

    def take(self, *options: str | None) -> str:
        """Consume and return the longest of the options that comes next. Raises ValueError if none does."""
        matching = [option for option in options if option is not None and self.rest.startswith(option)]
        longest = max(matching, key=len)
        self.skip(len(longest))
        return longest

    def take_match(self, pattern: str) -> str:
        """Consume and return the match of a regex that comes next. Raises ValueError if there is none."""
        found = re.match(pattern, self.rest)
        if not found:
            raise ValueError(f"expected {pattern}")
        self.skip(found.end())
        return found[0]

    def take_until(self, mark: str) -> str:
        """Consume and return the text before the next `mark`. Raises ValueError if there is none."""
        return self.take(self.rest[: self.rest.index(mark)])

    def skip(self, length: int) -> None:
        self.rest = self.rest[length:]


def _character(escape: re.Match[str]) -> str:
    body = escape[0][1:]
    if len(body) > 2:
        return chr(int(body[1:], 16))
    return _SHORT_ESCAPES.get(body, escape[0])


def unescaped(text: str) -> str:
    """Return a text with the escapes of JSON and Python decoded. Half of a surrogate pair stays as it is."""
    decoded = re.sub(ESCAPE, _character, text)
    return decoded.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def is_read_as_it_stands(text: str, quote: str) -> bool:
    """Whether a text can stand in one of Python's quotes with nothing escaped."""
    return bool(re.fullmatch(f"{CHARACTERS[quote]}*", text)) and unescaped(text) == text


def is_bare_key(key: str) -> bool:
    """Whether the key of an object can stand without quotes."""
    return bool(re.fullmatch(BARE_KEY, key))


def _finite(spelling: str) -> float:
    number = float(spelling)
    if not math.isfinite(number):
        raise ValueError(f"{spelling} is no number of JSON")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def read_json(cursor: Cursor) -> Any:
    """Consume and return a value in JSON. Raises ValueError if none comes next."""
    value, length = _DECODER.raw_decode(cursor.rest)
    cursor.skip(length)
    return value


def spelled_by(text: str) -> Any:
    """Return the value that a whole text spells, as JSON or as one of Python's constants, or else the text itself."""
    if text in CONSTANTS:
        return CONSTANTS[text]
    try:
        value = _DECODER.decode(text)
    except ValueError:
        return text
    return text if isinstance(value, str) else value


def _read_string(cursor: Cursor, quote: str) -> str:
    opening = cursor.take(quote, *CHARACTERS)
    if opening in CHARACTERS:
        text = unescaped(cursor.take_match(f"{CHARACTERS[opening]}*"))
    else:
        text = cursor.take_until(quote)
    cursor.take(opening)
    return text


def _read_list(cursor: Cursor, quote: str) -> list[Any]:
    cursor.take("[")
    items = []
    while not cursor.rest.startswith("]"):
        items.append(read_quoted(cursor, quote))
        cursor.take_match(r", ?|(?=\])")
    cursor.take("]")
    return items


def _read_object(cursor: Cursor, quote: str) -> dict[str, Any]:
    cursor.take("{")
    members = {}
    while not cursor.rest.startswith("}"):
        is_quoted = quote == PYTHON_QUOTE or cursor.rest.startswith((quote, *CHARACTERS))
        key = _read_string(cursor, quote) if is_quoted else cursor.take_match(BARE_KEY)
        cursor.take(":", ": ")
        members[key] = read_quoted(cursor, quote)
        cursor.take_match(r", ?|(?=\})")
    cursor.take("}")
    return members


def read_quoted(cursor: Cursor, quote: str) -> Any:
    """Consume and return a value whose strings stand in `quote` or in Python's quotes. Raises ValueError otherwise."""
    if cursor.rest.startswith((quote, *CHARACTERS)):
        return _read_string(cursor, quote)
    if cursor.rest.startswith("["):
        return _read_list(cursor, quote)
    if cursor.rest.startswith("{"):
        return _read_object(cursor, quote)
    if cursor.rest.startswith(tuple(CONSTANTS)):
        return CONSTANTS[cursor.take(*CONSTANTS)]
    return _DECODER.decode(cursor.take_match(_NUMBER))
