"""Compiled changes to one replica's variables, without a second copy of them.

Each function is compiled once for a shape and then serves every weight of that shape. Variables are therefore passed as
raw handles: given a replica's variable itself, `tf.function` keeps the first one that it saw, and silently changes that
one whenever another of the same shape is passed.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from ctrl_ft.training.optimizers import Optimizer

compiled = functools.partial(tf.function, jit_compile=True)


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
    total.write(tf.zeros(total.shape))


@_by_handle
def update(
    weight: Ref,
    total: Ref,
    state: Sequence[Ref],
    optimizer: Optimizer,
    factor: tf.Tensor,
    rate: tf.Tensor,
    decay: float,
    count: tf.Tensor,
) -> None:
    """Move `weight` by `factor` times its summed gradient, and clear the sum."""
    gradient = tf.cast(total.read(), tf.float32) * factor
    direction, new_state = optimizer.update(gradient, [slot.read() for slot in state], count)
    weight.write(weight.read() - rate * (direction + decay * weight.read()))
    for slot, value in zip(state, new_state, strict=True):
        slot.write(value)
    total.write(tf.zeros(total.shape))


def release(variable: tf.Variable) -> None:
    """Give a variable's memory back now. TensorFlow's caches of functions can keep the variable itself for long."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros([0], variable.dtype))
