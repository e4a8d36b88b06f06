"""Read a matrix a band of rows at a time, so that one which is larger than memory is never held whole."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

_BAND = 2**20  # Elements.


@dataclass(frozen=True)
class LazyMatrix:
    """A matrix whose rows are read on demand. It stands in for an array, and NumPy's functions read all of it."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]
    read: Callable[[int, int], np.ndarray]  # From a first row and the one after the last, to those rows in any type.

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        start, stop, step = rows.indices(len(self))
        return self.read(start, stop)[::step].astype(self.dtype, copy=False)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def astype(self, dtype: DTypeLike, copy: bool = False) -> np.ndarray:
        """This matrix in another type, still unread."""
        return lazy(self.shape, dtype, lambda start, stop: self[start:stop])


def lazy(shape: tuple[int, int], dtype: DTypeLike, read: Callable[[int, int], np.ndarray]) -> np.ndarray:
    """A `LazyMatrix`, typed as the array that it stands in for, so that readers of weights can pass it on."""
    return cast(np.ndarray, LazyMatrix(shape, np.dtype(dtype), read))


def is_lazy(tensor: object) -> bool:
    """Whether a tensor is a `LazyMatrix`, and not in memory."""
    return isinstance(tensor, LazyMatrix)


def of(tensor: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a tensor's rows in order, a few megabytes at a time."""
    rows = max(1, _BAND // math.prod(tensor.shape[1:]))
    for start in range(0, len(tensor), rows):
        yield tensor[start : start + rows]


def resized(matrix: np.ndarray, rows: int) -> np.ndarray:
    """A lazy matrix of so many rows: the first of `matrix`, and then zeros if it has too few."""

    def read(start: int, stop: int) -> np.ndarray:
        band = matrix[start:stop]
        return np.pad(band, [(0, stop - start - len(band)), (0, 0)])

    return lazy((rows, matrix.shape[1]), matrix.dtype, read)
