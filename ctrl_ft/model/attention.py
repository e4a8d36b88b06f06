"""Causal self-attention. The mask is a description, which each kernel reads in its own way."""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.cache import KVCache
from ctrl_ft.model.layers import Layer, Linear, Norm


@dataclass(frozen=True)
class Mask:
    """A token sees itself and the `position` tokens before it: its own document, and no other."""

    positions: tf.Tensor  # `[batch, length]`. They start again at 0 where a row packs another document.
    capacity: tf.Tensor | None = None  # Of the cache, if the keys are those of one.

    def dense(self) -> tf.Tensor:
        """Whether each token sees each key, as `[batch, 1, length, keys]`."""
        if self.capacity is not None:
            return (tf.range(self.capacity) <= self.positions[..., None])[:, None]
        places = tf.range(tf.shape(self.positions)[1])
        distance = places[:, None] - places
        return ((distance >= 0) & (distance <= self.positions[..., None]))[:, None]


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


class Attention(Layer):
    def __init__(self, index: int, architecture: Architecture, precision: str) -> None:
        super().__init__(f"blocks.{index}.attention", precision)
        self.index, self.architecture = index, architecture
        self.kernel: Kernel = plain
        self.qkv, self.out = (Linear(f"blocks.{index}.{name}", architecture, precision) for name in ("qkv", "out"))
        if architecture.qk_norm:
            self.query_norm = Norm(f"blocks.{index}.query_norm", architecture)
            self.key_norm = Norm(f"blocks.{index}.key_norm", architecture)

    def call(self, x: tf.Tensor, positions: tf.Tensor, cache: KVCache | None = None) -> tf.Tensor:
        """`x` is `[batch * length, width]`, and `positions` is `[batch, length]`."""
        architecture = self.architecture
        heads = [architecture.heads, architecture.kv_heads, architecture.kv_heads]
        qkv = tf.reshape(self.qkv(x), [*tf.unstack(tf.shape(positions)), sum(heads), architecture.head_width])
        queries, keys, values = (tf.transpose(part, [0, 2, 1, 3]) for part in tf.split(qkv, heads, axis=2))
        if architecture.qk_norm:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if architecture.positions == "rotary":
            queries, keys = (_rotated(part, positions, architecture) for part in (queries, keys))
        queries, keys = tf.cast(queries, self.precision), tf.cast(keys, self.precision)
        if cache is not None:
            keys, values = cache.update(self.index, positions, keys, values)
        mixed = self.kernel(queries, keys, values, Mask(positions, None if cache is None else cache.capacity))
        return self.out(tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, heads[0] * architecture.head_width]))


def _rotated(x: tf.Tensor, positions: tf.Tensor, architecture: Architecture) -> tf.Tensor:
    """Rotary positions (RoPE). Feature i of a head's first half pairs with feature i of its second."""
    angles = tf.cast(positions, tf.float32)[:, None, :, None] * tf.constant(architecture.rotary_rates)
    cos, sin = tf.cos(angles), tf.sin(angles)
    first, second = tf.split(tf.cast(x, tf.float32), 2, axis=3)
    return tf.concat([first * cos - second * sin, second * cos + first * sin], 3)
