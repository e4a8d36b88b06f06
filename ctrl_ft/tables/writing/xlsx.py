"""Tables as a workbook of one sheet. Text is stored as text, so nothing in it is run or needs escaping."""

import datetime
import decimal
import functools
import math
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ctrl_ft.data.reading.tables.cells import Formatted, exact_text
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.tables.output import Output

# Excel's limits. XlsxWriter drops what is past them, and tells only by a return value.
_MOST_ROWS = 1_048_576
_MOST_COLUMNS = 16_384
_MOST_CHARACTERS = 32_767  # In a cell, as UTF-16 counts them.
_MOST_DIGITS = 15  # A longer id would end in zeros.
_FIRST_YEAR = 1901  # Excel has no dates before 1900, and miscounts the days of that year.
_MOMENT_FORMATS = {
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.date: "yyyy-mm-dd",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


def require_room(number: int, cells: Collection[Any]) -> None:
    """Raise if a sheet cannot hold these cells as its row `number`, where the header is row 0."""
    fix = f"Choose an {flag('output')} that ends in .csv, .jsonl or .parquet."
    if number >= _MOST_ROWS or len(cells) > _MOST_COLUMNS:
        raise InputError(f"A sheet holds only {_MOST_ROWS:,} rows and {_MOST_COLUMNS:,} columns. {fix}")
    longest = max((len(_text(cell).encode("utf-16-le")) // 2 for cell in cells), default=0)
    if longest > _MOST_CHARACTERS:
        raise InputError(
            f"Row {number:,} has a cell of {longest:,} characters, and one of a sheet holds {_MOST_CHARACTERS:,}. {fix}"
        )


def _text(cell: Any) -> str:
    return exact_text(cell).encode(errors="backslashreplace").decode()


def _is_a_number(cell: Any) -> bool:
    """Return whether a sheet can hold a cell as a number, without losing digits."""
    if isinstance(cell, float):
        return math.isfinite(cell)
    if isinstance(cell, int | decimal.Decimal):
        number = decimal.Decimal(cell)
        return number.is_finite() and len(number.as_tuple().digits) <= _MOST_DIGITS
    return False


def _moment_format(cell: Any) -> str | None:
    """Return the number format for a date, a time or a duration that a sheet can hold. It has no time zones."""
    if getattr(cell, "tzinfo", None) or getattr(cell, "year", _FIRST_YEAR) < _FIRST_YEAR or cell != cell:
        return None
    return next((spelling for kind, spelling in _MOMENT_FORMATS.items() if isinstance(cell, kind)), None)


class _Sheet:
    def __init__(self, workbook: Any) -> None:
        self._sheet = workbook.add_worksheet()
        self._format = functools.cache(lambda spelling: workbook.add_format({"num_format": spelling}))

    def write_row(self, number: int, cells: Collection[Any]) -> None:
        require_room(number, cells)
        for column, cell in enumerate(cells):
            self._write_cell(number, column, cell.tolist() if hasattr(cell, "tolist") else cell)

    def _write_cell(self, row: int, column: int, cell: Any) -> None:
        value = cell.value if isinstance(cell, Formatted) else cell
        number_format = cell.number_format if isinstance(cell, Formatted) else None
        if isinstance(value, bool):
            self._sheet.write_boolean(row, column, value)
        elif _is_a_number(value):
            self._sheet.write_number(row, column, value, self._format(number_format) if number_format else None)
        elif usual_format := _moment_format(value):
            self._sheet.write_datetime(row, column, value, self._format(number_format or usual_format))
        elif text := _text(cell):
            self._sheet.write_string(row, column, text, self._format("@"))  # So it stays text if it is edited.


def write(path: Path, table: Output) -> None:
    """Write a table as an xlsx file, holding one row at a time."""
    import xlsxwriter

    with tempfile.TemporaryDirectory() as folder, path.open("wb") as file:
        options = {"constant_memory": True, "tmpdir": folder, "use_zip64": True}
        with xlsxwriter.Workbook(file, options) as workbook:
            sheet = _Sheet(workbook)
            sheet.write_row(0, table.titles.values())
            for number, row in enumerate(table.rows(), 1):
                sheet.write_row(number, [row.get(key) for key in table.titles])
