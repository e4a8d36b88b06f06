"""One block of the transformer: attention and an MLP, each added to the residual stream."""

import tensorflow as tf

from ctrl_ft.model import noise
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.attention import Attention, Tap
from ctrl_ft.model.cache import Cache
from ctrl_ft.model.layers import Layer, Norm
from ctrl_ft.model.setup import Setup


def _gelu(x: tf.Tensor) -> tf.Tensor:
    """GPT-2's tanh approximation, written with a sigmoid in fewer operations."""
    return x * tf.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))


def _silu(x: tf.Tensor) -> tf.Tensor:
    return x * tf.sigmoid(x)


class Mlp(Layer):
    def __init__(self, index: int, architecture: Architecture, setup: Setup) -> None:
        super().__init__(f"blocks.{index}.mlp", setup.precision)
        self.kind = architecture.mlp
        self.up, self.down = (setup.linear(f"blocks.{index}.{name}", architecture) for name in ("up", "down"))

    def call(self, x: tf.Tensor, tap: Tap) -> tf.Tensor:
        x = tap(self.up(x))
        if self.kind == "relu":
            return self.down(tf.nn.relu(x))
        x = tf.cast(x, tf.float32)
        if self.kind == "gelu":
            return self.down(_gelu(x))
        gate, x = tf.split(x, 2, axis=1)
        return self.down((_silu if self.kind == "gated_silu" else _gelu)(gate) * x)


class Block(Layer):
    def __init__(self, index: int, architecture: Architecture, setup: Setup) -> None:
        super().__init__(f"blocks.{index}", setup.precision)
        self.dropout, self.traits = setup.dropout, architecture.blocks[index]
        self.attention, self.mlp = Attention(index, architecture, setup), Mlp(index, architecture, setup)
        self.norms = {name: Norm(f"blocks.{index}.{name}", architecture) for name in architecture.block_norms}

    def call(
        self,
        x: tf.Tensor,
        positions: tf.Tensor,
        seeds: tf.Tensor | None = None,
        seen_until: tf.Tensor | None = None,
        cache: Cache | None = None,
        tap: Tap = lambda product: product,
    ) -> tf.Tensor:
        """`x` is the residual stream, `[batch * length, width]` in float32."""
        attended = self.attention(self._normed("attention_norm", x), positions, seen_until, cache=cache, tap=tap)
        x += noise.dropout(self._normed("attention_out_norm", attended), self.dropout, seeds, site=0)
        transformed = self.mlp(self._normed("mlp_norm", x), tap=tap)
        return x + noise.dropout(self._normed("mlp_out_norm", transformed), self.dropout, seeds, site=1)

    def _normed(self, name: str, x: tf.Tensor) -> tf.Tensor:
        """In float32, and through this norm if the architecture has it."""
        return self.norms[name](x) if name in self.norms else tf.cast(x, tf.float32)
