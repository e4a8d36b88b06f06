"""CTRL and GPT-2 as one Keras model. Training, scoring, cached decoding and the SavedModel all run this pass."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from ctrl_ft.model import noise
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.layers import Layer, LayerNorm, Linear, Setup, TiedEmbedding
from ctrl_ft.model.products import Tap


class Memory(NamedTuple):
    """One block's keys and values, each `[batch, heads, capacity, head width]`, with zeros past a row's end."""

    keys: tf.Tensor
    values: tf.Tensor


class Block(Layer):
    def __init__(self, setup: Setup, prefix: str, architecture: Architecture) -> None:
        super().__init__(setup, prefix)
        self.architecture, self.dropout = architecture, setup.dropout
        self.attention_norm = LayerNorm(setup, prefix + "attention_norm.", architecture.epsilon)
        self.qkv, self.out = Linear(setup, prefix + "qkv."), Linear(setup, prefix + "out.")
        self.mlp_norm = LayerNorm(setup, prefix + "mlp_norm.", architecture.epsilon)
        self.up, self.down = Linear(setup, prefix + "up."), Linear(setup, prefix + "down.")

    def call(
        self,
        x: tf.Tensor,
        bias: tf.Tensor,
        seeds: tf.Tensor | None = None,
        memory: Memory | None = None,
        slots: tf.Tensor | None = None,
        tap: Tap | None = None,
    ) -> tuple[tf.Tensor, Memory]:
        """`x` is `[batch * length, width]`, and `bias`, which masks attention, is `[batch, 1, length, keys]`."""
        attended, memory = self._attend(self.qkv(self.attention_norm(x), tap=tap), bias, memory, slots)
        x += noise.dropout(self.out(attended, tap=tap), self.dropout, seeds, site=0)
        activation = tf.nn.relu if self.architecture.is_ctrl else _gelu
        hidden = activation(self.up(self.mlp_norm(x), tap=tap))
        x += noise.dropout(self.down(hidden, tap=tap), self.dropout, seeds, site=1)
        return x, memory

    def _attend(
        self, qkv: tf.Tensor, bias: tf.Tensor, memory: Memory | None, slots: tf.Tensor | None
    ) -> tuple[tf.Tensor, Memory]:
        batch, width, heads = tf.shape(bias)[0], self.architecture.width, self.architecture.heads
        queries, keys, values = (
            tf.transpose(tf.reshape(part, [batch, -1, heads, width // heads]), [0, 2, 1, 3])
            for part in tf.split(qkv, 3, axis=1)
        )
        if memory is not None:
            keys, values = _written(memory.keys, slots, keys), _written(memory.values, slots, values)
        scores = tf.matmul(queries * (width // heads) ** -0.5, keys, transpose_b=True)
        mixed = tf.matmul(tf.nn.softmax(scores + bias), values)
        return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, width]), Memory(keys, values)


class Transformer(keras.Model):
    def __init__(self, architecture: Architecture, setup: Setup) -> None:
        super().__init__(name="transformer", autocast=False, dtype="float32")
        self.architecture, self.dropout = architecture, setup.dropout
        # The largest tensor is read first, while there is the most room for its float32 copy.
        self.embedding = TiedEmbedding(setup, architecture)
        if architecture.is_ctrl:
            self.positions = self.embedding.hold("positions", _sinusoids(architecture), trainable=False)
        else:
            self.positions = self.embedding.load(setup, "positions")
        self.blocks = [Block(setup, f"blocks.{index}.", architecture) for index in range(architecture.layers)]
        self.final_norm = LayerNorm(setup, "final_norm.", architecture.epsilon)
        self.built = True

    def call(
        self,
        ids: tf.Tensor,
        positions: tf.Tensor | None = None,
        cache: list[Memory] | None = None,
        seeds: tf.Tensor | None = None,
        run_block: Callable[..., tuple[tf.Tensor, Memory]] = Block.__call__,
    ) -> tuple[tf.Tensor, list[Memory]]:
        """Map `[batch, length]` ids to `[batch, length, width]`, and return every block's keys and values.

        `positions` restart at 0 where a row packs another document. With a `cache`, they say where in it these
        tokens go. `seeds` turn dropout on, and `run_block` lets training recompute each block.
        """
        batch, length = tf.shape(ids)[0], tf.shape(ids)[1]
        if positions is None:
            positions = tf.broadcast_to(tf.range(length), [batch, length])
        # A token sees itself and the `position` tokens before it: its own document, and no other.
        here = tf.range(length)[None] if cache is None else positions
        distance = here[..., None] - tf.range(length if cache is None else tf.shape(cache[0].keys)[2])
        bias = tf.where((distance >= 0) & (distance <= positions[..., None]), 0.0, -1e9)[:, None]
        slots = None if cache is None else _slots(positions, self.architecture.heads)

        width = self.architecture.width
        x = self.embedding(ids) * (width**0.5 if self.architecture.is_ctrl else 1.0)
        x += tf.gather(tf.convert_to_tensor(self.positions), positions)
        x = noise.dropout(tf.reshape(x, [-1, width]), self.dropout, seeds, site=0)
        memories = []
        for index, block in enumerate(self.blocks):
            block_seeds = None if seeds is None else noise.mix(seeds, index + 1)
            x, memory = run_block(block, x, bias, block_seeds, None if cache is None else cache[index], slots)
            memories.append(memory)
        return tf.reshape(self.final_norm(x), [batch, length, width]), memories


def _written(held: tf.Tensor, slots: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """The slots hold zeros. This op works in place, where `tensor_scatter_nd_update` copies the cache every time."""
    return tf.raw_ops.ScatterNdNonAliasingAdd(input=held, indices=slots, updates=new)


def _gelu(x: tf.Tensor) -> tf.Tensor:
    """GPT-2's tanh approximation, written with a sigmoid in fewer operations."""
    return x * tf.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))


def _sinusoids(architecture: Architecture) -> np.ndarray:
    """All the sines, then all the cosines."""
    rates = 10000.0 ** (-np.arange(0, architecture.width, 2) / architecture.width)
    angles = np.arange(architecture.context)[:, None] * rates
    return np.concatenate([np.sin(angles), np.cos(angles)], axis=1).astype(np.float32)


def _slots(positions: tf.Tensor, heads: int) -> tf.Tensor:
    """The (row, head, position) of each new key in the cache, as `[batch, heads, length, 3]`."""
    rows = tf.range(tf.shape(positions)[0])
    parts = rows[:, None, None], tf.range(heads)[None, :, None], positions[:, None, :]
    shape = [tf.shape(positions)[0], heads, tf.shape(positions)[1]]
    return tf.stack([tf.broadcast_to(part, shape) for part in parts], axis=-1)
