"""What each step is given, read ahead and sent to the devices while they work on earlier steps."""

import collections
import concurrent.futures
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

_AHEAD = 3  # A copy to a GPU waits for the steps that are already queued there, so several are kept under way.
_Result = TypeVar("_Result")


class Feed(NamedTuple):
    """One replica's share of a step."""

    rows: Any  # An objective's kind of batch. Each field has a first axis of micro-batches.
    rate: Any
    code_rate: Any


class Feeder:
    """Deals a worker's rows to its replicas. Each feed travels as one vector, since every copy to a GPU is a wait."""

    def __init__(self, strategy: Any, micro_batches: int, micro_batch_size: int, blank: Any) -> None:
        self._strategy, self._devices = strategy, strategy.extended.worker_devices
        self._count, self._size, self._blank = micro_batches, micro_batch_size, blank
        self.capacity = micro_batches * micro_batch_size * len(self._devices)
        self._like = self._deal([], 0.0, 0.0)[0]

    def _deal(self, rows: Sequence[Any], *rates: float) -> list[Feed]:
        """Blank rows make up the capacity, so that one compiled shape serves every batch."""
        whole = map(
            np.stack, zip(*map(tf.nest.flatten, [*rows, *[self._blank] * (self.capacity - len(rows))]), strict=True)
        )
        fields = [field.reshape(self._count, len(self._devices), self._size, *field.shape[1:]) for field in whole]
        shares = (
            tf.nest.pack_sequence_as(self._blank, [field[:, at] for field in fields])
            for at in range(len(self._devices))
        )
        return [Feed(share, *map(np.float32, rates)) for share in shares]

    def send(self, rows: Sequence[Any], rate: float = 0.0, code_rate: float = 0.0) -> Any:
        """The argument of a step, for up to `capacity` rows."""
        sent = []
        for device, feed in zip(self._devices, self._deal(rows, rate, code_rate), strict=True):
            vector = np.concatenate([np.ravel(part) for part in tf.nest.flatten(feed)], dtype=np.float64)
            with tf.device(device):
                sent.append(tf.constant(vector))
        return self._strategy.experimental_distribute_values_from_function(
            lambda context: sent[context.replica_id_in_sync_group % len(sent)]
        )

    def unpack(self, vector: tf.Tensor) -> Feed:
        likes = tf.nest.flatten(self._like)
        parts = zip(tf.split(vector, [like.size for like in likes]), likes, strict=True)
        fields = [tf.cast(tf.reshape(part, like.shape), like.dtype) for part, like in parts]
        feed: Feed = tf.nest.pack_sequence_as(self._like, fields)
        return feed


def read_ahead(read: Callable[[int], _Result], numbers: range) -> Generator[_Result, None, None]:
    """`map`, with the next few results already being made."""
    with concurrent.futures.ThreadPoolExecutor(_AHEAD) as pool:
        coming = collections.deque(pool.submit(read, number) for number in numbers[:_AHEAD])
        for number in numbers[_AHEAD:]:
            coming.append(pool.submit(read, number))
            yield coming.popleft().result()
        yield from (future.result() for future in coming)
