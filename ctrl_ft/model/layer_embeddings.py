"""Gemma 4's embedding of each token for each block."""

import tensorflow as tf

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.layers import Layer, Linear, Norm
from ctrl_ft.model.setup import Setup


class LayerEmbeddings(Layer):
    """It is never trained: its table is half of the model, and a run's text touches little of it."""

    def __init__(self, architecture: Architecture, setup: Setup) -> None:
        super().__init__("layer_embeddings", setup.precision)
        self.architecture, self.table = architecture, setup.vocabulary("layer_embedding", biased=False)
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
