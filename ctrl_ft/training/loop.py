"""The plain Python loop around the step: data in, metrics out, validation, and when to save."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import gc
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error, Interrupted
from ctrl_ft.recovery import signals
from ctrl_ft.recovery.progress import Callback, Progress, diverged, schedule
from ctrl_ft.runtime import process, program_cache, strategies
from ctrl_ft.training import state
from ctrl_ft.training.feed import read_ahead
from ctrl_ft.training.metrics import Metrics
from ctrl_ft.training.phase import Phase
from ctrl_ft.training.step import Step, StepMetrics

_PROGRAM_FILE = "xla_compile_cache"  # In the name of each compiled program that TensorFlow stores.


def _usual_interval(phase: Phase) -> int:
    """A validation that finds a new best also saves, which takes as long as several steps. So a short run has fewer."""
    count = 4 if phase.prepared.resolved.keeps_best else min(max(phase.resolved.steps // 20, 1), 4)
    return min(500, math.ceil(phase.resolved.steps / count))


def _fetch(metrics: tf.Tensor) -> tuple[StepMetrics, float]:
    """Wait for a step to end, and tell when it did."""
    return StepMetrics(*metrics.numpy().tolist()), time.perf_counter()


class Trainer:
    def __init__(
        self, phase: Phase, strategy: Any, step: Step, progress: Progress, callbacks: Sequence[Callback]
    ) -> None:
        self._phase, self._settings, self._resolved = phase, phase.prepared.resolved.settings, phase.resolved
        self._step, self._progress = step, progress
        self._workers = strategies.Workers(strategy)
        self._metrics = Metrics(phase.run) if self._workers.is_chief else None
        self._validator, self._callbacks, self._is_called_off = phase.validator(step), callbacks, False
        self._validate_every = self._settings.validate_every or _usual_interval(phase)

    def _log(self, **values: Any) -> None:
        if self._metrics:
            self._metrics.log(self._progress.step, values)
            for callback in self._callbacks:
                self._is_called_off |= bool(callback({"step": self._progress.step, **values}))

    def _ends_for_a_callback(self) -> bool:
        return bool(self._callbacks) and self._workers.any(self._is_called_off)[0]

    def _share_of_peak(self, number: int) -> float:
        optimization = self._resolved.optimization
        return schedule(optimization.schedule, number, optimization.warmup_steps, self._resolved.steps)

    def _feed(self, number: int) -> Any:
        size, optimization, share = (
            self._resolved.data.batch_size,
            self._resolved.optimization,
            self._share_of_peak(number),
        )
        row_numbers = range((number - 1) * size, number * size)[self._workers.index :: self._workers.count]
        rates = share * optimization.learning_rate, share * optimization.code_learning_rate
        return self._step.feeder.send(self._phase.rows(row_numbers, self._progress), *rates)

    def _first_step(self, feed: Any) -> tf.Tensor:
        with console.waiting("Compiling"), process.returning_freed_memory():
            metrics = self._step(feed)
        program_cache.store()  # Now, since a long run may be killed.
        # Not before, or compiling would leave holes in the heap.
        process.keep_freed_memory(self._phase.prepared.has_room)
        return metrics

    def _record(self, metrics: StepMetrics, seconds: float) -> str:
        """Count and log a step that has ended, and describe it."""
        progress, speed = self._progress, metrics.tokens / seconds
        progress.step += 1
        line = {"loss": metrics.loss, "tokens": round(metrics.tokens), "tokens_per_second": speed}
        line["gradient_norm"] = metrics.gradient_norm
        line["learning_rate"] = self._share_of_peak(progress.step) * self._resolved.optimization.learning_rate
        if self._phase.plan.placement.precision == "float16":
            line["loss_scale"] = metrics.loss_scale
        if math.isfinite(metrics.loss) and math.isfinite(metrics.gradient_norm):
            self._log(**line)
            progress.bad_streak = 0
        else:
            self._log(**line, skipped=True)
            progress.count_skip()
        signals.beat(self._phase.plan.placement.kind)
        return f"step {progress.step}/{self._resolved.steps}, loss {metrics.loss:.3f}, {speed:,.0f} tokens/s"

    def _pause(self, loss: float, is_due: bool, is_stopping: bool) -> bool:
        """With every step so far recorded: validate, save and stop as is due. Returns whether it saved."""
        progress, is_last = self._progress, self._progress.step == self._resolved.steps
        if (is_last or progress.step % self._validate_every == 0) and (found := self._validator.validate(progress)):
            self._log(**found)
        is_done = self._phase.is_over(progress) or self._ends_for_a_callback()
        if is_done and not math.isfinite(loss):
            raise diverged("The loss is not finite", progress.step)
        saves = is_done or is_stopping or (is_due and math.isfinite(loss)) or progress.step == progress.best_step
        if saves:
            state.save(self._phase, self._step, progress, self._workers.is_chief)
            signals.beat(self._phase.plan.placement.kind)
        if is_stopping and not is_done:
            raise Interrupted(f"Stopped and saved at step {progress.step}. The same command goes on from there.")
        return saves

    def _give_up(self) -> None:
        """Record that the validator has called the phase off. The steps that it had taken are not used."""
        if self._workers.is_chief:
            self._phase.run.discard_checkpoints()
        state.save(self._phase, self._step, self._progress, self._workers.is_chief)

    def train(self) -> None:
        settings, progress, steps = self._settings, self._progress, self._resolved.steps
        numbers = range(progress.step + 1, steps + 1)
        # A GPU is given its next step before the last one's metrics are read, so it never waits for Python.
        lead = 1 if self._phase.plan.placement.kind == "GPU" else 0
        under_way: collections.deque[concurrent.futures.Future[tuple[StepMetrics, float]]] = collections.deque()
        with (
            signals.stop_requests() as stop,
            console.progress(self._phase.title, steps, progress.step) as show,
            contextlib.closing(read_ahead(self._feed, numbers)) as feeds,
            concurrent.futures.ThreadPoolExecutor(1) as fetcher,
            contextlib.closing(self._metrics) if self._metrics else contextlib.nullcontext(),
        ):
            self._validator.begin(progress)
            if self._phase.is_over(progress):
                return self._give_up()
            saved_at = ended = time.perf_counter()
            for number, feed in zip(numbers, feeds, strict=True):
                pending = self._first_step(feed) if number == numbers[0] else self._step(feed)
                under_way.append(fetcher.submit(_fetch, pending))

                is_late = self._workers.is_chief and time.perf_counter() - saved_at > 60 * settings.checkpoint_minutes
                is_stopping, is_late = self._workers.any(stop(), is_late)
                is_due = is_late or number % settings.checkpoint_every == 0
                pauses = is_stopping or is_due or number in (numbers[0], steps) or number % self._validate_every == 0
                while len(under_way) > (0 if pauses else lead):
                    began, (metrics, ended) = ended, under_way.popleft().result()
                    show(progress.step + 1, self._record(metrics, ended - began))
                    pauses = pauses or self._ends_for_a_callback()
                if pauses:
                    if self._pause(metrics.loss, is_due, is_stopping):
                        saved_at = time.perf_counter()
                    if self._phase.is_over(progress) or self._ends_for_a_callback():
                        return
                    ended = time.perf_counter()


def _is_out_of_memory(error: tf.errors.OpError) -> bool:
    """TensorFlow reports a failed copy to a full GPU as an internal error, and a full disk as exhausted memory."""
    if _PROGRAM_FILE in error.message:
        return False
    return isinstance(error, tf.errors.ResourceExhaustedError) or "Dst tensor is not initialized" in error.message


def _explained(error: tf.errors.OpError, phase: Phase) -> Error | None:
    if _is_out_of_memory(error):
        problem = "Out of memory. Pass a --memory_limit below what is free, and a leaner plan will be chosen"
    elif _PROGRAM_FILE in error.message:
        problem = "A compiled program could not be read or stored. See that the folder for temporary files has room"
    elif "nccl" in error.message.lower() and phase.prepared.resolved.settings.all_reduce != "ring":
        problem = "NCCL, which sums the gradients between GPUs, has failed. Pass --all_reduce ring to do without it"
    elif strategies.has_workers(phase.prepared.resolved.settings):
        problem = f"Lost contact with another worker ({type(error).__name__}). Start all of them again to resume"
    else:
        return None
    return Error(f"{problem}. The checkpoints so far are whole.")


def _train_from(phase: Phase, strategy: Any, path: Path | None, callbacks: Sequence[Callback]) -> None:
    progress = Progress.at(path)
    step = state.load(phase, strategy, path, progress)
    try:
        Trainer(phase, strategy, step, progress, callbacks).train()
    finally:
        process.keep_freed_memory(False)
        step.release()


def train(phase: Phase, strategy: Any, resume_from: Path | None, callbacks: Sequence[Callback]) -> None:
    """Nothing on the device can be trusted after running out of memory, so that goes back to the last checkpoint."""
    while True:
        try:
            return _train_from(phase, strategy, resume_from, callbacks)
        except tf.errors.OpError as error:
            leaner = phase.plan.leaner()
            # One worker cannot go back alone.
            if not (
                _is_out_of_memory(error) and leaner and not strategies.has_workers(phase.prepared.resolved.settings)
            ):
                if explained := _explained(error, phase):
                    raise explained from error
                raise
        gc.collect()
        phase = dataclasses.replace(phase, resolved=dataclasses.replace(phase.resolved, plan=leaner))
        resume_from = phase.run.latest
        phase.run.rewind(step := Progress.at(resume_from).step)
        console.warn(f"Out of memory. Going on from step {step} with the same batch, {leaner.describe()}.")
