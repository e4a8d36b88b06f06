"""Compiled changes to one replica's variables, without a second copy of them.

Each function is compiled once for a shape and then serves every weight of that shape. Variables are therefore passed as
raw handles: given a replica's variable itself, `tf.function` keeps the first one that it saw, and silently changes that
one whenever another of the same shape is passed.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from ctrl_ft.training.optimizers import Optimizer

_BAND_SIZE = 2**24  # Part of the checkpoint format: optimizer state is stored by band.
traced = functools.partial(tf.function, autograph=False)  # AutoGraph would add seconds to every start.
compiled = functools.partial(traced, jit_compile=True)


class Ref(NamedTuple):
    handle: tf.Tensor
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> tf.Tensor:
        return tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype), self.shape)

    def write(self, value: tf.Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=tf.cast(value, self.dtype))


def _by_handle(function: Callable[..., Any]) -> Callable[..., Any]:
    def as_ref(x: Any) -> Any:
        return Ref(tf.identity(x.handle), tuple(x.shape), x.dtype.name) if isinstance(x, tf.Variable) else x

    shared = compiled(function)
    return lambda *arguments: shared(*tf.nest.map_structure(as_ref, arguments))


@_by_handle
def add_rows(total: Ref, indices: tf.Tensor, rows: tf.Tensor) -> None:
    total.write(tf.tensor_scatter_nd_add(total.read(), indices[:, None], tf.cast(rows, total.dtype)))


@_by_handle
def squared_norm(total: Ref) -> tf.Tensor:
    return tf.reduce_sum(tf.square(tf.cast(total.read(), tf.float32)))


@_by_handle
def clear(total: Ref) -> None:
    total.write(tf.zeros_like(total.read()))  # Reading it lets XLA reuse its memory.


def bands(shape: Sequence[int]) -> list[tuple[int, tuple[int, ...]]]:
    """The first row and the shape of each band. An optimizer sees one at a time, which bounds its scratch memory."""
    rows = max(1, _BAND_SIZE // math.prod(shape[1:]))
    return [(start, (min(rows, shape[0] - start), *shape[1:])) for start in range(0, shape[0], rows)]


@_by_handle
def update(
    weight: Ref,
    total: Ref,
    state: Sequence[Ref],
    corner: tf.Tensor,
    shape: tuple[int, ...],
    optimizer: Optimizer,
    factor: tf.Tensor,
    rate: tf.Tensor,
    decay: float,
    count: tf.Tensor,
) -> None:
    """Move one band of `weight` by `factor` times its summed gradient."""
    old, summed = (tf.cast(tf.slice(whole.read(), corner, shape), tf.float32) for whole in (weight, total))
    direction, new_state = optimizer.update(summed * factor, [slot.read() for slot in state], count)
    weight.write(xla.dynamic_update_slice(weight.read(), old - rate * (direction + decay * old), corner))
    for slot, value in zip(state, new_state, strict=True):
        slot.write(value)


def release(variable: tf.Variable) -> None:
    """Give a variable's memory back now. TensorFlow's caches of functions can keep the variable itself for long."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros([0], variable.dtype))
