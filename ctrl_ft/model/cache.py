"""The cache: what each block keeps of the tokens that each row has seen."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self

import tensorflow as tf

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.runtime.graphs import is_compiling


class Cache(Protocol):
    """What attention needs of one."""

    def update(self, state: int, positions: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> list[tf.Tensor]:
        """Take a block's new keys and values, at `[rows, length]` positions, and return all that it attends to."""

    def key_positions(self, positions: tf.Tensor) -> tf.Tensor:
        """Of those that `update` returns, as `[rows or 1, keys]`."""


@dataclass(eq=False)
class KVCache:
    """The states of every block, each with a first axis of rows, written in place.

    A forward pass uses the rows from `first` on, and attends to `reach` tokens of each. What lies past a row's end is
    left over from earlier texts, and the mask hides it. A running state has no mask: it starts anew at position 0, and
    must be told the position at which each row `ends`, after which the tokens are only padding.
    """

    tensors: list[tf.Tensor]
    reach: tf.Tensor
    first: tf.Tensor | int = 0
    ends: tf.Tensor | None = None

    @staticmethod
    def spec(architecture: Architecture, precision: str) -> list[tf.TensorSpec]:
        shapes = (shape for block in architecture.blocks for shape in architecture.states(block))
        return [tf.TensorSpec([None, *shape], "float32" if shape[1] else precision) for shape in shapes]

    @classmethod
    def empty(cls, specs: Sequence[tf.TensorSpec], rows: tf.Tensor, capacity: tf.Tensor) -> Self:
        """Equal `tf.zeros` would be merged into one tensor, which every block would then write to."""
        shapes = ([rows, *(size or capacity for size in spec.shape[1:])] for spec in specs)
        return cls(
            [tf.raw_ops.Empty(shape=s, dtype=spec.dtype, init=True) for s, spec in zip(shapes, specs, strict=True)],
            capacity,
        )

    def with_context(self, tensors: Sequence[tf.Tensor], **changes: tf.Tensor) -> Self:
        """The same rows of other tensors, such as a loop hands on."""
        return dataclasses.replace(self, tensors=list(tensors), **changes)

    def _rows(self, like: tf.Tensor) -> tf.Tensor:
        return self.first + tf.range(tf.shape(like)[0])

    def update(self, state: int, positions: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> list[tf.Tensor]:
        pair, rows = slice(state, state + 2), self._rows(positions)
        self.tensors[pair] = [
            _written(held, rows, positions, new) for held, new in zip(self.tensors[pair], (keys, values), strict=True)
        ]
        if is_compiling():  # A compiled call uses them whole.
            return self.tensors[pair]
        return [held[self.first : self.first + tf.size(rows), :, : self.reach] for held in self.tensors[pair]]

    def key_positions(self, positions: tf.Tensor) -> tf.Tensor:
        return tf.range(self.reach)[None]

    def is_real(self, positions: tf.Tensor) -> tf.Tensor:
        return positions < tf.expand_dims(self.ends, 1)

    def state(self, state: int, positions: tf.Tensor) -> tf.Tensor:
        return self.tensors[state] if is_compiling() else tf.gather(self.tensors[state], self._rows(positions))

    def keep(self, state: int, new: tf.Tensor) -> None:
        held = self.tensors[state]
        whole = new if is_compiling() else tf.raw_ops.InplaceUpdate(x=held, i=self._rows(new), v=new)
        self.tensors[state] = tf.ensure_shape(whole, held.shape)


def resized(held: tf.Tensor, spec: tf.TensorSpec, rows: tf.Tensor, capacity: tf.Tensor) -> tf.Tensor:
    length = spec.shape[2] or capacity
    kept = held[:rows, :, :length]
    padded = tf.pad(kept, [[0, rows - tf.shape(kept)[0]], [0, 0], [0, length - tf.shape(kept)[2]], [0, 0]])
    return tf.ensure_shape(padded, spec.shape)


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
