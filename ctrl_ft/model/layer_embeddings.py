"""Gemma 4's embedding of each token for each block."""

from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from ctrl_ft.model.architecture import LAYER_EMBEDDING, Architecture
from ctrl_ft.model.layers import Arrays, Layer, Linear, Norm, Vocabulary
from ctrl_ft.model.quantized import in_8_bits
from ctrl_ft.model.setup import Setup
from ctrl_ft.storage import bands


def _stacked(parts: Iterable[np.ndarray], shape: tuple[int, ...], dtype: str) -> tf.Tensor:
    """Stack bands of rows into one tensor on the host, of which no second copy is ever made.

    Converting a whole array would copy it twice, and assigning to a variable's slices makes every later read copy it.
    """
    start = 0
    with tf.device("CPU:0"):
        whole = tf.zeros(shape, dtype)
        for part in parts:
            rows = tf.range(start, start + len(part))
            tf.raw_ops.InplaceUpdate(x=whole, i=rows, v=part.astype(dtype, copy=False))
            start += len(part)
    return whole


class _StreamedTable(Vocabulary):
    """A frozen table that is loaded a band of rows at a time, in floats or in 8 bits. It gives no logits."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(LAYER_EMBEDDING, setup.precision, biased=False, sharding=setup.sharding)
        self.is_in_8_bits = setup.quantization.vocabulary_bytes == 1

    def load(self, weights: Arrays, matrix_type: str) -> None:
        table = weights[self.name]
        parts = bands.of(table)
        self.holds_centred = self.is_in_8_bits or matrix_type != "float32"
        if self.holds_centred:
            total = np.zeros(table.shape[1], np.float64)
            for band in bands.of(table):
                total += band.sum(axis=0, dtype=np.float64)
            centre = (total / len(table)).astype(np.float32)
            self.centre = self.hold(f"{self.name}_centre", centre)
            parts = (band - centre for band in bands.of(table))
        if self.is_in_8_bits:
            self._hold_in_8_bits(parts, table.shape)
        else:
            self.matrix = self.hold(self.name, _stacked(parts, table.shape, matrix_type))

    def _hold_in_8_bits(self, parts: Iterable[np.ndarray], shape: tuple[int, ...]) -> None:
        scales = []

        def rounded() -> Iterator[np.ndarray]:
            for part in parts:
                levels, scale = in_8_bits(part)
                scales.append(scale)
                yield levels

        self.matrix = self.hold(self.name, _stacked(rounded(), shape, "int8"))
        self.scale = self.hold(f"{self.name}.scale", np.concatenate(scales))

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        rows = super().rows(ids)
        if self.is_in_8_bits:
            rows *= tf.gather(tf.convert_to_tensor(self.scale), ids)[..., None]
        return rows


class LayerEmbeddings(Layer):
    """It is never trained: its table is half of the model, and a run's text touches little of it."""

    def __init__(self, architecture: Architecture, setup: Setup) -> None:
        super().__init__("layer_embeddings", setup.precision)
        self.architecture = architecture
        self.table = _StreamedTable(setup)
        self.projection = Linear("layer_projection", architecture, setup.precision, sharding=None)
        self.norm = Norm("layer_norm", architecture)
        self.trainable = False

    def call(self, ids: tf.Tensor, x: tf.Tensor) -> list[tf.Tensor]:
        """`[tokens, layer_width]` for each block, from the ids and their embeddings. A new code has only the latter."""
        sizes, ids = self.architecture, tf.reshape(ids, [-1])
        rows = tf.where(ids[:, None] < sizes.vocabulary, self.table(tf.minimum(ids, sizes.vocabulary - 1)), 0.0)
        shape = [-1, sizes.layers, sizes.layer_width]
        projected = self.norm(tf.reshape(tf.cast(self.projection(x), tf.float32) * sizes.width**-0.5, shape))
        return list(tf.unstack((projected + tf.reshape(rows, shape) * sizes.layer_width**0.5) * 0.5**0.5, axis=1))
