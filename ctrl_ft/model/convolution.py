"""A short causal convolution of each channel by itself, and the mixer of LFM2, which is one between two gates."""

import tensorflow as tf

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.attention import Tap
from ctrl_ft.model.cache import KVCache
from ctrl_ft.model.kernels import Mask
from ctrl_ft.model.layers import Arrays, Layer
from ctrl_ft.model.setup import Setup


class ShortConvolution(Layer):
    def __init__(self, index: int, architecture: Architecture) -> None:
        super().__init__(f"blocks.{index}.taps", "float32")
        self.state, self.before = architecture.first_state(index), architecture.taps - 1

    def load(self, weights: Arrays, matrix_type: str) -> None:
        self.taps = self.take(weights, self.name)

    def call(self, x: tf.Tensor, positions: tf.Tensor, cache: KVCache | None) -> tf.Tensor:
        """`[batch * length, channels]` to `[batch, length, channels]`. No tap reaches into an earlier document."""
        before, x = self.before, tf.reshape(tf.cast(x, tf.float32), [*Mask(positions).shape, x.shape[1]])
        if cache is None:
            joined = tf.pad(x, [[0, 0], [before, 0], [0, 0]])
        else:
            joined = tf.concat([cache.state(self.state, positions)[:, 0], x], 1)
            last = tf.reduce_sum(tf.cast(cache.is_real(positions), tf.int32), 1, keepdims=True) + tf.range(before)
            cache.keep(self.state, tf.gather(joined, last, batch_dims=1)[:, None])
        taps = tf.unstack(tf.reshape(tf.convert_to_tensor(self.taps), [-1, before + 1]), axis=1)
        earlier = (
            tf.where(positions[:, :, None] >= before - at, joined[:, at : at - before], 0.0) * tap
            for at, tap in enumerate(taps[:-1])
        )
        return sum(earlier, x * taps[-1])


class GatedConvolution(Layer):
    def __init__(self, index: int, architecture: Architecture, setup: Setup) -> None:
        super().__init__(f"blocks.{index}.convolution", setup.precision)
        self.up, self.out = (setup.linear(f"blocks.{index}.convolution_{end}", architecture) for end in ("in", "out"))
        self.convolution = ShortConvolution(index, architecture)

    def call(self, x: tf.Tensor, positions: tf.Tensor, cache: KVCache | None, tap: Tap) -> list[tf.Tensor]:
        first_gate, second_gate, x = tf.split(tf.cast(tap(self.up(x)), tf.float32), 3, axis=1)
        mixed = tf.reshape(self.convolution(first_gate * x, positions, cache=cache), [-1, x.shape[1]])
        return [tap(self.out(second_gate * mixed))]
