"""NumPy arrays, as they pass between the readers and the model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def padded(rows: Sequence[Sequence[int]], fill: int = 0) -> Array:
    table = np.full((len(rows), max(1, *map(len, rows))), fill, np.int32)
    for place, row in zip(table, rows, strict=True):
        place[: len(row)] = row
    return table


def lengths(rows: Sequence[Sequence[int]]) -> Array:
    return np.array([len(row) for row in rows], np.int32)
