"""The transformer, as one Keras model. Training, scoring, cached decoding and the SavedModel all run this pass."""

import dataclasses
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from ctrl_ft.model import noise
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.attention import Attention
from ctrl_ft.model.cache import KVCache
from ctrl_ft.model.layers import Layer, Linear, Norm, Table, Vocabulary, Weights


class Mlp(Layer):
    def __init__(self, index: int, architecture: Architecture, precision: str) -> None:
        super().__init__(f"blocks.{index}.mlp", precision)
        self.activation = {"relu": tf.nn.relu, "gelu": _gelu, "gated_silu": _gated_silu}[architecture.mlp]
        self.up, self.down = (Linear(f"blocks.{index}.{name}", architecture, precision) for name in ("up", "down"))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self.down(self.activation(self.up(x)))


class Block(Layer):
    def __init__(self, index: int, architecture: Architecture, precision: str, dropout: float) -> None:
        super().__init__(f"blocks.{index}", precision)
        self.dropout = dropout
        self.attention_norm = Norm(f"blocks.{index}.attention_norm", architecture)
        self.attention = Attention(index, architecture, precision)
        self.mlp_norm = Norm(f"blocks.{index}.mlp_norm", architecture)
        self.mlp = Mlp(index, architecture, precision)

    def call(
        self, x: tf.Tensor, positions: tf.Tensor, seeds: tf.Tensor | None = None, cache: KVCache | None = None
    ) -> tf.Tensor:
        """`x` is the residual stream, `[batch * length, width]` in float32."""
        attended = self.attention(self.attention_norm(x), positions, cache=cache)
        x += noise.dropout(tf.cast(attended, tf.float32), self.dropout, seeds, site=0)
        x += noise.dropout(tf.cast(self.mlp(self.mlp_norm(x)), tf.float32), self.dropout, seeds, site=1)
        return x

    def linears(self) -> list[tuple[Layer, Linear]]:
        """Each linear layer, after the layer that holds it."""
        attention, mlp = self.attention, self.mlp
        return [(attention, attention.qkv), (attention, attention.out), (mlp, mlp.up), (mlp, mlp.down)]


class Transformer(keras.Model):
    """It has no weights until `load`. Before that, it can be frozen, and `adapters` can change its layers."""

    def __init__(self, architecture: Architecture, precision: str = "float32", dropout: float = 0.0) -> None:
        super().__init__(name="transformer", autocast=False, dtype="float32")
        self.architecture, self.precision, self.dropout = architecture, precision, dropout
        biased = "softmax" in architecture.biases
        # The largest tensors come first, to be read while there is the most room for their float32 copies.
        self.embedding = Vocabulary("embedding", precision, biased and architecture.tied)
        self.softmax = self.embedding if architecture.tied else Vocabulary("softmax", precision, biased)
        self.code_embedding = Table("code_embedding") if architecture.code_rows else None
        self.positions = Table("positions") if architecture.positions == "learned" else None
        self.blocks = [Block(index, architecture, precision, dropout) for index in range(architecture.layers)]
        self.final_norm = Norm("final_norm", architecture)
        self.built = True

    def sublayers(self) -> list[Layer]:
        return list(self._flatten_layers(include_self=False))

    def load(self, weights: Weights, compact: bool = False, trained_type: str = "float32") -> Self:
        """Read the weights one by one. `compact` holds frozen matrices in 16 bits even to compute in float32."""
        frozen_type = "float16" if compact and self.precision == "float32" else self.precision
        for layer in self.sublayers():
            layer.load(weights, trained_type if layer.trainable else frozen_type)
        return self

    def call(self, ids: tf.Tensor, positions: tf.Tensor | None = None) -> tf.Tensor:
        """Map `[batch, length]` ids to `[batch, length, vocabulary]` logits."""
        hidden = self.hidden(tf.cast(ids, tf.int32), positions)
        logits = self.softmax.logits(tf.reshape(hidden, [-1, self.architecture.width]))
        return tf.reshape(logits, [*tf.unstack(tf.shape(ids)), self.architecture.vocabulary])

    def hidden(
        self,
        ids: tf.Tensor,
        positions: tf.Tensor | None = None,
        seeds: tf.Tensor | None = None,
        cache: KVCache | None = None,
    ) -> tf.Tensor:
        """The `[batch, length, width]` states under the softmax, for callers that need only some of the logits.

        `positions` start again at 0 where a row packs another document. With a `cache`, they say where in it these
        tokens go. `seeds`, one for each row, turn dropout on.
        """
        if positions is None:
            positions = tf.broadcast_to(tf.range(tf.shape(ids)[1]), tf.shape(ids))
        if not self.dropout:
            seeds = None
        x = tf.reshape(self._embed(ids, positions), [-1, self.architecture.width])
        x = noise.dropout(x, self.dropout, seeds, site=0)
        for index, block in enumerate(self.blocks):
            x = block(x, positions, None if seeds is None else noise.mix(seeds, index + 1), cache=cache)
        return tf.reshape(self.final_norm(x), [*tf.unstack(tf.shape(ids)), self.architecture.width])

    def _embed(self, ids: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
        architecture, size = self.architecture, self.architecture.vocabulary
        x = self.embedding(tf.minimum(ids, size - 1))
        if self.code_embedding is not None:
            x = tf.where((ids < size)[..., None], x, self.code_embedding(tf.maximum(ids - size, 0)))
        if architecture.scaled_embedding:
            x *= architecture.width**0.5
        if architecture.positions == "sinusoid":
            x += tf.gather(_sinusoids(architecture), positions)
        return x if self.positions is None else x + self.positions(positions)

    def get_config(self) -> dict[str, Any]:
        return {
            "architecture": dataclasses.asdict(self.architecture),
            "precision": self.precision,
            "dropout": self.dropout,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(Architecture.from_json(config["architecture"]), config["precision"], config["dropout"])


def _gelu(x: tf.Tensor) -> tf.Tensor:
    """GPT-2's tanh approximation, written with a sigmoid in fewer operations."""
    x = tf.cast(x, tf.float32)
    return x * tf.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))


def _gated_silu(x: tf.Tensor) -> tf.Tensor:
    """SwiGLU: the first half of the features gates the second."""
    gate, x = tf.split(tf.cast(x, tf.float32), 2, axis=1)
    return gate * tf.sigmoid(gate) * x


def _sinusoids(architecture: Architecture) -> np.ndarray:
    """All the sines, then all the cosines."""
    rates = 10000.0 ** (-np.arange(0, architecture.width, 2) / architecture.width)
    angles = np.arange(architecture.context)[:, None] * rates
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)
