"""One block of the transformer: a mixer and an MLP, each added to the residual stream."""

from collections.abc import Sequence

import tensorflow as tf

from ctrl_ft.model import noise
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.attention import Attention, Tap
from ctrl_ft.model.cache import Cache
from ctrl_ft.model.convolution import GatedConvolution
from ctrl_ft.model.delta import GatedDelta
from ctrl_ft.model.layers import Arrays, Layer, Norm, gelu, silu
from ctrl_ft.model.setup import Setup


class Mlp(Layer):
    def __init__(self, index: int, architecture: Architecture, setup: Setup) -> None:
        super().__init__(f"blocks.{index}.mlp", setup.precision)
        self.kind = architecture.mlp
        self.up, self.down = (setup.linear(f"blocks.{index}.{name}", architecture) for name in ("up", "down"))

    def call(self, x: tf.Tensor, tap: Tap) -> tf.Tensor:
        x = tap(self.up(x))
        if self.kind == "relu":
            return self.down(tf.nn.relu(x))
        if self.kind == "gelu":
            return self.down(gelu(tf.cast(x, tf.float32)))
        gate, x = (tf.cast(half, tf.float32) for half in tf.split(x, 2, axis=1))  # So their gradients join in 16 bits.
        return self.down((silu if self.kind == "gated_silu" else gelu)(gate) * x)


_MIXERS = {"attention": Attention, "convolution": GatedConvolution, "delta": GatedDelta}


class Block(Layer):
    def __init__(self, index: int, architecture: Architecture, setup: Setup) -> None:
        super().__init__(f"blocks.{index}", setup.precision)
        self.dropout, self.traits, self.residual_scale = (
            setup.dropout,
            architecture.blocks[index],
            architecture.residual_scale,
        )
        self.mixer, self.mlp = _MIXERS[self.traits.mixer](index, architecture, setup), Mlp(index, architecture, setup)
        self.norms = {name: Norm(f"blocks.{index}.{name}", architecture) for name in architecture.block_norms}
        self.has_embedding = bool(architecture.layer_width)
        if self.has_embedding:
            self.gate, self.out = (setup.linear(f"{self.name}.layer_{name}", architecture) for name in ("gate", "out"))

    def load(self, weights: Arrays, matrix_type: str) -> None:
        if self.has_embedding:
            self.factor = self.hold(f"{self.name}.factor", weights[f"{self.name}.factor"], trainable=False)

    def call(
        self,
        streams: Sequence[tf.Tensor],
        positions: tf.Tensor,
        seeds: tf.Tensor | None = None,
        seen_until: tf.Tensor | None = None,
        cache: Cache | None = None,
        tap: Tap = lambda product: product,
    ) -> list[tf.Tensor]:
        """The first of `streams` is the residual stream, `[batch * length, width]` in float32.

        The block's own embedding follows, if it has one, and then any keys and values that it borrows. It returns the
        residual stream, and any that it lends.
        """
        x, borrowed = streams[0], streams[1 + self.has_embedding :]
        of_attention = {"seen_until": seen_until, "borrowed": borrowed} if self.traits.mixer == "attention" else {}
        mixed, *lent = self.mixer(self._normed("attention_norm", x), positions, cache=cache, tap=tap, **of_attention)
        x = self._added(x, self._normed("attention_out_norm", mixed), seeds, site=0)
        x = self._added(x, self._normed("mlp_out_norm", self.mlp(self._normed("mlp_norm", x), tap=tap)), seeds, site=1)
        if self.has_embedding:
            own = self.out(gelu(tf.cast(self.gate(x), tf.float32)) * streams[1])
            x = (x + self._normed("layer_out_norm", own)) * self.factor
        return [x, *lent]

    def _added(self, x: tf.Tensor, change: tf.Tensor, seeds: tf.Tensor | None, site: int) -> tf.Tensor:
        change = noise.dropout(change, self.dropout, seeds, site)
        return x + (change if self.residual_scale == 1 else change * self.residual_scale)

    def _normed(self, name: str, x: tf.Tensor) -> tf.Tensor:
        """In float32, and through this norm if the architecture has it."""
        return self.norms[name](x) if name in self.norms else tf.cast(x, tf.float32)
