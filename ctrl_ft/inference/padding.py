"""Rows of unequal lengths as one array."""

from collections.abc import Sequence

import numpy as np


def padded(rows: Sequence[Sequence[int]], fill: int = 0, width: int = 1) -> np.ndarray:
    """Stack rows of ids into one int32 array, padded on the right with `fill` to at least `width` columns."""
    table = np.full((len(rows), max(width, *map(len, rows))), fill, np.int32)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table


def lengths(rows: Sequence[Sequence[int]]) -> np.ndarray:
    return np.array([len(row) for row in rows], np.int32)
