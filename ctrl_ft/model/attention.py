"""Causal self-attention."""

from collections.abc import Callable

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.cache import Cache
from ctrl_ft.model.kernels import Mask
from ctrl_ft.model.layers import Layer, Norm
from ctrl_ft.model.rope import Rope
from ctrl_ft.model.setup import Setup
from ctrl_ft.runtime.graphs import is_compiling

Tap = Callable[[tf.Tensor], tf.Tensor]  # A block passes its matrix products through it, so that they can be kept.


class Attention(Layer):
    def __init__(self, index: int, architecture: Architecture, setup: Setup) -> None:
        super().__init__(f"blocks.{index}.attention", setup.precision)
        self.index, self.architecture, self.kernel = index, architecture, setup.kernel
        self.traits = architecture.blocks[index]
        self.qkv, self.out = (setup.linear(f"blocks.{index}.{name}", architecture) for name in ("qkv", "out"))
        if architecture.qk_norm != "none":
            self.query_norm = Norm(f"blocks.{index}.query_norm", architecture)
            self.key_norm = Norm(f"blocks.{index}.key_norm", architecture)

    def call(
        self, x: tf.Tensor, positions: tf.Tensor, seen_until: tf.Tensor | None, cache: Cache | None, tap: Tap
    ) -> tf.Tensor:
        """`x` is `[batch * length, width]`, and `positions` is `[batch, length]`."""
        architecture, head_width = self.architecture, self.architecture.head_width
        key_positions = None if cache is None else cache.key_positions(positions)
        mask = Mask(positions, key_positions, self.traits.window, seen_until)

        def by_head(part: tf.Tensor) -> tf.Tensor:
            shape = [*mask.shape, part.shape[1] // head_width, head_width]
            return tf.transpose(tf.reshape(part, shape), [0, 2, 1, 3])

        queries, keys, values = tf.split(tap(self.qkv(x)), architecture.outputs()["qkv"], axis=1)
        if architecture.qk_norm == "whole":
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys, values = map(by_head, (queries, keys, values))
        if architecture.qk_norm == "head":
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if rope := self.traits.rope:
            turn = _turn(positions, rope, architecture.context)
            queries, keys = _rotated(queries, *turn), _rotated(keys, *turn)
        if architecture.query_scale != 1:
            queries *= architecture.query_scale
        queries, keys = tf.cast(queries, self.precision), tf.cast(keys, self.precision)
        if cache is not None:
            keys, values = cache.update(self.index, positions, keys, values)
        mixed = tf.transpose(self.kernel(queries, keys, values, mask), [0, 2, 1, 3])
        return tap(self.out(tf.reshape(mixed, [-1, architecture.heads * head_width])))


def _turn(positions: tf.Tensor, rope: Rope, context: int) -> list[tf.Tensor]:
    """The cosine and the sine of each position's angles. Without the barrier, XLA works them out for every head."""
    rates = tf.constant(rope.rates(is_long=context > rope.original_context))
    if rope.long_factors:  # A caller of the Keras model may pass more tokens than the context.
        rates = tf.where(tf.shape(positions)[1] > rope.original_context, rope.rates(is_long=True), rates)
    angles = tf.expand_dims(tf.expand_dims(tf.cast(positions, tf.float32), 1), 3) * rates
    turn = [tf.cos(angles), tf.sin(angles)]
    if rope.attention_factor != 1:
        turn = [part * rope.attention_factor for part in turn]
    return list(xla.optimization_barrier(*turn)) if is_compiling() else turn


def _rotated(x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor) -> tf.Tensor:
    """Of the features that are rotated, feature i of the first half pairs with feature i of the second."""
    half = cos.shape[3]
    sizes = [size for size in (half, half, x.shape[3] - 2 * half) if size]
    first, second, *unrotated = tf.split(tf.cast(x, tf.float32), sizes, axis=3)
    return tf.concat([first * cos - second * sin, second * cos + first * sin, *unrotated], 3)
