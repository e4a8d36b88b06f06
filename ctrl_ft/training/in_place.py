"""Compiled changes to one replica's variables, without a second copy of them.

Each function is traced once for a shape and then serves every weight of that shape, alone or inside a larger program.
Variables are therefore passed as raw handles: given a replica's variable itself, `tf.function` keeps the first one that
it saw, and silently changes that one whenever another of the same shape is passed.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from ctrl_ft.model import noise
from ctrl_ft.runtime.graphs import compiled, is_abandoned
from ctrl_ft.runtime.sharding import columns_of
from ctrl_ft.training.update_rules import Rule

_BAND_SIZE = 2**24  # Part of the checkpoint format: optimizer state is stored by band.


class Ref(NamedTuple):
    handle: tf.Tensor
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> tf.Tensor:
        return tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype), self.shape)

    def write(self, value: tf.Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=tf.cast(value, self.dtype))


class Move(NamedTuple):
    """Scalars that every weight of an update shares."""

    is_taken: tf.Tensor
    factor: tf.Tensor  # Turns a sum of gradients into their clipped mean.
    count: tf.Tensor  # Of the updates, this one included.


def _by_handle(function: Callable[..., Any]) -> Callable[..., Any]:
    def as_ref(x: Any) -> Any:
        return Ref(tf.identity(x.handle), tuple(x.shape), x.dtype.name) if isinstance(x, tf.Variable) else x

    shared = compiled(function)
    return lambda *arguments: shared(*tf.nest.map_structure(as_ref, arguments))


def _value(x: Ref | tf.Tensor) -> tf.Tensor:
    return x.read() if isinstance(x, Ref) else x


@_by_handle
def add_rows(total: Ref, indices: tf.Tensor, rows: tf.Tensor) -> None:
    total.write(tf.tensor_scatter_nd_add(total.read(), indices[:, None], tf.cast(rows, total.dtype)))


@_by_handle
def squared_norm(total: Ref | tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.square(tf.cast(_value(total), tf.float32)))


@_by_handle
def clear(total: Ref) -> None:
    total.write(tf.zeros_like(total.read()))  # Reading it lets XLA reuse its memory.


@_by_handle
def overwrite(total: Ref, value: tf.Tensor) -> None:
    """Copy `value` into the memory that `total` already has.

    A plain `assign` would keep the memory of `value` and free the variable's own. Over all the gradients of a model,
    that leaves holes in the heap which the allocator neither fills nor gives back.
    """
    corner = tf.zeros([len(total.shape)], tf.int32)
    total.write(xla.dynamic_update_slice(total.read(), tf.cast(value, total.dtype), corner))


def bands(shape: Sequence[int]) -> list[tuple[int, tuple[int, ...]]]:
    """The first row and the shape of each band. An optimizer sees one at a time, which bounds its scratch memory."""
    rows = max(1, _BAND_SIZE // math.prod(shape[1:]))
    return [(start, (min(rows, shape[0] - start), *shape[1:])) for start in range(0, shape[0], rows)]


class Band(NamedTuple):
    first_row: tf.Tensor
    shape: tuple[int, ...]  # With all its columns.
    first_column: tf.Tensor | None  # Of this replica's, if the weight is sharded.


@_by_handle
def update(
    weight: Ref,
    total: Ref | tf.Tensor,
    state: Sequence[Ref],
    band: Band,
    rule: Rule,
    move: Move,
    rate: tf.Tensor,
    decay: float,
    seed: tf.Tensor,
) -> None:
    """Move one band of `weight` against its summed gradient. A branch around this would make a GPU wait.

    For a shard under a rule that is not elementwise, `total` is the band's own sum, with all its columns.
    """
    corner, shape = tf.stack([band.first_row, 0][: len(band.shape)]), (band.shape[0], *weight.shape[1:])
    is_gathered = band.first_column is not None and not rule.is_elementwise
    old = tf.cast(tf.slice(weight.read(), corner, shape), tf.float32)
    summed = tf.cast(total if is_gathered else tf.slice(_value(total), corner, shape), tf.float32)
    gradient, before = summed * move.factor, [slot.read() for slot in state]
    pairs = zip(rule.accumulate(gradient, before, move.count), before, strict=True)
    # Without the barrier, XLA would work the direction out from the old state, and copy all of that to keep it.
    after = xla.optimization_barrier(*(tf.where(move.is_taken, *pair) for pair in pairs))
    for slot, value in zip(state, after, strict=True):
        slot.write(value)
    direction = rule.direction(gradient, after, move.count)
    direction = columns_of(direction, band.first_column, shape[1]) if is_gathered else direction
    new = tf.where(move.is_taken, old - rate * (direction + decay * old), old)
    if weight.dtype == "bfloat16":  # Most updates are under half of its step, and rounding to nearest would lose them.
        columns = tf.range(shape[1]) + (0 if band.first_column is None else band.first_column)
        places = (band.first_row + tf.range(shape[0]))[:, None] * band.shape[1] + columns
        new = noise.rounded_to_bfloat16(new, noise.mix(seed, move.count), places)
    weight.write(xla.dynamic_update_slice(weight.read(), new, corner))


def release(strategy: Any, variables: Iterable[tf.Variable]) -> None:
    """Give the memory of variables back now. TensorFlow's caches of functions can keep them for long."""
    for variable in variables:
        if not is_abandoned(variable):
            for part in strategy.experimental_local_results(variable):
                with tf.device(part.device):
                    tf.raw_ops.AssignVariableOp(resource=part.handle, value=tf.zeros([0], part.dtype))
