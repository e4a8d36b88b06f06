"""Rows of unequal lengths as one array."""

from collections.abc import Sequence

import numpy as np


def padded(rows: Sequence[Sequence[int]], fill: int = 0, width: int = 1) -> np.ndarray:
    """As wide as the longest row, or as `width` if that is more."""
    table = np.full((len(rows), max(width, *map(len, rows))), fill, np.int32)
    for place, row in zip(table, rows, strict=True):
        place[: len(row)] = row
    return table


def lengths(rows: Sequence[Sequence[int]]) -> np.ndarray:
    return np.array([len(row) for row in rows], np.int32)
