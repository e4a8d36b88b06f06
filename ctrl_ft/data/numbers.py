"""Columns of numbers. A few of a column's values become codes, and each row is rounded at random to a neighbour."""

import math
import pickle
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from ctrl_ft.control.conditions import Condition, neighbours, spelled
from ctrl_ft.data.records import column_and_value, key_of
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config

if TYPE_CHECKING:
    from ctrl_ft.data.passages import Passage

_CODES = 9
_OUTLIERS = 0.025  # The share of rows, at either end, that get no code of their own.
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(?!\d{3}$)\d+)")  # 1,200 could be either, and is refused.
_GROUPED = re.compile(r"([-+]?[1-9]\d{0,2}([,. '])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_MISSING = frozenset(["", "na", "n/a", "nan", "null"])  # As R, pandas and databases write a gap.


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def parse(cell: str) -> float | None:
    text = " ".join(cell.split()).replace("\u2212", "-")
    if (grouped := _GROUPED.fullmatch(text)) and not re.fullmatch(r"[-+]?\d+[.,]\d+", text):
        whole, separator, fraction = grouped.groups("0")
        text = f"{whole.replace(separator, '')}.{fraction}"
    try:
        number = float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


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
    """The first passages that it is given choose the codes."""

    def __init__(self, settings: config.Text) -> None:
        self._columns = {settings.attributes.index(name): name for name in settings.number_column}
        self._codes: dict[int, list[float]] = {}
        self._random = np.random.default_rng(0)
        self.spans: dict[str, tuple[float, float]] = {}

    def __call__(self, passages: Iterable["Passage"]) -> Iterator["Passage"]:
        if not self._columns:
            yield from passages
            return
        with tempfile.TemporaryFile() as spool:  # Quantiles take every row, and a pipe can be read only once.
            values, count = {column: list[float]() for column in self._columns}, 0
            for passage in passages:
                pickle.dump(passage, spool)
                count += 1
                for column, value in map(column_and_value, passage.codes if passage.ends_document else ()):
                    if column in self._columns:
                        values[column].append(float(value))
            for column, name in self._columns.items() if not self._codes else ():
                self._codes[column] = _chosen(name, np.array(values[column]))
                self.spans[name] = min(values[column]), max(values[column])
            spool.seek(0)
            codes = None
            for passage in (pickle.load(spool) for _ in range(count)):
                codes = codes or self._rounded(passage.codes)
                yield passage._replace(codes=codes)
                codes = None if passage.ends_document else codes

    def _rounded(self, keys: Condition) -> Condition:
        rounded = []
        for column, value in map(column_and_value, keys):
            if column in self._columns:
                shares = neighbours(self._codes[column], float(value))
                value = spelled(self._random.choice(list(shares), p=list(shares.values())))
            rounded.append(key_of(column, value))
        return tuple(rounded)
