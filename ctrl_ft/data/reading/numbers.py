"""Numbers as people write them in a table: with decimal points or commas, and with separators of thousands."""

import array
import math
import re

import numpy as np

from ctrl_ft.messages.errors import InputError
from ctrl_ft.text import words

_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([,. '])\d{3}(?:\2\d{3})*)((?!\2)[.,]\d+)?")
_SPELLINGS = str.maketrans("\u2212\u2019\u066b\u066c", "-'.,")  # A minus, an apostrophe, and Arabic separators.
_MISSING = frozenset(["", "na", "n/a", "nan", "null"])  # As R, pandas and databases write a gap.


def is_missing(cell: str) -> bool:
    """Return whether a cell stands for no value."""
    return cell.strip().lower() in _MISSING


def _value(text: str, decimal_mark: str) -> float | None:
    """Return the finite number that a text spells with this decimal mark, if it spells one."""
    grouped = _GROUPED.fullmatch(text)
    if grouped and grouped[2] != decimal_mark:
        text = text.replace(grouped[2], "")
    other_mark = "," if decimal_mark == "." else "."
    if other_mark in text:
        return None
    try:
        number = float(text.replace(decimal_mark, "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def readings(cell: str) -> dict[str, float]:
    """Return a cell's value under each decimal mark that it can have. 1,200 has two values, and a word has none."""
    text = " ".join(words.ascii_digits(cell).translate(_SPELLINGS).split())
    values = {mark: _value(text, mark) for mark in ".,"}
    return {mark: value for mark, value in values.items() if value is not None}


def _under(mark: str, found: dict[str, float]) -> float:
    """Return a cell's reading under this decimal mark, or else the only one that it has."""
    return found.get(mark, next(iter(found.values())))


class Cells:
    """The cells of one column of numbers, which has one decimal mark."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._certain_marks = set[str]()  # Those of the cells that can be read in only one way.
        self._ambiguous = ""  # Describes the first cell that has two values.
        self._values = {mark: array.array("d") for mark in ".,"}

    def add(self, cell: str, origin: str) -> None:
        found = readings(cell)
        if len(found) == 1:
            self._certain_marks |= found.keys()
        elif found["."] != found[","] and not self._ambiguous:
            self._ambiguous = f'{origin}, has "{cell}" as its "{self._name}", which is {found["."]:g} or {found[","]:g}'
        for mark, values in self._values.items():
            values.append(_under(mark, found))

    @property
    def mark(self) -> str:
        """The column's decimal mark. Raises if a cell has two values and the others do not settle which."""
        if self._ambiguous and len(self._certain_marks) != 1:
            why = "its other cells have both" if self._certain_marks else "no other cell says which"
            raise InputError(
                f"{self._ambiguous}: the column may have decimal points or decimal commas, and {why}. Save it "
                "without separators of thousands, and give such a number a fourth decimal if it has three."
            )
        return min(self._certain_marks, default=".")

    def value(self, cell: str) -> float:
        return _under(self.mark, readings(cell))

    def values(self) -> np.ndarray:
        return np.array(self._values[self.mark])
