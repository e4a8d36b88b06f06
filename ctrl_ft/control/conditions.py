"""A condition is the codes that hold together, of a document or for a sample. Each comes from a column of a table."""

import bisect
import collections
import decimal
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Condition = tuple[str, ...]  # In the order of the columns. The empty one is "no code".
JOIN = "+"


class Labelled(NamedTuple):
    codes: Condition
    text: str


@dataclass(frozen=True)
class Column:
    codes: tuple[str, ...]
    most: int = 1  # Of its codes in one condition.
    span: tuple[float, ...] = ()  # For a column of numbers, the values of its least and its greatest code.


Columns = Mapping[str, Column]


def columns_from_json(stored: Mapping[str, Any]) -> dict[str, Column]:
    return {
        name: Column(tuple(column["codes"]), column["most"], span_of(column["codes"]) if column.get("span") else ())
        for name, column in stored.items()
    }


def span_of(codes: Iterable[str]) -> tuple[float, ...]:
    """The range that a column of numbers steers over. The few rows that lay outside it taught no code of their own."""
    values = [float(code.rpartition("=")[2]) for code in codes]
    return (min(values), max(values)) if values else ()


def key_of(column: int, value: str) -> str:
    """A code's name depends on the other columns' values. Until all are read, it goes by this key."""
    return f"{column}\t{value}" if column else value


def column_and_value(key: str) -> tuple[int, str]:
    column, _, value = key.rpartition("\t")
    return int(column or 0), value


def name_codes(values: Mapping[str, Iterable[str]], numeric: Collection[str] = ()) -> dict[str, dict[str, str]]:
    """For each column, the name of each of its values: the value itself, or `COLUMN=value` if that is ambiguous."""
    uses, marks = collections.Counter(itertools.chain(*values.values())), tuple(f"{column}=" for column in values)
    return {
        column: {
            value: f"{column}={value}" if column in numeric or uses[value] > 1 or value.startswith(marks) else value
            for value in (sorted(column_values, key=float) if column in numeric else column_values)
        }
        for column, column_values in values.items()
    }


def spelled(number: float) -> str:
    """Without an exponent, whose plus sign would join two codes."""
    return format(decimal.Decimal(repr(float(number) + 0.0)).normalize(), "f")


def neighbours(ascending: Sequence[float], value: float) -> dict[float, float]:
    """The one or two that lie around `value`, with weights whose mean it is. Past either end, that end."""
    at = bisect.bisect_left(ascending, value)
    if at in (0, len(ascending)) or ascending[at] == value:
        return {ascending[min(at, len(ascending) - 1)]: 1.0}
    low, high = ascending[at - 1], ascending[at]
    return {low: (high - value) / (high - low), high: (value - low) / (high - low)}


def value_of(column: str, code: str) -> str:
    return code.removeprefix(f"{column}=")


def combinations(choices: Sequence[Sequence[str]]) -> Iterator[Condition]:
    """Every way to take one of each, in an order of which any beginning uses each code about equally often.

    All the choices turn at every step. Once they are back where they began, they are set off against each other.
    """
    sizes = list(map(len, choices))
    periods = list(itertools.accumulate(sizes, math.lcm, initial=1))
    offsets = [range(math.gcd(period, size)) for period, size in zip(periods, sizes, strict=False)]
    for shifts in itertools.product(*offsets):
        for step in range(periods[-1]):
            yield tuple(
                column_codes[(step + shift) % len(column_codes)]
                for column_codes, shift in zip(choices, shifts, strict=True)
            )


def tied_columns(columns: Columns, conditions: Iterable[Condition]) -> list[tuple[str, str]]:
    """The pairs of columns in which the code of the first always settles that of the second."""
    column_of = {code: name for name, column in columns.items() for code in column.codes}
    varied = [name for name, column in columns.items() if len(column.codes) > 1 and column.most == 1]
    partners: dict[tuple[str, str], dict[str, str]] = {pair: {} for pair in itertools.permutations(varied, 2)}
    for condition in conditions:
        code_in = {column_of[code]: code for code in condition}
        for first, second in [pair for pair in partners if code_in.keys() >= set(pair)]:
            if partners[first, second].setdefault(code_in[first], code_in[second]) != code_in[second]:
                del partners[first, second]
        if not partners:
            break
    return [pair for pair, met in partners.items() if met]
