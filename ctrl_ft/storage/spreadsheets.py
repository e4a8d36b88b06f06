"""Cells of a CSV file that a spreadsheet must take for text, and not run as a formula."""

import re

ORIGIN_COLUMN = "labelled_by"  # Every table that we write has it, and only in those is an apostrophe ours.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def as_text(cell: str) -> str:
    """With an apostrophe in front. A cell that already looks like that gets one more, so `as_written` is exact."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def as_written(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
