"""What an attention kernel is given, and the kernel that runs on every device. `flash` has the other one."""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf


@dataclass(frozen=True)
class Mask:
    """A token sees itself and the `position` tokens before it, which are those of its own document."""

    positions: tf.Tensor  # `[batch, length]`. They start again at 0 where a row packs another document.
    capacity: tf.Tensor | None = None  # Of the cache, if the keys are those of one.
    window: int | None = None  # The most tokens that one sees, itself included.

    def dense(self) -> tf.Tensor:
        """Whether each token sees each key, as `[batch, 1, length, keys]`."""
        positions = self.positions[..., None]
        if self.capacity is not None:
            distance = positions - tf.range(self.capacity)
            sees = distance >= 0
        else:
            places = tf.range(tf.shape(self.positions)[1])
            distance = places[:, None] - places
            sees = (distance >= 0) & (distance <= positions)
        return (sees if self.window is None else sees & (distance < self.window))[:, None]


# Queries `[batch, heads, length, head_width]`, and keys and values `[batch, kv_heads, keys, head_width]`, to the first.
Kernel = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, Mask], tf.Tensor]


def plain(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, mask: Mask) -> tf.Tensor:
    """The kernel for every device. It holds all `[length, keys]` scores."""
    heads, kv_heads = queries.shape[1], keys.shape[1]

    def regrouped(x: tf.Tensor, groups: int) -> tf.Tensor:
        """Heads that share keys are stacked as if they were one longer text."""
        return x if heads == kv_heads else tf.reshape(x, [tf.shape(x)[0], groups, -1, tf.shape(x)[3]])

    scores = tf.matmul(regrouped(queries * queries.shape[3] ** -0.5, kv_heads), keys, transpose_b=True)
    weights = tf.nn.softmax(tf.where(mask.dense(), tf.cast(regrouped(scores, heads), tf.float32), -1e30))
    return regrouped(tf.matmul(regrouped(tf.cast(weights, values.dtype), kv_heads), values), heads)
