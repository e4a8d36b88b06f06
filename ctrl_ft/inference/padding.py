"""Rows of unequal lengths as one array."""

from collections.abc import Sequence

import numpy as np


def padded(rows: Sequence[Sequence[int]], fill: int = 0) -> np.ndarray:
    table = np.full((len(rows), max(1, *map(len, rows))), fill, np.int32)
    for place, row in zip(table, rows, strict=True):
        place[: len(row)] = row
    return table


def lengths(rows: Sequence[Sequence[int]]) -> np.ndarray:
    return np.array([len(row) for row in rows], np.int32)
