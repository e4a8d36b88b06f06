"""Causal self-attention."""

from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.cache import Cache
from ctrl_ft.model.kernels import Mask
from ctrl_ft.model.layers import Layer, Norm, unit_rms
from ctrl_ft.model.rope import Rope
from ctrl_ft.model.setup import Setup
from ctrl_ft.runtime.graphs import is_compiling

Tap = Callable[[tf.Tensor], tf.Tensor]  # A block passes its matrix products through it, so that they can be kept.


class Attention(Layer):
    def __init__(self, index: int, architecture: Architecture, setup: Setup) -> None:
        super().__init__(f"blocks.{index}.attention", setup.precision)
        self.architecture, self.kernel, self.traits = architecture, setup.kernel, architecture.blocks[index]
        self.state, self.head_width = architecture.first_state(index), self.traits.head_width or architecture.head_width
        first = "qkv" if self.traits.keys_from is None else "query"
        self.sizes = tuple(architecture.outputs(self.traits)[first])
        self.qkv, self.out = (setup.linear(f"blocks.{index}.{name}", architecture) for name in (first, "out"))
        if architecture.qk_norm != "none":
            self.query_norm = Norm(f"blocks.{index}.query_norm", architecture)
            self.key_norm = Norm(f"blocks.{index}.key_norm", architecture) if first == "qkv" else None

    def call(
        self,
        x: tf.Tensor,
        positions: tf.Tensor,
        seen_until: tf.Tensor | None,
        cache: Cache | None,
        tap: Tap,
        borrowed: Sequence[tf.Tensor],
    ) -> list[tf.Tensor]:
        """`x` is `[batch * length, width]`, and `positions` is `[batch, length]`.

        The result is followed by the keys and values, if it lends them. `borrowed` are those that another block lent.
        """
        architecture, rope = self.architecture, self.traits.rope
        key_positions = None if cache is None else cache.key_positions(positions)
        mask = Mask(positions, key_positions, self.traits.window, seen_until)
        turn = _turn(positions, rope, architecture.context) if rope else None

        def by_head(part: tf.Tensor) -> tf.Tensor:
            shape = [*mask.shape, part.shape[1] // self.head_width, self.head_width]
            return tf.transpose(tf.reshape(part, shape), [0, 2, 1, 3])

        def placed(part: tf.Tensor, norm: str) -> tf.Tensor:
            part = by_head(getattr(self, norm)(part) if architecture.qk_norm == "whole" else part)
            part = getattr(self, norm)(part) if architecture.qk_norm == "head" else part
            return _rotated(part, *turn) if turn else part

        queries, *own = tf.split(tap(self.qkv(x)), self.sizes, axis=1)
        if architecture.gated_attention:
            halves = tf.unstack(tf.reshape(queries, [-1, architecture.heads, 2, self.head_width]), axis=2)
            queries, gate = (tf.reshape(half, [-1, architecture.heads * self.head_width]) for half in halves)
        queries = self._scaled(placed(queries, "query_norm"), positions)
        if own:
            keys, values = placed(own[0], "key_norm"), by_head(own[1])
            values = unit_rms(tf.cast(values, tf.float32), architecture.epsilon) if architecture.value_norm else values
            own = [tf.cast(part, self.precision) for part in (keys, values)]
            own = own if cache is None else cache.update(self.state, positions, *own)
        keys, values = own or borrowed
        mixed = tf.transpose(self.kernel(tf.cast(queries, self.precision), keys, values, mask), [0, 2, 1, 3])
        mixed = tf.reshape(mixed, [-1, architecture.heads * self.head_width])
        return [
            tap(self.out(mixed * tf.sigmoid(gate) if architecture.gated_attention else mixed)),
            *own * self.traits.lends_keys,
        ]

    def _scaled(self, queries: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
        """The kernel divides by the square root of this block's own `head_width`."""
        architecture, rope = self.architecture, self.traits.rope
        if (scale := architecture.query_scale * (self.head_width / architecture.head_width) ** 0.5) != 1:
            queries *= scale
        if rope and rope.query_growth:
            passed = tf.floor(tf.cast(positions, tf.float32) / rope.original_context)
            queries *= tf.expand_dims(tf.expand_dims(1 + rope.query_growth * tf.math.log(1 + passed), 1), 3)
        return queries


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
