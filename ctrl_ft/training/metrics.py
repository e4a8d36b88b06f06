"""Metrics go to the run's file, and to TensorBoard where it is installed."""

import contextlib
import importlib.util
import math
from typing import Any

import tensorflow as tf

from ctrl_ft.training.run import Run


def _finite_or_none(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Metrics:
    def __init__(self, run: Run) -> None:
        self._run = run
        has_tensorboard = importlib.util.find_spec("tensorboard")
        self._events = tf.summary.create_file_writer(str(run.path / "tensorboard")) if has_tensorboard else None

    def log(self, step: int, values: dict[str, Any]) -> None:
        values = tf.nest.map_structure(_finite_or_none, values)
        self._run.log({"step": step, **values})
        if self._events:
            with contextlib.suppress(tf.errors.OpError), self._events.as_default(step):  # Not worth a run.
                for name, value in values.items():
                    if isinstance(value, float):
                        tf.summary.scalar(name, value)

    def close(self) -> None:
        if self._events:
            with contextlib.suppress(tf.errors.OpError):
                self._events.close()
