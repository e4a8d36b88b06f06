"""JSON Lines, or one JSON array, without holding the file."""

import re
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from ctrl_ft.data.tables import rows
from ctrl_ft.data.tables.delimited import too_long
from ctrl_ft.data.tables.rows import Row, bad_row
from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import json_text
from ctrl_ft.tokenizers.conversation import is_conversation

_BLOCK = 1 << 16
_BETWEEN_ROWS = re.compile(r"[\s,]*")


def _values(name: str, file: TextIO) -> Iterator[tuple[int, Any, str | None]]:
    """Each with its line, and its fault if it has one."""
    decode, text, at, line, in_array = json_text.DECODER.raw_decode, "", 0, 1, False
    while True:
        start = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text[at : at + 1] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = decode(text, at)
            yield line, value, None
        except RecursionError:
            raise InputError(f"{name}, line {line}, nests too deeply to be a row. Fix or remove it.") from None
        except ValueError as error:
            # A value is cut by the end of the buffer only if it failed on the buffer's last line.
            more = "" if "\n" in text[getattr(error, "pos", at) :] else file.read(max(_BLOCK, len(text) - at))
            if len(text) - at > rows.MAX_ROW_LENGTH:
                raise too_long(name, line) from None
            if more:
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            reason = getattr(error, "msg", "a number is too large") if at < len(text) else "it ends before its ]"
            if in_array:  # There is no telling where its next row begins.
                raise InputError(f"{name}, line {line}, is not valid JSON: {reason}. Fix or remove that row.") from None
            yield line, None, f"is not valid JSON: {reason}. Fix or remove that row"
            end = text.find("\n", at) % (len(text) + 1)
        line, at = line + text.count("\n", at, end), end


def _unwrapped(value: Any, wanted: Collection[str]) -> list[Any]:
    """As in {"data": [...]}."""
    if not isinstance(value, dict):
        return [value]
    lists = [inner for inner in value.values() if type(inner) is list and inner and type(inner[0]) is dict]
    is_a_row = any(rows.fold(key) in wanted and not isinstance(value[key], list) for key in value)
    return lists[0] if len(lists) == 1 and not is_a_row and not is_conversation(lists[0]) else [value]


def json_rows(name: str, file: TextIO, wanted: Collection[str]) -> Iterator[Row]:
    """`wanted` are the columns that can hold a row's text."""
    for line, value, fault in _values(name, file):
        for item in _unwrapped(value, wanted):
            if isinstance(item, dict):
                yield Row(line, tuple(item), list(item.values()))
            else:
                yield bad_row(line, fault or 'is not an object. Each row must look like {"text": "...", "code": "..."}')
