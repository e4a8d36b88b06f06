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
_REDUCED_AT_ONCE = 2**24  # Elements in one all-reduce.


class Shard(keras.Variable):
    """A weight of which each replica holds only some columns.

    It reports the shape of the whole matrix to layers, which run on the gathered matrix.
    """

    def __init__(self, whole_shape: tuple[int, ...], **arguments: Any) -> None:
        self.whole_shape = whole_shape
        super().__init__(**arguments)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.whole_shape


def _as_words(shard: tf.Tensor) -> tf.Tensor:
    """Reinterpret a `[rows, columns]` tensor of any type as float32 words of shape `[1, rows, words]`."""
    if shard.dtype == tf.float32:
        return shard[None]
    return tf.bitcast(tf.reshape(shard, [1, shard.shape[0], -1, _WORD // shard.dtype.size]), tf.float32)


@compiled
def _joined(words: tf.Tensor, dtype: tf.DType, columns: int) -> tf.Tensor:
    """Join gathered shards, `[replicas, rows, words]`, into the whole `[rows, columns]` matrix of type `dtype`."""
    by_row = tf.bitcast(tf.transpose(words, [1, 0, 2]), dtype)
    padded = tf.reshape(by_row, [words.shape[1], -1])
    return padded[:, :columns]


class Sharding:
    """Splits matrices by columns over a strategy's replicas, and runs the collectives that gather and sum them."""

    def __init__(self, strategy: Any) -> None:
        self._strategy = strategy
        self._count = int(strategy.num_replicas_in_sync)
        ids = strategy.experimental_distribute_values_from_function(lambda context: context.replica_id_in_sync_group)
        self._local_ids = list(map(int, strategy.experimental_local_results(ids)))
        self.columns: dict[str, int] = {}  # The number of columns in the whole of each sharded weight.

    def width(self, columns: int) -> int:
        """The number of columns in each shard of a matrix that has `columns`. The last shards are padded with zeros."""
        return _WORD * math.ceil(columns / self._count / _WORD)

    # Outside the replicas. Every worker makes the same calls in the same order.

    def hold(self, name: str, value: np.ndarray, trainable: bool) -> Shard:
        """Create a sharded weight from a whole matrix."""
        self.columns[name] = value.shape[1]
        shape = value.shape[0], self.width(value.shape[1])
        shard = Shard(
            value.shape, initializer="zeros", shape=shape, dtype=value.dtype.name, trainable=trainable, name=name
        )
        self.assign(shard.value, value)
        return shard

    def assign(self, variable: tf.Variable, whole: np.ndarray) -> None:
        """Set each local replica's shard of `variable` to its columns of the matrix `whole`."""
        width = variable.shape[1]
        for index, part in zip(self._local_ids, self._strategy.experimental_local_results(variable), strict=True):
            columns = whole[:, index * width : (index + 1) * width]
            with tf.device(part.device):
                padded = np.pad(columns, [(0, 0), (0, width - columns.shape[1])]).astype(part.dtype.name, copy=False)
                tf.raw_ops.AssignVariableOp(resource=part.handle, value=padded)

    def read(self, variable: tf.Variable, columns: int) -> np.ndarray:
        """The whole matrix of a sharded variable, on the host and without padding."""
        strategy = self._strategy
        parts = strategy.experimental_local_results(variable)
        if len(parts) == self._count:  # A collective would put the whole matrix on every device first.
            return np.hstack([part.numpy() for part in parts])[:, :columns]

        def words(context: Any) -> tf.Tensor:
            part = parts[context.replica_id_in_sync_group % len(parts)]
            with tf.device(part.device):
                return _as_words(tf.raw_ops.ReadVariableOp(resource=part.handle, dtype=part.dtype))

        gathered = strategy.gather(strategy.experimental_distribute_values_from_function(words), axis=0)
        shards = np.asarray(memoryview(gathered))  # [replicas, rows, words], without a copy.
        whole: np.ndarray = np.hstack(list(shards)).view(variable.dtype.as_numpy_dtype)
        return whole[:, :columns]

    # On a replica, and outside XLA.

    def first_column(self, columns: int) -> tf.Tensor:
        """The index at which this replica's shard begins, in a matrix that has `columns`."""
        return tf.distribute.get_replica_context().replica_id_in_sync_group * self.width(columns)

    def all_gather(self, shard: tf.Tensor, columns: int, after: tf.Tensor) -> tf.Tensor:
        """All-gather the replicas' shards into the whole `[rows, columns]` matrix.

        It waits for the tensor `after`, or the graph would gather every block's weights before they are needed.
        """
        with tf.control_dependencies([after]):
            words = _as_words(tf.identity(shard))
        gathered = tf.distribute.get_replica_context().all_gather(words, 0)
        return _joined(tf.ensure_shape(gathered, [self._count, *words.shape[1:]]), shard.dtype, columns)

    def all_reduce(self, share: tf.Tensor) -> tf.Tensor:
        """The sum of a tensor over all replicas."""
        summed = tf.distribute.get_replica_context().all_reduce("sum", tf.identity(share))
        return tf.ensure_shape(summed, share.shape)

    def reduce_scatter(self, whole: tf.Tensor) -> tf.Tensor:
        """Sum a `[rows, columns]` matrix over the replicas, and return this replica's columns of the sum, in float32.

        tf.distribute has no reduce-scatter, so it all-reduces one band of rows at a time, and slices each.
        """
        rows, columns = whole.shape
        band_rows = max(1, _REDUCED_AT_ONCE // columns)
        bands: list[tf.Tensor] = []
        for start in range(0, rows, band_rows):
            with tf.control_dependencies(bands[-1:]):
                summed = self.all_reduce(tf.cast(whole[start : start + band_rows], tf.float32))
            bands.append(columns_of(summed, self.first_column(columns), self.width(columns)))
        return tf.concat(bands, 0)

    def rows(self, table: Shard, ids: tf.Tensor) -> tf.Tensor:
        """Look up `ids` in a sharded embedding table, and return float32 rows of shape `[*ids.shape, columns]`.

        Only those rows move between replicas: each replica looks up its columns for the ids of all replicas.
        """
        context = tf.distribute.get_replica_context()
        columns = table.shape[1]
        flat = tf.reshape(ids, [-1])
        # Ids are exact in float32. int32 would go through the first device, and a GPU cannot pad int64.
        all_ids = tf.cast(context.all_gather(tf.cast(flat, tf.float32), 0), tf.int32)
        found = rows_of(tf.convert_to_tensor(table.value), tf.ensure_shape(all_ids, [self._count * flat.shape[0]]))

        @tf.custom_gradient
        def gathered(shard: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return self.all_gather(shard, columns, after=shard), self.reduce_scatter

        whole = tf.reshape(gathered(tf.cast(found, tf.float32)), [self._count, *ids.shape, columns])
        return whole[context.replica_id_in_sync_group]


def rows_of(table: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """The rows of `table` at `indices`, as `tf.gather` gives them.

    Outside XLA a GPU cannot gather int8, and would send the whole table to the host. So there the rows of an int8
    table are gathered as float32 words.
    """
    if table.dtype != tf.int8 or table.shape[1] % _WORD or is_compiling():
        return tf.gather(table, indices)
    found = tf.bitcast(tf.gather(_as_words(table), indices, axis=1), tf.int8)
    return tf.reshape(found, [*tf.unstack(tf.shape(indices)), table.shape[1]])


def columns_of(whole: tf.Tensor, first: tf.Tensor, width: int) -> tf.Tensor:
    """The `width` columns of a matrix from column `first` on, padded with zeros past its last column."""
    places = first + tf.range(width)
    last = whole.shape[1] - 1
    return tf.where(places <= last, tf.gather(whole, tf.minimum(places, last), axis=1), 0.0)
