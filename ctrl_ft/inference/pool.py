"""The memory of the KV cache, which lasts from one call of the decoder to the next and is written in place."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from ctrl_ft.messages.errors import Error
from ctrl_ft.model.cache import resized
from ctrl_ft.runtime.graphs import is_abandoned, traced


class Pool(Protocol):
    """Storage for a KV cache of some rows, each with room for the same number of tokens."""

    variables: Sequence[tf.Variable]  # What the decoder's graphs read and write, if the pool is in TensorFlow.

    def resize(self, rows: int, capacity: int) -> None:
        """Reallocate for `rows` rows of `capacity` tokens each, and keep what still fits."""

    def copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        """Copy the rows at the indices `sources` over those at `targets`."""

    def read(self, row: int, length: int) -> Sequence[Any]:
        """Return a copy of the keys and values of a row's first `length` tokens."""

    def write(self, row: int, states: Sequence[Any], length: int) -> None:
        """Fill a row with the first `length` tokens of what `read` returned."""


def _empty_variable(spec: tf.TensorSpec) -> tf.Variable:
    """Return a variable that can take any shape that `spec` allows. Each unknown dimension starts at 0."""
    shape = [size or 0 for size in spec.shape]
    return tf.Variable(tf.zeros(shape, spec.dtype), trainable=False, shape=spec.shape)


class DevicePool:
    """A KV cache that is held in TensorFlow variables.

    XLA writes over the memory of a variable, and never over that of an argument.
    """

    def __init__(self, specs: Sequence[tf.TensorSpec]) -> None:
        self.variables: Sequence[tf.Variable] = [_empty_variable(spec) for spec in specs]
        self._specs = specs
        row_indices = tf.TensorSpec([None], tf.int32)
        self._copy = traced(self._copy_rows, input_signature=[row_indices, row_indices])
        number = tf.TensorSpec([], tf.int32)
        self._read = traced(self._read_row, input_signature=[number, number])
        self._write = traced(self._write_row, input_signature=[number, list(specs)])

    def resize(self, rows: int, capacity: int) -> None:
        if any(map(is_abandoned, self.variables)):
            raise Error(
                "The decoder has failed on this device, and its memory cannot be used again. Load the model anew."
            )
        # One by one, so that the old and the new are never both whole.
        for variable, spec in zip(self.variables, self._specs, strict=True):
            with tf.device(variable.device):
                variable.assign(resized(tf.convert_to_tensor(variable), spec, rows, capacity), read_value=False)

    def copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        self._copy(sources, targets)

    def read(self, row: int, length: int) -> Sequence[tf.Tensor]:
        return list(self._read(row, length))

    def write(self, row: int, states: Sequence[tf.Tensor], length: int) -> None:
        self._write(row, states)  # The mask hides what lies past `length`.

    def _read_row(self, row: tf.Tensor, length: tf.Tensor) -> list[tf.Tensor]:
        """A slice alone could share the pool's memory, which is written in place. `gather` always copies."""
        return [tf.gather(tf.convert_to_tensor(variable), [row])[:, :, :length] for variable in self.variables]

    def _write_row(self, row: tf.Tensor, states: Sequence[tf.Tensor]) -> None:
        for variable, spec, state in zip(self.variables, self._specs, states, strict=True):
            held = tf.convert_to_tensor(variable)
            whole_row = resized(state, spec, 1, tf.shape(held)[2])
            variable.assign(tf.raw_ops.InplaceUpdate(x=held, i=[row], v=whole_row), read_value=False)

    def _copy_rows(self, sources: tf.Tensor, targets: tf.Tensor) -> None:
        for variable in self.variables:
            held = tf.convert_to_tensor(variable)
            updated = tf.raw_ops.InplaceUpdate(x=held, i=targets, v=tf.gather(held, sources))
            variable.assign(updated, read_value=False)
