"""Conditions and columns. A condition is the control codes of one document or sample, each from a table's column."""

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
    """A text with its control codes."""

    codes: Condition
    text: str


@dataclass(frozen=True)
class Column:
    """One attribute, such as sentiment: the control codes that came from one column of a table."""

    codes: tuple[str, ...]
    most: int = 1  # The most codes of this column that one condition can have.
    span: tuple[float, ...] = ()  # For a column of numbers, the values of its least and its greatest code.


Columns = Mapping[str, Column]


def columns_from_json(stored: Mapping[str, Any]) -> dict[str, Column]:
    columns = {}
    for name, column in stored.items():
        span = span_of(column["codes"]) if column.get("span") else ()
        columns[name] = Column(tuple(column["codes"]), column["most"], span)
    return columns


def span_of(codes: Iterable[str]) -> tuple[float, ...]:
    """The least and the greatest value of codes such as `stars=4`, or () if there are no codes.

    That is the range which a numeric column steers over. The few rows that lay outside it got no code of their own.
    """
    values = [float(code.rpartition("=")[2]) for code in codes]
    return (min(values), max(values)) if values else ()


def key_of(column: int, value: str) -> str:
    """A provisional key for the code that is `value` in column number `column`.

    A code's final name depends on the other columns' values, so it goes by this key until all are read.
    """
    return f"{column}\t{value}" if column else value


def column_and_value(key: str) -> tuple[int, str]:
    """Split a key from `key_of` back into the column's number and the value."""
    column, _, value = key.rpartition("\t")
    return int(column or 0), value


def name_codes(values: Mapping[str, Iterable[str]], numeric: Collection[str] = ()) -> dict[str, dict[str, str]]:
    """For each column, the name of the control code for each of its values.

    The name is the value itself, or `COLUMN=value` if the column is `numeric` or the value alone would be ambiguous.
    """
    uses = collections.Counter(itertools.chain(*values.values()))
    qualifiers = tuple(f"{column}=" for column in values)
    names: dict[str, dict[str, str]] = {}
    for column, column_values in values.items():
        is_numeric = column in numeric
        if is_numeric:
            column_values = sorted(column_values, key=float)
        names[column] = {}
        for value in column_values:
            is_ambiguous = uses[value] > 1 or value.startswith(qualifiers)
            names[column][value] = f"{column}={value}" if is_numeric or is_ambiguous else value
    return names


def spelled(number: float) -> str:
    """A number as plain decimal text. It never has an exponent, whose plus sign would join two codes."""
    shortest = repr(float(number) + 0.0)  # Adding zero turns -0.0 into 0.0.
    return format(decimal.Decimal(shortest).normalize(), "f")


def neighbours(ascending: Sequence[float], value: float) -> dict[float, float]:
    """The one or two entries of `ascending` around `value`, each with its weight in a linear interpolation.

    A value beyond either end gets that end alone.
    """
    at = bisect.bisect_left(ascending, value)
    if at in (0, len(ascending)) or ascending[at] == value:
        return {ascending[min(at, len(ascending) - 1)]: 1.0}
    low, high = ascending[at - 1], ascending[at]
    return {low: (high - value) / (high - low), high: (value - low) / (high - low)}


def value_of(column: str, code: str) -> str:
    """A code's name without its `COLUMN=` prefix, if it has one."""
    return code.removeprefix(f"{column}=")


def combinations(choices: Sequence[Sequence[str]]) -> Iterator[Condition]:
    """Yield every way to take one code from each list, so that any prefix uses each code about equally often.

    Every list advances at every step. Once all are back where they began, they are shifted against each other.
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
    """The pairs of columns in which, over these conditions, the code of the first determines that of the second."""
    column_of = {code: name for name, column in columns.items() for code in column.codes}
    varied = [name for name, column in columns.items() if len(column.codes) > 1 and column.most == 1]
    partners: dict[tuple[str, str], dict[str, str]] = {pair: {} for pair in itertools.permutations(varied, 2)}
    for condition in conditions:
        code_in = {column_of[code]: code for code in condition}
        for first, second in list(partners):
            if first not in code_in or second not in code_in:
                continue
            partner = partners[first, second].setdefault(code_in[first], code_in[second])
            if partner != code_in[second]:
                del partners[first, second]
        if not partners:
            break
    return [pair for pair, seen_together in partners.items() if seen_together]
