"""Metrics go to the run's file, and to TensorBoard where it is installed."""

import contextlib
import importlib.util
import math
import os
import time
from typing import Any

import tensorflow as tf
from tensorflow.core.util import event_pb2

from ctrl_ft.recovery.run import Run


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _event(step: int, values: dict[str, Any]) -> bytes:
    """A step's floats as one serialized TensorBoard event.

    Calling `tf.summary.scalar` for each would take as long as a whole step on a GPU.
    """
    event = event_pb2.Event(step=step, wall_time=time.time())
    for name, value in values.items():
        if isinstance(value, float):
            number = {"dtype": tf.float32.as_datatype_enum, "float_val": [value]}
            entry = event.summary.value.add(tag=name, tensor=number)
            entry.metadata.plugin_data.plugin_name = "scalars"
    return bytes(event.SerializeToString())


class Metrics:
    """Writes each step's metrics to `metrics.jsonl`, and to a TensorBoard log if TensorBoard is installed."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._events = None
        if importlib.util.find_spec("tensorboard"):
            path = run.path / "tensorboard" / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
            path.parent.mkdir(exist_ok=True)
            self._events = tf.io.TFRecordWriter(str(path))

    def log(self, step: int, values: dict[str, Any]) -> None:
        values = tf.nest.map_structure(_finite_or_none, values)
        self._run.log({"step": step, **values})
        if self._events:
            with contextlib.suppress(tf.errors.OpError):  # A failure to log is not worth ending the run.
                self._events.write(_event(step, values))
                self._events.flush()

    def close(self) -> None:
        if self._events:
            with contextlib.suppress(tf.errors.OpError):
                self._events.close()
