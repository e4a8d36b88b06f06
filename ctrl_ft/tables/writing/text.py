"""Tables as lines of text: JSON Lines, CSV and TSV."""

import codecs
import csv
import io
from collections.abc import Iterable, Iterator
from typing import Any

from ctrl_ft.data.reading import numbers
from ctrl_ft.data.reading.tables.cells import exact_text, unformatted
from ctrl_ft.storage import json_text, spreadsheets
from ctrl_ft.tables.output import Cells, Output

_UNITS = str.maketrans("", "", "%$€£¥")  # With one of these, -5 is still a number to a spreadsheet.


def _encoded(line: str) -> bytes:
    return line.encode(errors="backslashreplace")  # A cell can hold half a surrogate pair.


def _json_value(cell: Any) -> Any:
    return exact_text(cell) if isinstance(cell, bytes) else unformatted(cell)


def json_lines(table: Output) -> Iterator[bytes]:
    """Yield each row as a line of JSON, with only the keys that it has."""
    for row in table.rows():
        values = {key: _json_value(cell) for key, cell in row.items()}
        yield _encoded(json_text.dumps(values) + "\n")


def _safe(text: str) -> str:
    """Return a cell's text in a form that no spreadsheet runs."""
    escaped = spreadsheets.escaped(text)
    return text if escaped == text or numbers.readings(text.translate(_UNITS)) else escaped


def _needs_escaping(cell: Any) -> bool:
    text = exact_text(cell)
    return _safe(text) != text


class Delimited:
    """The lines of a CSV or TSV file, which hands no spreadsheet a formula that the user's own file did not.

    Either no cell is escaped, or all are. Each row is then marked, so that the reader knows the apostrophes as ours.
    """

    def __init__(self, table: Output, delimiter: str) -> None:
        self._table = table
        self._delimiter = delimiter
        self.escaped_cells = 0  # In the lines so far.
        new = [key for key in table.titles if key not in table.from_csv]
        has_a_risky_title = any(_needs_escaping(table.titles[key]) for key in new)
        self._escapes = has_a_risky_title or any(_needs_escaping(row.get(key)) for row in table.rows() for key in new)
        self._marks: Cells = {}
        if self._escapes and self._needs_a_mark():
            self._marks = {spreadsheets.ESCAPED_COLUMN: spreadsheets.MARKS[spreadsheets.ESCAPED_COLUMN]}

    def _needs_a_mark(self) -> bool:
        has_an_escaped_title = any(map(_needs_escaping, self._table.titles.values()))
        return has_an_escaped_title or not all(map(spreadsheets.is_marked, self._table.rows()))

    def _line(self, cells: Iterable[Any]) -> bytes:
        texts = list(map(exact_text, cells))
        if self._escapes:
            self.escaped_cells += sum(map(_needs_escaping, texts))
            texts = list(map(_safe, texts))
        line = io.StringIO()
        csv.writer(line, delimiter=self._delimiter).writerow(texts)
        return _encoded(line.getvalue())

    def __iter__(self) -> Iterator[bytes]:
        titles = {**self._table.titles, **{key: key for key in self._marks}}
        opening = codecs.BOM_UTF8 if self._table.has_bom else b""
        opening += self._line(titles.values())
        for row in self._table.rows():
            marked = row | self._marks
            yield opening + self._line(map(marked.get, titles))
            opening = b""
