"""Columns of numbers. A few of a column's values become codes, and each row is rounded at random to a neighbour."""

import array
import contextlib
import math
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from ctrl_ft.control.conditions import Condition, neighbours, spelled
from ctrl_ft.data.records import column_and_value, key_of
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.text import words

if TYPE_CHECKING:
    from ctrl_ft.data.passages import Passage

_CODES = 9
_OUTLIERS = 0.025  # The share of rows, at either end, that get no code of their own.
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


class _Cells:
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


def _chosen(name: str, values: np.ndarray) -> list[float]:
    """Quantiles alone would leave a long tail to one code, and even steps would leave the crowded part to one."""
    distinct = np.unique(values)
    if len(distinct) < 2:
        raise InputError(f"--number_column {name} needs rows with two values or more, and has {len(distinct)}.")
    if len(distinct) <= _CODES:
        return list(map(float, distinct))
    low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest")
    ascending = np.sort(values if low == high else values[(low <= values) & (values <= high)])
    places = np.linspace(0, 1, len(ascending)) + (ascending - ascending[0]) / np.ptp(ascending)
    chosen = (ascending[np.abs(places - place).argmin()] for place in np.linspace(0, 2, _CODES))
    return sorted(set(map(float, chosen)))


class Rounding:
    """The first passages that it is given choose the codes of each column that has no `known` ones."""

    def __init__(self, settings: config.Text, known: Mapping[str, Iterable[float]]) -> None:
        self._names = {settings.attributes.index(name): name for name in settings.number_column}
        self._cells = {column: _Cells(name) for column, name in self._names.items()}
        self._codes = {column: sorted(known[name]) for column, name in self._names.items() if name in known}
        self._random = np.random.default_rng(0)

    def __call__(self, passages: Iterable["Passage"]) -> Iterator["Passage"]:
        if not self._names:
            yield from passages
            return
        with tempfile.TemporaryFile() as spool:  # Quantiles take every row, and a pipe can be read only once.
            count = 0
            for passage in passages:
                pickle.dump(passage, spool)
                count += 1
                for column, cell in map(column_and_value, passage.codes if passage.ends_document else ()):
                    if column in self._cells:
                        self._cells[column].add(cell, passage.origin)
            for column in self._names.keys() - self._codes.keys() if count else ():
                self._codes[column] = _chosen(self._names[column], self._cells[column].values())
            spool.seek(0)
            codes = None
            for passage in (pickle.load(spool) for _ in range(count)):
                codes = codes or self._rounded(passage.codes)
                yield passage._replace(codes=codes)
                codes = None if passage.ends_document else codes

    def _rounded(self, keys: Condition) -> Condition:
        rounded = []
        for column, value in map(column_and_value, keys):
            if column in self._cells:
                shares = neighbours(self._codes[column], self._cells[column].value(value))
                value = spelled(self._random.choice(list(shares), p=list(shares.values())))
            rounded.append(key_of(column, value))
        return tuple(rounded)
