"""What an attention kernel is given, and the kernel that runs on every device. `flash` has the other one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf


@dataclass(frozen=True)
class Mask:
    """A token sees itself and the `position` tokens of its own document that come before it.

    Those lie just before it, unless documents share their beginnings. `seen_until` then says, for each token, the place
    at which the last document that has it ends.
    """

    positions: tf.Tensor  # `[batch, length]`. They start again at 0 where a row packs another document.
    key_positions: tf.Tensor | None = None  # `[batch or 1, keys]`, if the keys are those of a cache.
    window: int | None = None  # The most tokens that one sees, itself included.
    seen_until: tf.Tensor | None = None  # `[batch, length]`.

    @property
    def shape(self) -> list[Any]:
        """`[batch, length]`, to reshape with. It is a constant, with -1 for what is unknown, unless both are."""
        known = [size or -1 for size in self.positions.shape]
        return list(tf.unstack(tf.shape(self.positions))) if known == [-1, -1] else known

    def dense(self) -> tf.Tensor:
        """Whether each token sees each key, as `[batch, 1, length, keys]`."""
        positions = tf.expand_dims(self.positions, 2)  # LiteRT's converter does not take indexing with None.
        if self.key_positions is not None:
            distance = positions - tf.expand_dims(self.key_positions, 1)
            sees = distance >= 0
        elif self.seen_until is not None:
            places = tf.range(tf.shape(self.positions)[1])
            distance = positions - self.positions[:, None]
            sees = (places[:, None] >= places) & (places[:, None] < self.seen_until[:, None])
        else:
            places = tf.range(tf.shape(self.positions)[1])
            distance = places[:, None] - places
            sees = (distance >= 0) & (distance <= positions)
        return tf.expand_dims(sees if self.window is None else sees & (distance < self.window), 1)


# Queries `[batch, heads, length, head_width]`, and keys and values `[batch, kv_heads, keys, head_width]`, to the first.
Kernel = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, Mask], tf.Tensor]


def plain(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, mask: Mask) -> tf.Tensor:
    """The kernel for every device. It holds all `[length, keys]` scores."""
    (batch, length), (_, heads, _, head_width), kv_heads = mask.shape, queries.shape, keys.shape[1]
    # Heads that share keys are stacked as if they were one longer text.
    group, bias = heads // kv_heads, tf.where(mask.dense(), 0.0, -1e30)
    stacked = tf.reshape(queries, [batch, kv_heads, group * length if mask.positions.shape[1] else -1, head_width])
    scores = tf.matmul(stacked * head_width**-0.5, keys, transpose_b=True)
    weights = tf.nn.softmax(
        tf.cast(scores, tf.float32) + tf.concat([bias] * group, 2)
    )  # LiteRT's converter loses a tile.
    return tf.reshape(tf.matmul(tf.cast(weights, values.dtype), values), [batch, heads, length, head_width])
