"""Compiled operations that change one replica's variables in place, without a second copy of them.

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
from ctrl_ft.training.update_rules import Rule, State

_BAND_SIZE = 2**24  # Elements. Part of the checkpoint format: optimizer state is stored by band.


class Ref(NamedTuple):
    """A variable as a compiled function receives it: its raw handle, with its shape and type."""

    handle: tf.Tensor
    shape: tuple[int, ...]
    dtype: str

    def read(self) -> tf.Tensor:
        return tf.ensure_shape(tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype), self.shape)

    def write(self, value: tf.Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=tf.cast(value, self.dtype))


def _compiled_with_refs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function`, and have it receive a `Ref` for each variable among its arguments."""
    shared = compiled(function)

    def as_ref(argument: Any) -> Any:
        if isinstance(argument, tf.Variable):
            return Ref(tf.identity(argument.handle), tuple(argument.shape), argument.dtype.name)
        return argument

    return lambda *arguments: shared(*tf.nest.map_structure(as_ref, arguments))


def _value(source: Ref | tf.Tensor) -> tf.Tensor:
    return source.read() if isinstance(source, Ref) else source


# Gradient accumulators.


@_compiled_with_refs
def add_rows(total: Ref, indices: tf.Tensor, rows: tf.Tensor) -> None:
    """Add `rows`, `[count, width]`, to the rows of the variable `total` at `indices`, `[count]`."""
    total.write(tf.tensor_scatter_nd_add(total.read(), indices[:, None], tf.cast(rows, total.dtype)))


@_compiled_with_refs
def squared_norm(total: Ref | tf.Tensor) -> tf.Tensor:
    """The sum of the squares of a variable or a tensor, in float32."""
    return tf.reduce_sum(tf.square(tf.cast(_value(total), tf.float32)))


@_compiled_with_refs
def zero(total: Ref) -> None:
    """Fill a variable with zeros."""
    total.write(tf.zeros_like(total.read()))  # Reading it lets XLA reuse its memory.


@_compiled_with_refs
def overwrite(total: Ref, value: tf.Tensor) -> None:
    """Copy `value` into the memory that the variable `total` already has.

    A plain `assign` would keep the memory of `value` and free the variable's own. Over all the gradients of a model,
    that leaves holes in the heap which the allocator neither fills nor gives back.
    """
    corner = tf.zeros([len(total.shape)], tf.int32)
    total.write(xla.dynamic_update_slice(total.read(), tf.cast(value, total.dtype), corner))


# The optimizer's update.


def bands(shape: Sequence[int]) -> list[tuple[int, tuple[int, ...]]]:
    """Split a weight of this shape into bands of consecutive rows, and return the first row and the shape of each.

    The optimizer updates one band at a time, which bounds its scratch memory.
    """
    rows, *row_shape = shape
    band_rows = max(1, _BAND_SIZE // math.prod(row_shape))
    return [(first, (min(band_rows, rows - first), *row_shape)) for first in range(0, rows, band_rows)]


class Band(NamedTuple):
    """The consecutive rows of a weight that one call of `update` changes."""

    first_row: tf.Tensor
    shape: tuple[int, ...]  # With all its columns, even if the weight is sharded.
    first_column: tf.Tensor | None  # Of this replica's shard, if the weight is sharded.


class UpdateScalars(NamedTuple):
    """The scalars that are the same for every weight in one optimizer update."""

    is_applied: tf.Tensor  # False if the update is skipped.
    factor: tf.Tensor  # Turns accumulated gradients into their clipped mean.
    count: tf.Tensor  # Of the updates, this one included.


@_compiled_with_refs
def update(
    weight: Ref,
    total: Ref | tf.Tensor,
    state: Sequence[Ref],
    band: Band,
    rule: Rule,
    scalars: UpdateScalars,
    rate: tf.Tensor,
    decay: float,
    seed: tf.Tensor,
) -> None:
    """Apply an update rule and decoupled weight decay to one band of `weight`, and advance the band's `state`.

    `total` is the weight's accumulated gradient. For a sharded weight under a rule that is not elementwise, it is the
    band's alone, all-gathered. A skipped update writes the old values back, since a branch would make a GPU wait.
    """
    corner = tf.stack([band.first_row, 0] if len(band.shape) > 1 else [band.first_row])
    local_shape = (band.shape[0], *weight.shape[1:])
    is_gathered = band.first_column is not None and not rule.is_elementwise

    old = tf.cast(tf.slice(weight.read(), corner, local_shape), tf.float32)
    band_total = total if is_gathered else tf.slice(_value(total), corner, local_shape)
    gradient = tf.cast(band_total, tf.float32) * scalars.factor

    new_state = _advance_state(state, gradient, rule, scalars)
    direction = rule.direction(gradient, new_state, scalars.count)
    if is_gathered:
        direction = columns_of(direction, band.first_column, local_shape[1])
    new = tf.where(scalars.is_applied, old - rate * (direction + decay * old), old)

    if weight.dtype == "bfloat16":
        # Round stochastically. Most updates are under half a step of bfloat16, so rounding to nearest would lose them.
        indices = _flat_indices(band, local_shape)
        new = noise.rounded_to_bfloat16(new, noise.mix(seed, scalars.count), indices)
    weight.write(xla.dynamic_update_slice(weight.read(), new, corner))


def _advance_state(slots: Sequence[Ref], gradient: tf.Tensor, rule: Rule, scalars: UpdateScalars) -> State:
    """Write the rule's next state into `slots`, or the old one if the update is skipped, and return that state."""
    old_state = [slot.read() for slot in slots]
    next_state = rule.next_state(gradient, old_state, scalars.count)
    chosen = [tf.where(scalars.is_applied, new, old) for new, old in zip(next_state, old_state, strict=True)]
    # Without the barrier, XLA would work the direction out from the old state, and copy all of that to keep it.
    written: State = xla.optimization_barrier(*chosen)
    for slot, value in zip(slots, written, strict=True):
        slot.write(value)
    return written


def _flat_indices(band: Band, local_shape: tuple[int, ...]) -> tf.Tensor:
    """The index in the whole flattened matrix of each element of a band that this replica holds, `[rows, columns]`."""
    first_column = 0 if band.first_column is None else band.first_column
    columns = tf.range(local_shape[1]) + first_column
    rows = band.first_row + tf.range(local_shape[0])
    return rows[:, None] * band.shape[1] + columns


# Creating and freeing variables.


def filled_variable(shape: Sequence[int], value: float, dtype: tf.DType = tf.float32) -> tf.Variable:
    """Create a variable that is not trainable, with `value` in every element."""
    return tf.Variable(lambda: tf.fill(shape, tf.constant(value, dtype)), trainable=False)


def release(strategy: Any, variables: Iterable[tf.Variable]) -> None:
    """Free the memory of these variables now, on every local replica. TensorFlow's function caches can keep it long."""
    for variable in variables:
        if is_abandoned(variable):
            continue
        for part in strategy.experimental_local_results(variable):
            with tf.device(part.device):
                tf.raw_ops.AssignVariableOp(resource=part.handle, value=tf.zeros([0], part.dtype))
