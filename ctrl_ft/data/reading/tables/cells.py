"""The value of one cell: as text, as a truth value, and without what its format has added."""

import datetime
import re
from dataclasses import dataclass
from typing import Any

from ctrl_ft.storage import json_text

SHEET_ERRORS = frozenset(["#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"])  # Missing values.
_SURROGATE = re.compile("[\ud800-\udfff]")  # An escape can spell half a pair, which UTF-8 cannot hold.
_SCORE = re.compile(r"[01]|[01]?[.,]\d+(e-\d+)?|\de-\d+")
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False, "": False}


@dataclass(frozen=True)
class Formatted:
    """A number or a date in a workbook, with the format that it is shown in."""

    value: Any
    number_format: str
    text: str
    is_an_identifier: bool = False  # Such as a postcode, which is no longer itself without its zeros.

    def __str__(self) -> str:
        return self.text


def unformatted(cell: Any) -> Any:
    """Return a cell for a place that has types but no number formats."""
    if isinstance(cell, Formatted):
        return cell.text if cell.is_an_identifier else cell.value
    return cell


def exact_text(cell: Any) -> str:
    """Return a cell as text, with every character kept. Lists and objects become JSON, and a gap becomes ""."""
    if isinstance(cell, str):
        return cell
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return json_text.dumps(cell) if isinstance(cell, int | float | list | dict) else str(cell)


def as_text(cell: Any) -> str:
    """Return a cell as the text that a model reads: valid Unicode whose lines end in LF."""
    text = exact_text(cell)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def plain(cell: Any) -> Any:
    """Return a typed cell as it was entered. Spreadsheets and data frames make 3 into 3.0, and a gap into NaN."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, float) and cell != cell:
        return None
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    if isinstance(cell, datetime.datetime):
        return str(cell).removesuffix(" 00:00:00")
    return cell.decode(errors="replace") if isinstance(cell, bytes) else cell


def truth(cell: Any) -> bool | None:
    """Return whether a label such as 1, "yes" or a score of 0.8 is true, or None if the cell is no such label."""
    text = as_text(plain(unformatted(cell))).strip().lower()
    if _SCORE.fullmatch(text):
        return float(text.replace(",", ".")) >= 0.5
    return _TRUTHS.get(text)
