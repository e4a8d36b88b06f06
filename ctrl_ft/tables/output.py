"""A table that is about to be written, whatever its format will be."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

Cells = dict[str, Any]  # By the keys of their columns.
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Output:
    titles: Mapping[str, str]  # By key. Two columns can share a title, and never a key.
    rows: Callable[[], Iterable[Cells]]  # Each call starts from the first row.
    types: Mapping[str, type] = field(default_factory=dict)  # Of the columns for which they are known.
    from_csv: Collection[str] = ()  # The columns that a CSV file had just so, unescaped.
    delimiter: str = ","
    has_bom: bool = False  # Excel saves UTF-8 with a byte-order mark, and misreads it without.
    arrow: Callable[[], Iterable[Any]] | None = None  # The same rows as Arrow tables, with their own types.


def batches(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    """Yield lists of `size` items, of which the last may be shorter."""
    left = iter(items)
    while batch := list(itertools.islice(left, size)):
        yield batch
