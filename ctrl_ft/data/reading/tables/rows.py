"""What every reader of tables yields, and how a header is found."""

import collections
import datetime
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ctrl_ft.messages import console
from ctrl_ft.privacy import excerpts
from ctrl_ft.storage import json_text

MAX_ROW_LENGTH = 50_000_000
HEADER_SEARCH_LINES = 30
SHEET_ERRORS = frozenset(["#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"])  # Missing values.
_UNFIT = re.compile("[\ud800-\udfff]")  # An escape can spell half a surrogate pair, which UTF-8 cannot hold.


class Row(NamedTuple):
    line: int
    header: tuple[str, ...]
    cells: Sequence[Any]  # As training reads them. A blank row has none.
    error: str | None = None  # Of a row that could not be read: what is wrong with it, and how to mend it.
    stored: Sequence[Any] | None = None  # The cells as the table has them, where that can differ.
    delimiter: str = ""  # Of a CSV or TSV file.

    @property
    def is_blank(self) -> bool:
        return bool(self.header) and not self.cells and not self.error


def bad_row(line: int, error: str) -> Row:
    return Row(line, (), (), error)


def fold(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").split())


def as_text(cell: Any) -> str:
    if not isinstance(cell, str):
        is_json = isinstance(cell, int | float | list | dict)
        cell = "" if cell is None else json_text.dumps(cell) if is_json else str(cell)
    if "\r" in cell:
        cell = cell.replace("\r\n", "\n").replace("\r", "\n")
    return cell if cell.isascii() else _UNFIT.sub("\ufffd", cell)


def plain(cell: Any) -> Any:
    """A typed cell as it was written: spreadsheets and data frames make 3 into 3.0, and a gap into NaN."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(cell, float):
        return None if cell != cell else int(cell) if cell.is_integer() else cell
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return cell.decode(errors="replace") if isinstance(cell, bytes) else cell


def truth(cell: Any) -> bool | None:
    """Of a label that is true or false, or a score from 0 to 1. None for any other cell."""
    text = as_text(cell).strip().lower()
    if re.fullmatch(r"[01]|[01]?[.,]\d+(e-\d+)?|\de-\d+", text):
        return float(text.replace(",", ".")) >= 0.5
    return {"true": True, "yes": True, "false": False, "no": False, "": False}.get(text)


def merit(titles: Sequence[str], wanted: Collection[str]) -> tuple[int, int]:
    """The header is the first line that names the most columns. A title or a "sep=" line above it names none."""
    return len(set(map(fold, titles)).intersection(wanted)), min(len(list(filter(None, titles))), 2)


def header_line(name: str, head: Sequence[Sequence[str]], wanted: Collection[str]) -> int:
    """A lone cell that reads "text" makes no header, if the lines above it are as full as its own."""
    at = max(range(len(head)), key=lambda at: merit(head[at], wanted))
    named, widths = merit(head[at], wanted)[0], [sum(bool(cell.strip()) for cell in cells) for cells in head]
    if not named:  # The first line of the usual width is the one to give advice on.
        counts = collections.Counter(filter(None, widths))
        return widths.index(max(counts, key=lambda width: (counts[width], width), default=0))
    if named < 2 <= widths[at] and set(widths[:at]) <= {0, widths[at]}:
        return widths.index(widths[at])
    for line in (line for line in range(at) if widths[line]):
        console.say(f"Skipped (above the header): {name}, line {line + 1}: {excerpts.masked(' '.join(head[line]))}")
    return at
