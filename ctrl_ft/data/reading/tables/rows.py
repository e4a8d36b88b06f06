"""The row that the reader of every format yields."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ctrl_ft.messages.errors import InputError

MAX_ROW_LENGTH = 50_000_000  # Characters. A file with no line ends must not fill the memory.


class Row(NamedTuple):
    line: int
    header: tuple[str, ...]
    cells: Sequence[Any]  # As a model reads them. A blank row has none.
    error: str | None = None  # Of a row that could not be read: what is wrong with it, and how to mend it.
    stored: Sequence[Any] | None = None  # The cells as the table has them, where that can differ.
    delimiter: str = ""  # Of a CSV or TSV file.
    was_escaped: bool = False  # Whether the reader took off apostrophes that ctrl-ft had put there.
    sheet: str = ""  # Where a workbook has several.

    @property
    def is_blank(self) -> bool:
        return bool(self.header) and not self.cells and not self.error


def bad_row(line: int, error: str) -> Row:
    """Return a row that could not be read at all."""
    return Row(line, (), (), error)


def too_long(name: str, line: int) -> InputError:
    """Return the error for a row of over `MAX_ROW_LENGTH` characters."""
    return InputError(f"{name}, line {line}: a row is over {MAX_ROW_LENGTH:,} characters. Pass such text as CODE=PATH.")
