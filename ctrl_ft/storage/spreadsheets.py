"""Cells of a CSV file that a spreadsheet must take for text, and not run as a formula."""

import re
from collections.abc import Mapping
from typing import Any

ORIGIN_COLUMN = "labelled_by"
ESCAPED_COLUMN = "ctrl_ft_escaped"
# An apostrophe is ours only in a row that has one of these cells: a synthetic row, or one of a table that we escaped.
MARKS = {ORIGIN_COLUMN: "model", ESCAPED_COLUMN: "yes"}
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def is_marked(row: Mapping[str, Any]) -> bool:
    """Return whether a row says that its cells are escaped."""
    return any(isinstance(row.get(column), str) and row[column] == mark for column, mark in MARKS.items())


def escaped(cell: str) -> str:
    """Put an apostrophe before a formula. A cell that already looks so gets one more, so that `unescaped` is exact."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescaped(cell: str) -> str:
    """Take off the apostrophe that `escaped` put before a cell."""
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
