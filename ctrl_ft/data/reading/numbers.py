"""Numbers as people write them in a table: with decimal points or commas, and with separators of thousands."""

import array
import contextlib
import math
import re

import numpy as np

from ctrl_ft.messages.errors import InputError
from ctrl_ft.text import words

_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([,. '])\d{3}(?:\2\d{3})*)((?!\2)[.,]\d+)?")
_SPELLINGS = str.maketrans("\u2212\u2019\u066b\u066c", "-'.,")  # A minus, an apostrophe, and Arabic separators.
_MISSING = frozenset(["", "na", "n/a", "nan", "null"])  # As R, pandas and databases write a gap.


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def readings(cell: str) -> dict[str, float]:
    """Its value under each decimal mark that it can have. 1,200 has one under each, and a word has none."""
    text, found = " ".join(words.ascii_digits(cell).translate(_SPELLINGS).split()), {}
    grouped = _GROUPED.fullmatch(text)
    for mark, other in (".,", ",."):
        bare = text.replace(grouped[2], "") if grouped and grouped[2] != mark else text
        with contextlib.suppress(ValueError):
            if other not in bare and math.isfinite(number := float(bare.replace(mark, "."))):
                found[mark] = number
    return found


class Cells:
    """Those of one column, which has one decimal mark."""

    def __init__(self, name: str) -> None:
        self._name, self._marks, self._ambiguous = name, set[str](), ""
        self._values = {mark: array.array("d") for mark in ".,"}

    def add(self, cell: str, origin: str) -> None:
        found = readings(cell)
        if len(found) == 1:
            self._marks |= found.keys()
        elif found["."] != found[","] and not self._ambiguous:
            self._ambiguous = f'{origin}, has "{cell}" as its "{self._name}", which is {found["."]:g} or {found[","]:g}'
        for mark, values in self._values.items():
            values.append(found.get(mark, next(iter(found.values()))))

    @property
    def mark(self) -> str:
        if self._ambiguous and len(self._marks) != 1:
            why = "its other cells have both" if self._marks else "no other cell says which"
            raise InputError(
                f"{self._ambiguous}: the column may have decimal points or decimal commas, and {why}. Save it "
                "without separators of thousands, and give such a number a fourth decimal if it has three."
            )
        return min(self._marks, default=".")

    def value(self, cell: str) -> float:
        found = readings(cell)
        return found.get(self.mark, next(iter(found.values())))

    def values(self) -> np.ndarray:
        return np.array(self._values[self.mark])
