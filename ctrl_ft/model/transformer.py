"""The transformer, as one Keras model. Training, scoring, cached decoding and the SavedModel all run this pass."""

import dataclasses
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from ctrl_ft.model import noise
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.block import Block
from ctrl_ft.model.cache import Cache
from ctrl_ft.model.convolution import ShortConvolution
from ctrl_ft.model.delta import Decay
from ctrl_ft.model.layer_embeddings import LayerEmbeddings
from ctrl_ft.model.layers import Arrays, Embedding, Linear, Norm, Vocabulary
from ctrl_ft.model.recompute import Recomputation
from ctrl_ft.model.setup import Setup

_WITH_WEIGHTS = Linear, Norm, Embedding, Vocabulary, ShortConvolution, Decay


class Transformer(keras.Model):
    """It has no weights until `load`. Before that, it can be frozen."""

    def __init__(self, architecture: Architecture, setup: Setup) -> None:
        super().__init__(name="transformer", autocast=False, dtype="float32")
        self.architecture, self.precision, self.dropout = architecture, setup.precision, setup.dropout
        self.sharding, biased = setup.sharding, "softmax" in architecture.biases
        # The largest tensors come first, to be read while there is the most room for their float32 copies.
        self.layer_embeddings = LayerEmbeddings(architecture, setup) if architecture.layer_width else None
        self.embedding = setup.vocabulary("embedding", biased and architecture.tied, architecture.soft_cap)
        self.softmax = (
            self.embedding if architecture.tied else setup.vocabulary("softmax", biased, architecture.soft_cap)
        )
        self.code_embedding = Embedding("code_embedding") if architecture.code_rows else None
        self.positions = Embedding("positions") if architecture.positions == "learned" else None
        self.blocks = [Block(index, architecture, setup) for index in range(architecture.layers)]
        self.final_norm = Norm("final_norm", architecture)
        if setup.lora or setup.only_codes:
            for layer in self._flatten_layers():
                if isinstance(layer, _WITH_WEIGHTS) and layer is not self.code_embedding:
                    layer.trainable = False
        kinds = {block.traits: block for block in reversed(self.blocks)} if setup.recompute else {}
        shared = {traits: Recomputation(block, setup) for traits, block in kinds.items()}
        self._recomputations = [shared.get(block.traits) for block in self.blocks]
        self.built = True

    def load(self, weights: Arrays, compact: bool = False, trained_type: str = "float32") -> Self:
        """Read the weights one by one. `compact` holds frozen matrices in 16 bits even to compute in float32."""
        frozen_type = "float16" if compact and self.precision == "float32" else self.precision
        for layer in self._flatten_layers(include_self=False):
            layer.load(weights, trained_type if layer.trainable else frozen_type)
        return self

    @property
    def bytes_held(self) -> int:
        return sum(weight.value.shape.num_elements() * weight.value.dtype.size for weight in self.weights)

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
        seen_until: tf.Tensor | None = None,
        cache: Cache | None = None,
    ) -> tf.Tensor:
        """The `[batch, length, width]` states under the softmax, for callers that need only some of the logits.

        `positions` start again at 0 where a row packs another document. With a `cache`, they say where in it these
        tokens go. `seeds`, one for each row, turn dropout on. `seen_until` lets documents share tokens, as `Mask` says.
        """
        if positions is None:
            positions = tf.broadcast_to(tf.range(tf.shape(ids)[1]), tf.shape(ids))
        if not self.dropout:
            seeds = None
        x, lent = noise.dropout(self.embed(ids, positions), self.dropout, seeds, site=0), dict[int | None, Any]()
        own = [] if self.layer_embeddings is None else self.layer_embeddings(ids, x)
        for index, (block, recomputed) in enumerate(zip(self.blocks, self._recomputations, strict=True)):
            block_seeds = None if seeds is None else noise.mix(seeds, index + 1)
            streams = [x, *own[index : index + 1], *lent.get(block.traits.keys_from, ())]
            if recomputed and cache is None:
                x, *lent[index] = recomputed(block, streams, positions, block_seeds, seen_until)
            else:
                x, *lent[index] = block(streams, positions, block_seeds, seen_until, cache=cache)
        return tf.reshape(self.last_states(x), [*tf.unstack(tf.shape(ids)), self.architecture.width])

    def last_states(self, x: tf.Tensor) -> tf.Tensor:
        """Logits are linear in these, so their scale is applied here."""
        scale = self.architecture.logit_scale
        return self.final_norm(x) if scale == 1 else self.final_norm(x) * scale

    def embed(self, ids: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
        """`[batch, length]` each, to `[batch * length, width]`."""
        ids, positions = tf.reshape(ids, [-1]), tf.reshape(positions, [-1])
        architecture, size = self.architecture, self.architecture.vocabulary
        x = self.embedding(tf.minimum(ids, size - 1))
        if self.code_embedding is not None:
            x = tf.where(tf.expand_dims(ids < size, 1), x, self.code_embedding(tf.maximum(ids - size, 0)))
        if architecture.embedding_scale != 1:
            x *= architecture.embedding_scale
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
        return cls(
            Architecture.from_json(config["architecture"]),
            Setup(precision=config["precision"], dropout=config["dropout"]),
        )


def _sinusoids(architecture: Architecture) -> np.ndarray:
    """All the sines, then all the cosines."""
    rates = 10000.0 ** (-np.arange(0, architecture.width, 2) / architecture.width)
    angles = np.arange(architecture.context)[:, None] * rates
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)
