"""The layers whose matrices LiteRT multiplies in 8 bits.

LiteRT rounds each row of activations to 8 bits too, with one scale. A language model's rows have a few huge entries,
which would leave no precision for the rest, so each layer first spreads those out or sets them apart.
"""

import functools
import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.layers import Arrays, Layer, Linear, Part, Vocabulary
from ctrl_ft.model.litert.linking import Weight
from ctrl_ft.model.quantized import centred_in_8_bits, in_8_bits
from ctrl_ft.model.setup import Setup
from ctrl_ft.storage import bands

_MOST_ROTATED = 64  # Features that are mixed together. More cost more than they gain.
_OUTLIER = 4  # Times the mean size of a row's entries.
_EXACT_COLUMNS = 16


@functools.cache
def _rotation(size: int) -> np.ndarray:
    """An orthogonal Hadamard matrix. Its rows get random signs, or it would gather the inputs' mean in one output."""
    hadamard: np.ndarray = np.ones((1, 1))
    while len(hadamard) < size:
        hadamard = np.kron([[1, 1], [1, -1]], hadamard)
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))
    return np.asarray(signs * hadamard / math.sqrt(size), np.float32)


def _rotated(matrix: np.ndarray, group: int) -> np.ndarray:
    """A lazy matrix in which each `group` of columns is rotated."""

    def read(start: int, stop: int) -> np.ndarray:
        groups = matrix[start:stop].reshape(-1, group)
        return np.reshape(groups @ _rotation(group), (stop - start, -1))

    rows, columns = matrix.shape
    return bands.lazy((rows, columns), np.float32, read)


class RotatedLinear(Linear):
    """Groups of inputs are rotated, and the kernel's columns with them, as in QuaRot (Ashkboos et al., 2024).

    That leaves the product as it is, and spreads a large input over its group.

    The columns that have the largest weights stay in float32. A text's first token gives them inputs of thousands,
    whose effect a later block has to cancel (Yu et al., 2024, "The Super Weight in Large Language Models").
    Rounded, they would leave noise in place of the prediction after that token.
    """

    held: Mapping[str, Weight]  # The kernel, in the pieces that `multiply` needs.
    operands: Mapping[str, tf.Tensor]  # They stand for those pieces while a part is traced.

    @property
    def _group(self) -> int:
        return math.gcd(self.shape[1], _MOST_ROTATED)

    def load_kernel(self, weights: Arrays, matrix_type: str) -> None:
        """Leave the kernel to `round_kernel`, which can run for several layers at once."""

    def round_kernel(self, kernel: np.ndarray) -> None:
        """Take a float32 kernel, and overwrite it."""
        largest = np.maximum(kernel.max(axis=0), -kernel.min(axis=0))
        exact = np.argsort(largest)[-_EXACT_COLUMNS:]
        # XNNPACK has no gather, so a product picks the inputs.
        picks = np.equal(exact[:, None], np.arange(self.shape[1])).astype(np.float32)
        columns = kernel[:, exact]
        kernel[:, exact] = 0
        self.held = {
            "picks": Weight(picks),
            "columns": Weight(columns),
            "is_rounded": Weight(1 - picks.sum(axis=0)),
            "matrix": Weight(*in_8_bits(_rotated(kernel, self._group))),
        }

    def multiply(self, x: tf.Tensor) -> tf.Tensor:
        picked = tf.matmul(x, self.operands["picks"], transpose_b=True)
        exact = tf.matmul(picked, self.operands["columns"], transpose_b=True)
        groups = tf.reshape(x * self.operands["is_rounded"], [-1, self._group])
        rotated = tf.reshape(tf.matmul(groups, _rotation(self._group)), [-1, x.shape[1]])
        return tf.matmul(rotated, self.operands["matrix"], transpose_b=True) + exact


class SplitVocabulary(Vocabulary):
    """Its matrix may be the embedding too, and so is not rotated. A state's outliers are multiplied as a second row."""

    operand: tf.Tensor

    def load(self, weights: Arrays, matrix_type: str) -> None:
        """GPT-2's last norm makes a few features huge, and so the rounding of their columns. Those stay exact."""
        self._exact = np.argsort(np.abs(weights["final_norm.scale"]))[-_EXACT_COLUMNS:]
        super().load(weights, matrix_type)

    def load_matrix(self, matrix: np.ndarray, matrix_type: str) -> None:
        self.holds_centred = True
        self.levels, self.scale, self.centre = centred_in_8_bits(matrix, self.centre_of(matrix))
        self._columns = matrix[:, self._exact] - self.centre[self._exact]

    @property
    def converts_its_matrix(self) -> bool:
        return False

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(self.operand, ids), tf.float32) * tf.gather(self.scale[:, None], ids)

    def multiply(self, x: tf.Tensor, part: Part) -> tf.Tensor:
        exact = tf.matmul(tf.gather(x, self._exact, axis=1), self._columns, transpose_b=True)
        is_rounded = np.isin(range(x.shape[1]), self._exact, invert=True)
        x *= is_rounded.astype(np.float32)
        limit = _OUTLIER * tf.reduce_mean(tf.abs(x), 1, keepdims=True)
        usual = tf.maximum(tf.minimum(x, limit), -limit)
        both = tf.matmul(tf.concat([usual, x - usual], 0), self.operand, transpose_b=True)
        return tf.add(*tf.split(both, 2)) + exact


class LiteSetup(Setup):
    def vocabulary(self, name: str, biased: bool, cap: float | None = None) -> Vocabulary:
        return SplitVocabulary(name, self.precision, biased)

    def linear(self, name: str, architecture: Architecture) -> Layer:
        return RotatedLinear(name, architecture, self.precision, None)
