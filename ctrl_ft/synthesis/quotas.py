"""Divide the rows to be generated among the conditions."""

import collections
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ctrl_ft.control.codes import Blend, Codes
from ctrl_ft.control.conditions import Condition, combinations
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag

Quotas = collections.Counter[Condition]


def _shares(codes: Codes, asked: Blend, tuned: Sequence[str]) -> Mapping[Condition, float]:
    """Return each condition's relative share of the rows. If none was asked for, the codes share them evenly."""
    shares = codes.weights(asked)
    if shares:
        return shares
    if codes.columns:
        return {(): 1.0}  # Leaves every column open.
    return {(name,): 1.0 for name in tuned}


def _open_columns(codes: Codes, condition: Condition) -> list[tuple[str, ...]]:
    """Return the codes of each column that a condition does not set. A code without a column leaves none open."""
    given = {codes.column_of.get(code) for code in condition}
    if None in given:
        return []
    return [column.codes for name, column in codes.columns.items() if name not in given and column.codes]


def _fillings(codes: Codes, condition: Condition, trained: Collection[Condition]) -> Iterable[Condition]:
    """The ways to fill a condition's open columns that training had, or all the ways if it had none with these codes.

    Any first few of them use each code about equally often.
    """
    columns = _open_columns(codes, condition)
    existing: set[Condition] = set()
    if len(condition) + len(columns) > 1:
        column_sets = list(map(set, columns))
        for together in trained:
            if set(condition) <= set(together):
                existing.update(itertools.product(*(column.intersection(together) for column in column_sets)))
    if len(existing) in (0, math.prod(map(len, columns))):
        return combinations(columns)
    turns = collections.defaultdict[str, Iterator[int]](itertools.count)
    return sorted(sorted(existing), key=lambda filling: max(next(turns[code]) for code in filling))


def quotas(codes: Codes, asked: Blend, rows: int, tuned: Sequence[str], trained: Collection[Condition]) -> Quotas:
    """Return how many of the `rows` each condition gets, in the shares that were `asked` for.

    A column that a condition leaves open is filled evenly with its codes, so that every row has all its labels.
    `trained` has the combinations of codes in the training text, which are the ones that are used.
    """
    shares = _shares(codes, asked, tuned)
    if min(shares.values()) <= 0:
        raise InputError(
            f"For synthesize, {flag('control_code')} gives shares, such as yelp:3,imdb:1. Each must be over 0."
        )
    # The running totals are rounded, so that the counts add up to `rows`.
    total = sum(shares.values())
    ends = [round(rows * so_far / total) for so_far in itertools.accumulate(shares.values())]
    counts = [end - start for start, end in itertools.pairwise([0, *ends])]

    wanted = Quotas()
    for condition, count in zip(shares, counts, strict=True):
        fillings = itertools.cycle(_fillings(codes, condition, trained))
        for filling in itertools.islice(fillings, count):
            wanted[codes.ordered([*condition, *filling])] += 1
    return wanted
