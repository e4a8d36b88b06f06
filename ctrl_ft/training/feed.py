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
    """Splits a worker's rows among its replicas, and copies them to the devices.

    Each feed travels as one flat vector, since every copy to a GPU makes the host wait.
    """

    def __init__(self, strategy: Any, micro_batches: int, micro_batch_size: int, blank: Any) -> None:
        self._strategy = strategy
        self._devices = strategy.extended.worker_devices
        self._micro_batches = micro_batches
        self._micro_batch_size = micro_batch_size
        self._blank = blank
        self.capacity = micro_batches * micro_batch_size * len(self._devices)
        self._template = self._split([], 0.0, 0.0)[0]  # It has the shapes and types of every feed.

    def _split(self, rows: Sequence[Any], rate: float, code_rate: float) -> list[Feed]:
        """One feed for each replica. Blank rows pad them to the capacity, so one compiled shape serves every batch."""
        padded = [*rows, *[self._blank] * (self.capacity - len(rows))]
        leading_axes = self._micro_batches, len(self._devices), self._micro_batch_size
        fields = []
        for values in zip(*map(tf.nest.flatten, padded), strict=True):
            stacked = np.stack(values)
            fields.append(stacked.reshape(*leading_axes, *stacked.shape[1:]))
        feeds = []
        for replica in range(len(self._devices)):
            share = tf.nest.pack_sequence_as(self._blank, [field[:, replica] for field in fields])
            feeds.append(Feed(share, np.float32(rate), np.float32(code_rate)))
        return feeds

    def send(self, rows: Sequence[Any], rate: float = 0.0, code_rate: float = 0.0) -> Any:
        """Copy up to `capacity` rows and the learning rates to the devices, and return them as a step's argument."""
        sent = []
        for device, feed in zip(self._devices, self._split(rows, rate, code_rate), strict=True):
            vector = np.concatenate([np.ravel(part) for part in tf.nest.flatten(feed)], dtype=np.float64)
            with tf.device(device):
                sent.append(tf.constant(vector))
        return self._strategy.experimental_distribute_values_from_function(
            lambda context: sent[context.replica_id_in_sync_group % len(sent)]
        )

    def unpack(self, vector: tf.Tensor) -> Feed:
        """Turn the vector that `send` gave a replica back into its feed."""
        templates = tf.nest.flatten(self._template)
        parts = tf.split(vector, [template.size for template in templates])
        fields = [
            tf.cast(tf.reshape(part, template.shape), template.dtype)
            for part, template in zip(parts, templates, strict=True)
        ]
        feed: Feed = tf.nest.pack_sequence_as(self._template, fields)
        return feed


def read_ahead(read: Callable[[int], _Result], numbers: range) -> Generator[_Result, None, None]:
    """Yield `read(number)` for each number in order, while threads already work on the next few."""
    with concurrent.futures.ThreadPoolExecutor(_AHEAD) as pool:
        coming = collections.deque(pool.submit(read, number) for number in numbers[:_AHEAD])
        for number in numbers[_AHEAD:]:
            coming.append(pool.submit(read, number))
            yield coming.popleft().result()
        for future in coming:
            yield future.result()
