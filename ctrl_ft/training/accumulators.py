"""Gradient accumulators, which hold a step's running total of each weight's gradient."""

import itertools
from collections.abc import Container, Mapping

import tensorflow as tf

from ctrl_ft.training import in_place


class Accumulators:
    """A running total for each name, held in tensors that start at zero and last for one compiled program."""

    def __init__(self, specs: Mapping[str, tf.TensorSpec]) -> None:
        self.totals = {name: tf.zeros(spec.shape, spec.dtype) for name, spec in specs.items()}

    def set(self, name: str, total: tf.Tensor) -> None:
        self.totals[name] = tf.cast(total, self.totals[name].dtype)

    def add(self, name: str, gradient: tf.Tensor) -> None:
        self.totals[name] += tf.cast(gradient, self.totals[name].dtype)

    def add_rows(self, name: str, indices: tf.Tensor, rows: tf.Tensor) -> None:
        """Add a sparse gradient: `rows`, `[count, width]`, to the rows of the total at `indices`, `[count]`."""
        total = self.totals[name]
        self.totals[name] = tf.tensor_scatter_nd_add(total, indices[:, None], tf.cast(rows, total.dtype))


class PersistentAccumulators(Accumulators):
    """Accumulators held in variables, which last from one micro-batch or program to the next.

    Each replica has its own totals until `all_reduce` sums them.
    """

    def __init__(self, specs: Mapping[str, tf.TensorSpec]) -> None:
        self.totals = {name: in_place.filled_variable(spec.shape, 0, spec.dtype) for name, spec in specs.items()}

    def set(self, name: str, total: tf.Tensor) -> None:
        in_place.overwrite(self.totals[name], total)

    def add(self, name: str, gradient: tf.Tensor) -> None:
        self.totals[name].assign_add(tf.cast(gradient, self.totals[name].dtype), read_value=False)

    def add_rows(self, name: str, indices: tf.Tensor, rows: tf.Tensor) -> None:
        in_place.add_rows(self.totals[name], indices, rows)

    def zero(self, skip: Container[str] = ()) -> None:
        """Set every total to zero, except those named in `skip`."""
        for name, total in self.totals.items():
            if name not in skip:
                in_place.zero(total)

    def all_reduce(self, skip: Container[str]) -> None:
        """Replace every total, except those named in `skip`, with its sum over the replicas.

        It reduces one block's gradients at a time, in float32. All at once would hold a second copy of every gradient.
        """
        names = [name for name in self.totals if name not in skip]
        previous_writes: list[tf.Operation] = []
        for _, bucket in itertools.groupby(names, _bucket_of):
            with tf.control_dependencies(previous_writes):
                previous_writes = _all_reduce_in_place([self.totals[name] for name in bucket])


def _bucket_of(name: str) -> list[str]:
    """The first two parts of a weight's name, such as `["blocks", "3"]`, which the weights of a block share."""
    return name.split(".")[:2]


def _all_reduce_in_place(totals: list[tf.Variable]) -> list[tf.Operation]:
    """Sum these variables over the replicas, and return the operations that write the sums back."""
    # A variable's bare value names no device, and workers need one to reduce to. `tf.identity` gives it one.
    local = [tf.identity(tf.cast(total, tf.float32)) for total in totals]
    reduced = tf.distribute.get_replica_context().all_reduce("sum", local)
    return [
        total.assign(tf.cast(value, total.dtype), read_value=False)
        for total, value in zip(totals, reduced, strict=True)
    ]
