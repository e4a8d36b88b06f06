"""Read JSON Lines, or one JSON array, without holding the file."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TextIO

from ctrl_ft.data.reading.sources import SPLITS
from ctrl_ft.data.reading.tables import rows
from ctrl_ft.data.reading.tables.headers import fold
from ctrl_ft.data.reading.tables.rows import Row, bad_row
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.privacy import excerpts
from ctrl_ft.storage import json_text
from ctrl_ft.tokenizers.conversation import is_conversation

_BLOCK = 1 << 16  # Characters that are read at a time.
_LIST_OF_CELLS = re.compile(r'\[\s*["\w-]')
_START_OF_A_VALUE = re.compile(r"[^\s,]")


class _Value(NamedTuple):
    line: int
    content: Any
    error: str | None = None
    is_in_an_array: bool = False


class _Scanner:
    """Yields a file's top-level JSON values. An array at the top is opened, and its items are yielded."""

    def __init__(self, name: str, file: TextIO, has_list_rows: bool) -> None:
        self._name = name
        self._file = file
        self._has_list_rows = has_list_rows
        self._text = ""
        self._position = 0
        self._line = 1
        self._is_in_an_array = False

    def __iter__(self) -> Iterator[_Value]:
        while True:
            start = _START_OF_A_VALUE.search(self._text, self._position)
            self._move_to(start.start() if start else len(self._text))
            if self._is_at_an_outer_bracket():
                self._is_in_an_array = not self._is_in_an_array
                self._position += 1
                continue
            try:
                content, end = json_text.DECODER.raw_decode(self._text, self._position)
            except RecursionError:
                raise InputError(f"{self._origin}, nests too deeply to be a row. Fix or remove it.") from None
            except ValueError as error:
                if self._read_more(getattr(error, "pos", self._position)):
                    continue
                if not start and not self._is_in_an_array:
                    return
                yield self._invalid(getattr(error, "msg", "a number is too large") if start else "it ends before its ]")
                line_end = self._text.find("\n", self._position)
                end = line_end if line_end >= 0 else len(self._text)
            else:
                yield _Value(self._line, content, is_in_an_array=self._is_in_an_array)
            self._move_to(end)

    @property
    def _origin(self) -> str:
        return f"{self._name}, line {self._line}"

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _is_at_an_outer_bracket(self) -> bool:
        if self._is_in_an_array:
            return self._text.startswith("]", self._position)
        is_a_row = self._has_list_rows and _LIST_OF_CELLS.match(self._text, self._position)
        return self._text.startswith("[", self._position) and not is_a_row

    def _read_more(self, failed_at: int) -> bool:
        """Extend the buffer if its end may have cut a value short, and return whether it grew."""
        pending = len(self._text) - self._position
        if pending > rows.MAX_ROW_LENGTH:
            raise rows.too_long(self._name, self._line) from None
        if "\n" in self._text[failed_at:]:
            return False
        more = self._file.read(max(_BLOCK, pending))
        self._text = self._text[self._position :] + more
        self._position = 0
        return bool(more)

    def _invalid(self, reason: str) -> _Value:
        problem = f"is not valid JSON: {reason}. Fix or remove that row"
        if self._is_in_an_array:  # There is no telling where its next row begins.
            raise InputError(f"{self._origin}, {problem}.") from None
        return _Value(self._line, None, problem)


def _is_a_list_of_rows(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict | list)


def _unwrapped(name: str, whole: dict[str, Any], text_columns: Collection[str], split: str | None) -> list[Any]:
    """Return the rows of a file that is one object, such as {"data": [...]} or {"train": [...], "test": [...]}."""
    lists = {key: part for key, part in whole.items() if _is_a_list_of_rows(part)}
    has_a_text = any(fold(key) in text_columns and not isinstance(part, list) for key, part in whole.items())
    if not lists or has_a_text or any(map(is_conversation, lists.values())):
        return [whole]
    if split in lists:
        return list(lists[split])
    if len(lists) == 1:
        return list(*lists.values())
    if lists.keys().isdisjoint(SPLITS) and not split:
        return [whole]
    splits = console.listing([f"{excerpts.masked(key, 30)} ({len(part):,} rows)" for key, part in lists.items()], 12)
    first = "train" if "train" in lists else excerpts.masked(next(iter(lists)), 30)
    raise InputError(f"{name} has several splits: {splits}. Pass {flag('split', first)}.")


def _row(value: _Value, header: Sequence[str]) -> Row:
    if isinstance(value.content, dict):
        return Row(value.line, tuple(value.content), list(value.content.values()))
    if isinstance(value.content, list) and header:
        return Row(value.line, tuple(header), value.content)
    if isinstance(value.content, list):
        return bad_row(value.line, f"is a list. Name its cells, as in {flag('columns', 'text,code')}")
    return bad_row(
        value.line, value.error or 'is not an object. Each row must look like {"text": "...", "code": "..."}'
    )


def read(
    name: str, file: TextIO, text_columns: Collection[str], header: Sequence[str], split: str | None
) -> Iterator[Row]:
    """Yield a row for each object or, with a `header`, for each list of cells.

    Only an object that is the whole file can be a wrapper around the rows. In any other, a list is a cell.
    """
    values = iter(_Scanner(name, file, has_list_rows=bool(header)))
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and isinstance(first[0].content, dict) and not first[0].is_in_an_array:
        first = [_Value(first[0].line, item) for item in _unwrapped(name, first[0].content, text_columns, split)]
    for value in itertools.chain(first, values):
        yield _row(value, header)
