"""JSON Lines, or one JSON array, without holding the file."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TextIO

from ctrl_ft.data.reading.sources import SPLITS
from ctrl_ft.data.reading.tables import rows
from ctrl_ft.data.reading.tables.delimited import too_long
from ctrl_ft.data.reading.tables.rows import Row, bad_row, fold
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.privacy import excerpts
from ctrl_ft.storage import json_text
from ctrl_ft.tokenizers.conversation import is_conversation

_BLOCK = 1 << 16
_LIST_OF_CELLS = re.compile(r'\[\s*["\w-]')
_BETWEEN_ROWS = re.compile(r"[\s,]*")


def _values(name: str, file: TextIO, has_list_rows: bool) -> Iterator[tuple[int, Any, str | None]]:
    """Each with its line, and its error if it has one."""
    decode, text, at, line, in_array = json_text.DECODER.raw_decode, "", 0, 1, False
    while True:
        start = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        is_row = has_list_rows and not in_array and _LIST_OF_CELLS.match(text, at)
        if text[at : at + 1] == ("]" if in_array else "[") and not is_row:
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


def _unwrapped(name: str, value: Any, wanted: Collection[str], split: str | None) -> list[Any]:
    """The rows in {"data": [...]}, or in one part of {"train": [...], "test": [...]}."""
    if not isinstance(value, dict):
        return [value]
    lists = {key: part for key, part in value.items() if type(part) is list and part and type(part[0]) in (dict, list)}
    if not lists or any(fold(key) in wanted and not isinstance(value[key], list) for key in value):
        return [value]
    if any(map(is_conversation, lists.values())):
        return [value]
    if split in lists or len(lists) == 1:
        return lists.get(split) or lists.popitem()[1]
    if lists.keys().isdisjoint(SPLITS) and not split:
        return [value]
    splits = console.listing([f"{excerpts.masked(key, 30)} ({len(part):,} rows)" for key, part in lists.items()], 12)
    first = "train" if "train" in lists else excerpts.masked(next(iter(lists)), 30)
    raise InputError(f"{name} has several splits: {splits}. Pass --split {shlex.quote(first)}.")


def json_rows(
    name: str, file: TextIO, wanted: Collection[str], columns: Sequence[str], split: str | None
) -> Iterator[Row]:
    """`wanted` are the columns that can hold a row's text. With `columns`, a row can be a list of cells."""
    for line, value, error in _values(name, file, bool(columns)):
        for item in _unwrapped(name, value, wanted, split):
            if isinstance(item, dict):
                yield Row(line, tuple(item), list(item.values()))
            elif isinstance(item, list) and columns:
                yield Row(line, tuple(columns), item)
            elif isinstance(item, list):
                yield bad_row(line, "is a list. Name its cells, as in --columns text,code")
            else:
                yield bad_row(line, error or 'is not an object. Each row must look like {"text": "...", "code": "..."}')
