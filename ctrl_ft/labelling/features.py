"""The features that the linear classifier reads, made from one view of a text."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ctrl_ft.text import words

_MOST_PRODUCTS = 2048
_PRODUCTS_FOR_A_DIMENSION = 8
_SCALE_FLOOR = 0.1  # Of the mean deviation. It is added to each, so that a constant feature stays small.
_LENGTH_WEIGHT = 0.3  # The deviation of a length's feature, where an embedding has unit length.
_LENGTH_SCALE_FLOORS = np.array([1, 0.1], np.float32)  # A word, and a tenth of the characters, are never much.
_FARTHEST_LENGTH = 3.0  # In standard deviations. A far longer text than any in training counts as this long.


def lengths_of(texts: Sequence[str]) -> np.ndarray:
    """`[texts, 2]`: each text's number of words, and the logarithm of its number of characters."""
    return np.array([[len(words.split(text)), np.log1p(len(text))] for text in texts], np.float32)


@dataclass(frozen=True)
class FeatureMap:
    """Maps embeddings to features: the embedding itself, products of its random projections, its length and a 1.

    The products approximate a quadratic kernel. Without them, least squares cannot separate many classes.
    """

    centre: np.ndarray  # [width]
    scale: np.ndarray  # [width]
    signs: np.ndarray  # [2, width, products], each 1 or -1.
    length_centre: np.ndarray  # [2]
    length_scale: np.ndarray  # [2]

    @classmethod
    def fitted(cls, embeddings: np.ndarray, lengths: np.ndarray, is_standardized: bool) -> Self:
        width = embeddings.shape[1]
        scale = np.ones(width, np.float32)
        if is_standardized:
            deviations = embeddings.std(axis=0)
            scale = deviations + _SCALE_FLOOR * deviations.mean() + 1e-12
        products = min(_MOST_PRODUCTS, _PRODUCTS_FOR_A_DIMENSION * width)
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (2, width, products))
        return cls(
            embeddings.mean(axis=0), scale, signs, lengths.mean(axis=0), lengths.std(axis=0) + _LENGTH_SCALE_FLOORS
        )

    @functools.cached_property
    def _projections(self) -> np.ndarray:
        return self.signs.astype(np.float32)

    def standardized(self, embeddings: np.ndarray) -> np.ndarray:
        return np.asarray((embeddings - self.centre) / self.scale)

    def __call__(self, embeddings: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Map `[texts, width]` embeddings and `[texts, 2]` lengths to `[texts, features]`."""
        centred = self.standardized(embeddings)
        unit = centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-12)
        first, second = unit @ self._projections
        products = first * second / first.shape[1] ** 0.5
        deviations = np.clip((lengths - self.length_centre) / self.length_scale, -_FARTHEST_LENGTH, _FARTHEST_LENGTH)
        intercept = np.ones((len(unit), 1), np.float32)
        return np.hstack([unit, products, _LENGTH_WEIGHT * deviations, intercept])
