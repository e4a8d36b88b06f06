"""Where a step sums its gradients."""

import itertools
from collections.abc import Container, Mapping, Sequence

import tensorflow as tf

from ctrl_ft.training import in_place


class Sums:
    """Inside one compiled program, as tensors that start at zero and end with it."""

    def __init__(self, specs: Mapping[str, tf.TensorSpec]) -> None:
        self.totals = {name: tf.zeros(spec.shape, spec.dtype) for name, spec in specs.items()}

    def set(self, name: str, total: tf.Tensor) -> None:
        self.totals[name] = tf.cast(total, self.totals[name].dtype)

    def add(self, name: str, share: tf.Tensor) -> None:
        self.totals[name] += tf.cast(share, self.totals[name].dtype)

    def add_rows(self, name: str, indices: tf.Tensor, rows: tf.Tensor) -> None:
        total = self.totals[name]
        self.totals[name] = tf.tensor_scatter_nd_add(total, indices[:, None], tf.cast(rows, total.dtype))


class HeldSums(Sums):
    """In variables, of which each replica has its own, to last from one micro-batch or program to the next."""

    def __init__(self, specs: Mapping[str, tf.TensorSpec]) -> None:
        self.totals = {name: filled(spec.shape, 0, spec.dtype) for name, spec in specs.items()}

    def set(self, name: str, total: tf.Tensor) -> None:
        in_place.overwrite(self.totals[name], total)

    def add(self, name: str, share: tf.Tensor) -> None:
        self.totals[name].assign_add(tf.cast(share, self.totals[name].dtype), read_value=False)

    def add_rows(self, name: str, indices: tf.Tensor, rows: tf.Tensor) -> None:
        in_place.add_rows(self.totals[name], indices, rows)

    def clear(self, but: Container[str] = ()) -> None:
        for name, total in self.totals.items():
            if name not in but:
                in_place.clear(total)

    def all_reduce(self, but: Container[str]) -> None:
        """Sum over the replicas, a block at a time: all at once would hold a second copy of every gradient."""
        done: list[tf.Operation] = []
        for _, names in itertools.groupby(
            (name for name in self.totals if name not in but), lambda name: name.split(".")[:2]
        ):
            with tf.control_dependencies(done):
                totals = [self.totals[name] for name in names]
                # A variable's bare value names no device, and workers need one to reduce to.
                local = [tf.identity(tf.cast(total, tf.float32)) for total in totals]
                pairs = zip(totals, tf.distribute.get_replica_context().all_reduce("sum", local), strict=True)
                done = [total.assign(tf.cast(reduced, total.dtype), read_value=False) for total, reduced in pairs]


def filled(shape: Sequence[int], value: float, dtype: tf.DType = tf.float32) -> tf.Variable:
    return tf.Variable(lambda: tf.fill(shape, tf.constant(value, dtype)), trainable=False)
