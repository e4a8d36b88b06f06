"""Fully sharded training: each replica holds some columns of every large matrix, and gathers one when it needs it.

A shard is a mirrored variable to which each replica assigns its own value. Shards are columns because the optimizer's
state is stored in bands of rows, which so stay the same for any number of replicas.
"""

import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ctrl_ft.runtime.graphs import compiled, is_compiling

_WORD = 4  # Shards travel as float32 words, since collectives take few types. So their columns come in fours.
_REDUCED_AT_ONCE = 2**24


class Shard(keras.Variable):
    """A weight whose value is this replica's columns. Layers see its whole shape, and run on what is gathered."""

    def __init__(self, whole_shape: tuple[int, ...], **arguments: Any) -> None:
        self.whole_shape = whole_shape
        super().__init__(**arguments)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole_shape


def _as_words(shard: tf.Tensor) -> tf.Tensor:
    if shard.dtype == tf.float32:
        return shard[None]
    return tf.bitcast(tf.reshape(shard, [1, shard.shape[0], -1, _WORD // shard.dtype.size]), tf.float32)


@compiled
def _joined(words: tf.Tensor, dtype: tf.DType, columns: int) -> tf.Tensor:
    """`[replicas, rows, words]` to `[rows, columns]`."""
    return tf.reshape(tf.bitcast(tf.transpose(words, [1, 0, 2]), dtype), [words.shape[1], -1])[:, :columns]


class Sharding:
    def __init__(self, strategy: Any) -> None:
        self._strategy, self._count = strategy, int(strategy.num_replicas_in_sync)
        ids = strategy.experimental_distribute_values_from_function(lambda context: context.replica_id_in_sync_group)
        self._local_ids = list(map(int, strategy.experimental_local_results(ids)))
        self.columns: dict[str, int] = {}  # Of each weight that it holds, when whole.

    def width(self, columns: int) -> int:
        """Of each shard. The last ones are padded with zeros."""
        return _WORD * math.ceil(columns / self._count / _WORD)

    # Outside the replicas. Every worker makes the same calls in the same order.

    def hold(self, name: str, value: np.ndarray, trainable: bool) -> Shard:
        self.columns[name] = value.shape[1]
        shape = value.shape[0], self.width(value.shape[1])
        shard = Shard(
            value.shape, initializer="zeros", shape=shape, dtype=value.dtype.name, trainable=trainable, name=name
        )
        self.assign(shard.value, value)
        return shard

    def assign(self, variable: tf.Variable, whole: np.ndarray) -> None:
        width = variable.shape[1]
        for index, part in zip(self._local_ids, self._strategy.experimental_local_results(variable), strict=True):
            columns = whole[:, index * width : (index + 1) * width]
            with tf.device(part.device):
                padded = np.pad(columns, [(0, 0), (0, width - columns.shape[1])]).astype(part.dtype.name, copy=False)
                tf.raw_ops.AssignVariableOp(resource=part.handle, value=padded)

    def read(self, variable: tf.Variable, columns: int) -> np.ndarray:
        strategy, parts = self._strategy, self._strategy.experimental_local_results(variable)
        if len(parts) == self._count:  # A collective would put the whole matrix on every device first.
            return np.hstack([part.numpy() for part in parts])[:, :columns]

        def words(context: Any) -> tf.Tensor:
            part = parts[context.replica_id_in_sync_group % len(parts)]
            with tf.device(part.device):
                return _as_words(tf.raw_ops.ReadVariableOp(resource=part.handle, dtype=part.dtype))

        gathered = strategy.gather(strategy.experimental_distribute_values_from_function(words), axis=0)
        whole: np.ndarray = np.hstack(list(np.asarray(memoryview(gathered)))).view(variable.dtype.as_numpy_dtype)
        return whole[:, :columns]

    # On a replica, and outside XLA.

    def first_column(self, columns: int) -> tf.Tensor:
        return tf.distribute.get_replica_context().replica_id_in_sync_group * self.width(columns)

    def gather(self, shard: tf.Tensor, columns: int, after: tf.Tensor) -> tf.Tensor:
        """It waits for `after`, or the graph would gather every block ahead of need."""
        with tf.control_dependencies([after]):
            words = _as_words(tf.identity(shard))
        gathered = tf.distribute.get_replica_context().all_gather(words, 0)
        return _joined(tf.ensure_shape(gathered, [self._count, *words.shape[1:]]), shard.dtype, columns)

    def total(self, share: tf.Tensor) -> tf.Tensor:
        summed = tf.distribute.get_replica_context().all_reduce("sum", tf.identity(share))
        return tf.ensure_shape(summed, share.shape)

    def scatter(self, whole: tf.Tensor) -> tf.Tensor:
        """This replica's columns of the sum. tf.distribute has no reduce-scatter, so it sums bands whole and cuts."""
        rows, columns = whole.shape
        step, bands = max(1, _REDUCED_AT_ONCE // columns), list[tf.Tensor]()
        for start in range(0, rows, step):
            with tf.control_dependencies(bands[-1:]):
                summed = self.total(tf.cast(whole[start : start + step], tf.float32))
            bands.append(columns_of(summed, self.first_column(columns), self.width(columns)))
        return tf.concat(bands, 0)

    def rows(self, table: Shard, ids: tf.Tensor) -> tf.Tensor:
        """A lookup that moves only the rows: each replica finds its columns of what all of them ask for."""
        context, flat, columns = tf.distribute.get_replica_context(), tf.reshape(ids, [-1]), table.shape[1]
        # Ids are exact in float32. int32 would go through the first device, and a GPU cannot pad int64.
        everyones = tf.cast(context.all_gather(tf.cast(flat, tf.float32), 0), tf.int32)
        found = rows_of(tf.convert_to_tensor(table.value), tf.ensure_shape(everyones, [self._count * flat.shape[0]]))

        @tf.custom_gradient
        def gathered(shard: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return self.gather(shard, columns, after=shard), self.scatter

        whole = tf.reshape(gathered(tf.cast(found, tf.float32)), [self._count, *ids.shape, columns])
        return whole[context.replica_id_in_sync_group]


def rows_of(table: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Outside XLA a GPU cannot gather int8, and would send the whole table to the host. So it gathers words."""
    if table.dtype != tf.int8 or table.shape[1] % _WORD or is_compiling():
        return tf.gather(table, indices)
    found = tf.bitcast(tf.gather(_as_words(table), indices, axis=1), tf.int8)
    return tf.reshape(found, [*tf.unstack(tf.shape(indices)), table.shape[1]])


def columns_of(whole: tf.Tensor, first: tf.Tensor, width: int) -> tf.Tensor:
    """From `first` on, with zeros past the end."""
    places = first + tf.range(width)
    last = whole.shape[1] - 1
    return tf.where(places <= last, tf.gather(whole, tf.minimum(places, last), axis=1), 0.0)
