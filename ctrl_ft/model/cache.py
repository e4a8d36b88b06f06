"""The KV cache: the keys and values of the tokens that each row has seen."""

from collections.abc import Callable, Sequence
from typing import Self

import tensorflow as tf

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.runtime.graphs import is_compiling


class KVCache:
    """Each block's keys and then its values, all `[rows, kv_heads, capacity, head_width]`, and zero past a row's end.

    Graphs take and return its `tensors`, which keep their shapes as tokens are written.
    """

    def __init__(self, tensors: Sequence[tf.Tensor]) -> None:
        self.tensors = list(tensors)
        self.capacity = tf.shape(tensors[0])[2]

    @staticmethod
    def spec(architecture: Architecture, precision: str) -> list[tf.TensorSpec]:
        shape = [None, architecture.kv_heads, None, architecture.head_width]
        return [tf.TensorSpec(shape, precision)] * (2 * architecture.layers)

    @classmethod
    def empty(cls, architecture: Architecture, precision: str, rows: tf.Tensor, capacity: tf.Tensor) -> Self:
        zeros = tf.zeros([rows, architecture.kv_heads, capacity, architecture.head_width], precision)
        return cls([zeros] * (2 * architecture.layers))

    def update(self, block: int, positions: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> list[tf.Tensor]:
        """Write a block's new keys and values at `[rows, length]` positions, and return all that it has."""
        slots, pair = _slots(positions, keys.shape[1]), slice(2 * block, 2 * block + 2)
        self.tensors[pair] = [
            _written(held, slots, new) for held, new in zip(self.tensors[pair], (keys, values), strict=True)
        ]
        return self.tensors[pair]

    def truncated(self, lengths: tf.Tensor) -> Self:
        """With each row's slots from `lengths` on emptied."""
        is_kept = tf.sequence_mask(lengths, self.capacity)[:, None, :, None]
        return self._each(lambda held: tf.where(is_kept, held, tf.zeros([], held.dtype)))

    def resized(self, rows: tf.Tensor, capacity: tf.Tensor) -> Self:
        """These of its rows, with another capacity."""
        return self._each(lambda held: tf.gather(held[:, :, :capacity], rows))._padded(capacity)

    def joined(self, other: Self) -> Self:
        """Its rows, and then those of `other`."""
        capacity = tf.maximum(self.capacity, other.capacity)
        pairs = zip(self._padded(capacity).tensors, other._padded(capacity).tensors, strict=True)
        return type(self)([tf.concat(pair, 0) for pair in pairs])

    def _padded(self, capacity: tf.Tensor) -> Self:
        return self._each(lambda held: tf.pad(held, [[0, 0], [0, 0], [0, capacity - self.capacity], [0, 0]]))

    def _each(self, change: Callable[[tf.Tensor], tf.Tensor]) -> Self:
        return type(self)([tf.ensure_shape(change(t), [None, t.shape[1], None, t.shape[3]]) for t in self.tensors])


def _slots(positions: tf.Tensor, heads: int) -> tf.Tensor:
    """The (row, head, position) of each new key, as `[rows, heads, length, 3]`."""
    rows, length = tf.unstack(tf.shape(positions))
    parts = tf.range(rows)[:, None, None], tf.range(heads)[None, :, None], positions[:, None, :]
    return tf.stack([tf.broadcast_to(part, [rows, heads, length]) for part in parts], axis=-1)


def _written(held: tf.Tensor, slots: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    if is_compiling():
        return tf.tensor_scatter_nd_update(held, slots, new)
    # Outside XLA the op above copies the cache every time. This one works in place, and the slots hold zeros.
    return tf.raw_ops.ScatterNdNonAliasingAdd(input=held, indices=slots, updates=new)
