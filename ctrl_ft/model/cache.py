"""The KV cache: the keys and values of the tokens that each row has seen."""

from collections.abc import Sequence
from typing import Protocol, Self

import tensorflow as tf

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.runtime.graphs import is_compiling


class Cache(Protocol):
    """What attention needs of one."""

    def update(self, block: int, positions: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> list[tf.Tensor]:
        """Take a block's new keys and values, at `[rows, length]` positions, and return all that it attends to."""

    def key_positions(self, positions: tf.Tensor) -> tf.Tensor:
        """Of those that `update` returns, as `[rows or 1, keys]`."""


class KVCache:
    """Each block's keys and then its values, all `[rows, kv_heads, capacity, head_width]`, written in place.

    A forward pass uses the rows from `first` on, and attends to `reach` tokens of each. What lies past a row's end is
    left over from earlier texts, and the mask hides it.
    """

    def __init__(self, tensors: Sequence[tf.Tensor], reach: tf.Tensor, first: tf.Tensor | int = 0) -> None:
        self.tensors, self.reach, self.first = list(tensors), reach, first

    @staticmethod
    def spec(architecture: Architecture, precision: str) -> list[tf.TensorSpec]:
        shape = [None, architecture.kv_heads, None, architecture.head_width]
        return [tf.TensorSpec(shape, precision)] * (2 * architecture.layers)

    @classmethod
    def empty(cls, architecture: Architecture, precision: str, rows: tf.Tensor, capacity: tf.Tensor) -> Self:
        """Equal `tf.zeros` would be merged into one tensor, which every block would then write to."""
        shape = [rows, architecture.kv_heads, capacity, architecture.head_width]
        tensors = [tf.raw_ops.Empty(shape=shape, dtype=precision, init=True) for _ in range(2 * architecture.layers)]
        return cls(tensors, capacity)

    def holding(self, tensors: Sequence[tf.Tensor]) -> Self:
        """The same rows of other tensors, such as a loop hands on."""
        return type(self)(tensors, self.reach, self.first)

    def update(self, block: int, positions: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> list[tf.Tensor]:
        pair, rows = slice(2 * block, 2 * block + 2), self.first + tf.range(tf.shape(positions)[0])
        self.tensors[pair] = [
            _written(held, rows, positions, new) for held, new in zip(self.tensors[pair], (keys, values), strict=True)
        ]
        if is_compiling():  # A compiled call uses them whole.
            return self.tensors[pair]
        return [held[self.first : self.first + tf.size(rows), :, : self.reach] for held in self.tensors[pair]]

    def key_positions(self, positions: tf.Tensor) -> tf.Tensor:
        return tf.range(self.reach)[None]


def resized(held: tf.Tensor, rows: tf.Tensor, capacity: tf.Tensor) -> tf.Tensor:
    kept = held[:rows, :, :capacity]
    padded = tf.pad(kept, [[0, rows - tf.shape(kept)[0]], [0, 0], [0, capacity - tf.shape(kept)[2]], [0, 0]])
    return tf.ensure_shape(padded, [None, held.shape[1], None, held.shape[3]])


def _written(held: tf.Tensor, rows: tf.Tensor, positions: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    _, heads, _, head_width = held.shape
    row, head, position = rows[:, None, None], tf.range(heads)[:, None], positions[:, None]
    if is_compiling():
        places = tf.stack([tf.broadcast_to(part, tf.shape(new)[:3]) for part in (row, head, position)], axis=-1)
        return tf.tensor_scatter_nd_update(held, places, new)
    # Outside XLA the op above would copy the cache every time. This one writes to the memory that it is given.
    places = tf.reshape((row * heads + head) * tf.shape(held)[2] + position, [-1])
    flat = tf.raw_ops.InplaceUpdate(x=tf.reshape(held, [-1, head_width]), i=places, v=tf.reshape(new, [-1, head_width]))
    return tf.ensure_shape(tf.reshape(flat, tf.shape(held)), held.shape)
