"""Frozen weights in 8 and 4 bits. Each is rounded as it is loaded, and computes in the model's precision."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from ctrl_ft.model.layers import Arrays, Linear, Part, Vocabulary
from ctrl_ft.model.products import FEW_ROWS, convert_while_summing, project
from ctrl_ft.runtime.graphs import compiled, is_compiling
from ctrl_ft.settings.quantization import GROUP

_AT_ONCE = 2**17  # Weights that are rounded together. They stay in the cache, and the whole is never copied.
_SMALL = 128  # Whole numbers up to 127 could overflow a float16 product, so its input is made smaller by as much.


def _by_rows(rounded: Callable[[np.ndarray], list[np.ndarray]], matrix: np.ndarray) -> list[np.ndarray]:
    step = max(1, _AT_ONCE // matrix.shape[1])
    results = [np.empty((len(matrix), *part.shape[1:]), part.dtype) for part in rounded(matrix[:1])]
    for start in range(0, len(matrix), step):
        for result, part in zip(results, rounded(matrix[start : start + step]), strict=True):
            result[start : start + step] = part
    return results


def _in_8_bits(rows: np.ndarray) -> list[np.ndarray]:
    scale = np.maximum(np.abs(rows).max(axis=1), 1e-12) / 127
    return [np.rint(rows / scale[:, None]).astype(np.int8), scale]


def _in_4_bits(rows: np.ndarray) -> list[np.ndarray]:
    """Each group's 16 levels span its range, and are then fitted to its weights by least squares.

    A group is every nth input, so that both rounding and unpacking work on whole vectors of groups.
    """
    groups = np.pad(rows, [(0, 0), (0, -rows.shape[1] % GROUP)]).reshape(len(rows), GROUP, -1)
    least, mean = groups.min(axis=1, keepdims=True), groups.mean(axis=1, keepdims=True)
    scale = np.maximum(groups.max(axis=1, keepdims=True) - least, 1e-12) / 15
    levels = np.rint((groups - least) / scale)
    centred = levels - levels.mean(axis=1, keepdims=True)
    scale = (centred * groups).sum(axis=1) / np.maximum((centred * centred).sum(axis=1), 1)
    offset = mean[:, 0] - scale * levels.mean(axis=1)
    low, high = np.split(levels.astype(np.uint8), 2, axis=1)
    return [(low | high << 4).reshape(len(rows), -1).view(np.int8), scale.astype(np.float16), offset.astype(np.float16)]


@compiled
def _unpacked(packed: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, inputs: int, precision: str) -> tf.Tensor:
    pairs = tf.reshape(tf.cast(packed, tf.int32), [packed.shape[0], 1, GROUP // 2, -1])
    levels = tf.bitwise.right_shift(pairs, tf.constant([0, 4])[:, None, None]) & 15
    scale, offset = (tf.cast(each, tf.float32)[:, None, None] for each in (scale, offset))
    groups = tf.cast(levels, tf.float32) * scale + offset
    return tf.cast(tf.reshape(groups, [packed.shape[0], -1])[:, :inputs], precision)


def in_8_bits(matrix: np.ndarray) -> list[np.ndarray]:
    """Its levels, and a scale for each row."""
    return _by_rows(_in_8_bits, matrix)


def centred_in_8_bits(matrix: np.ndarray, centre: np.ndarray) -> list[np.ndarray]:
    """The levels and the scales of its rows less the centre, and that centre."""
    return [*_by_rows(lambda rows: _in_8_bits(rows - centre), matrix), centre]


@compiled
def _unpack_while_summing(
    x: tf.Tensor, packed: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, inputs: int
) -> tf.Tensor:
    return convert_while_summing(x, _unpacked(packed, scale, offset, inputs, "float32"))


class Int8Linear(Linear):
    """A scale for each output."""

    def load_kernel(self, weights: Arrays, matrix_type: str) -> None:
        self.trainable = False
        kernel, scale = in_8_bits(weights[f"{self.name}.kernel"])
        self.scale, self.kernel = self.hold(f"{self.name}.scale", scale), self.hold(f"{self.name}.kernel", kernel)

    def multiply(self, x: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.cast(super().multiply(x / _SMALL), tf.float32) * (self.scale * _SMALL), self.precision)


class Int4Linear(Linear):
    """Two weights in a byte, with a scale and an offset for each group."""

    def load_kernel(self, weights: Arrays, matrix_type: str) -> None:
        self.trainable = False
        parts = zip(("kernel", "scale", "offset"), _by_rows(_in_4_bits, weights[f"{self.name}.kernel"]), strict=True)
        self.kernel, self.scale, self.offset = (self.hold(f"{self.name}.{leaf}", part) for leaf, part in parts)

    def multiply(self, x: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([x]):  # Or a graph would unpack every layer's kernel at once, ahead of need.
            held = [tf.identity(each) for each in (self.kernel, self.scale, self.offset)]

        def unpack_first() -> tf.Tensor:
            return project(x, _unpacked(*held, self.shape[1], self.precision))

        if is_compiling():
            return unpack_first()
        return tf.cond(tf.shape(x)[0] <= FEW_ROWS, lambda: _unpack_while_summing(x, *held, self.shape[1]), unpack_first)


class Int8Vocabulary(Vocabulary):
    """A scale for each token, around the mean vector."""

    def load_matrix(self, matrix: np.ndarray, matrix_type: str) -> None:
        self.trainable, self.holds_centred, (levels, scale, centre) = (
            False,
            True,
            centred_in_8_bits(matrix, self.centre_of(matrix)),
        )
        self.centre, self.scale = self.hold(f"{self.name}_centre", centre), self.hold(f"{self.name}.scale", scale)
        self.matrix = self.hold(self.name, levels)

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        return super().rows(ids) * tf.gather(tf.convert_to_tensor(self.scale), ids)[..., None]

    def centred(self, part: Part) -> tf.Tensor:
        return super().centred(part) * tf.cast(part(tf.convert_to_tensor(self.scale)), self.precision)[:, None]

    def multiply(self, x: tf.Tensor, part: Part) -> tf.Tensor:
        return super().multiply(x / _SMALL, part) * (part(tf.convert_to_tensor(self.scale)) * _SMALL)
