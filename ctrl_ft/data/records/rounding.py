"""A few values of a column of numbers become codes, and each row is rounded at random to a neighbour among them."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from ctrl_ft.control.conditions import Condition, column_and_value, key_of, neighbours, spelled
from ctrl_ft.data.reading.numbers import Cells
from ctrl_ft.data.reading.passages import Passage
from ctrl_ft.data.reading.schema import Schema
from ctrl_ft.data.records import spool
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config

_CODES = 9  # At most, for one column.
_OUTLIERS = 0.025  # The share of rows, at either end, that get no code of their own.


def _code_values(name: str, values: np.ndarray) -> list[float]:
    """The values of a column that become its codes, spaced halfway between quantiles and even steps.

    Quantiles alone would leave a long tail to one code, and even steps would leave the crowded part to one.
    """
    distinct = np.unique(values)
    if len(distinct) < 2:
        raise InputError(f"{flag('number_column', name)} needs rows with two values or more, and has {len(distinct)}.")
    if len(distinct) <= _CODES:
        return list(map(float, distinct))
    low, high = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest")
    ascending = np.sort(values if low == high else values[(low <= values) & (values <= high)])
    by_rank = np.linspace(0, 1, len(ascending))
    by_value = (ascending - ascending[0]) / np.ptp(ascending)
    places = by_rank + by_value
    chosen = (ascending[np.abs(places - place).argmin()] for place in np.linspace(0, 2, _CODES))
    return sorted(set(map(float, chosen)))


class Rounding:
    """Replaces each number among the codes of passages with one of the few values that are its column's codes.

    The first passages that it is given choose those values, for each column that has no `known` ones.
    """

    def __init__(self, settings: config.Text, known: Mapping[str, Iterable[float]]) -> None:
        attributes = Schema.of(vars(settings)).attributes
        self._names = {attributes.index(name): name for name in settings.number_column}
        self._cells = {column: Cells(name) for column, name in self._names.items()}
        self._codes = {column: sorted(known[name]) for column, name in self._names.items() if name in known}
        self._random = np.random.default_rng(0)

    def __call__(self, passages: Iterable[Passage]) -> Iterator[Passage]:
        """Yield the passages with their numbers rounded. All passages of a document are rounded alike."""
        if not self._names:
            yield from passages
            return
        codes: Condition = ()
        for passage in spool.after_a_first_pass(passages, self._note_numbers):  # Quantiles take every row.
            for column in self._names.keys() - self._codes.keys():
                self._codes[column] = _code_values(self._names[column], self._cells[column].values())
            if not codes:
                codes = self._rounded(passage.codes)
            yield passage._replace(codes=codes)
            if passage.ends_document:
                codes = ()

    def _note_numbers(self, passage: Passage) -> None:
        if not passage.ends_document:
            return
        for column, cell in map(column_and_value, passage.codes):
            if column in self._cells:
                self._cells[column].add(cell, passage.origin)

    def _rounded(self, keys: Condition) -> Condition:
        rounded = []
        for column, value in map(column_and_value, keys):
            if column in self._cells:
                shares = neighbours(self._codes[column], self._cells[column].value(value))
                value = spelled(self._random.choice(list(shares), p=list(shares.values())))
            rounded.append(key_of(column, value))
        return tuple(rounded)
