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
from ctrl_ft.messages.flags import flag
from ctrl_ft.recovery import signals
from ctrl_ft.recovery.progress import Callback, Progress, diverged
from ctrl_ft.runtime import process, program_cache, strategies
from ctrl_ft.training import recipe, state
from ctrl_ft.training.feed import read_ahead
from ctrl_ft.training.metrics import Metrics
from ctrl_ft.training.phase import Phase
from ctrl_ft.training.schedule import schedule
from ctrl_ft.training.step import Step, StepMetrics

_PROGRAM_FILE = "xla_compile_cache"  # In the name of each compiled program that TensorFlow stores.


def _fetch(metrics: tf.Tensor) -> tuple[StepMetrics, float]:
    """Wait for a step to end, and return its metrics and the time at which it ended."""
    return StepMetrics(*metrics.numpy().tolist()), time.perf_counter()


class Trainer:
    """Takes one phase from `progress` to its end: it feeds the step, logs, validates and saves checkpoints."""

    def __init__(
        self, phase: Phase, strategy: Any, step: Step, progress: Progress, callbacks: Sequence[Callback]
    ) -> None:
        self._phase = phase
        self._settings = phase.prepared.resolved.settings
        self._resolved = phase.resolved
        self._step = step
        self._progress = progress
        self._workers = strategies.Workers(strategy)
        self._metrics = Metrics(phase.run) if self._workers.is_chief else None
        self._validator = phase.validator(step)
        self._validate_every = recipe.validation_interval(self._settings, phase.resolved.steps)
        self._callbacks = callbacks
        self._callback_asked_to_end = False

    def _log(self, **values: Any) -> None:
        """On the chief, write a line of metrics and hand it to the callbacks."""
        if not self._metrics:
            return
        self._metrics.log(self._progress.step, values)
        for callback in self._callbacks:
            if callback({"step": self._progress.step, **values}):
                self._callback_asked_to_end = True

    def _ends_for_a_callback(self) -> bool:
        """Whether a callback has asked to end the run. All workers must call this together."""
        return bool(self._callbacks) and self._workers.any(self._callback_asked_to_end)[0]

    def _is_done(self) -> bool:
        return self._phase.is_over(self._progress) or self._ends_for_a_callback()

    def _share_of_peak(self, number: int) -> float:
        """The learning rate of step `number`, as a share of the peak rate."""
        optimization = self._resolved.optimization
        return schedule(optimization.schedule, number, optimization.warmup_steps, self._resolved.steps)

    def _feed(self, number: int) -> Any:
        """Read this worker's rows of step `number`, and send them to the devices with that step's learning rates."""
        size = self._resolved.data.batch_size
        whole_batch = range((number - 1) * size, number * size)
        rows = self._phase.rows(whole_batch[self._workers.index :: self._workers.count], self._progress)
        optimization = self._resolved.optimization
        share = self._share_of_peak(number)
        return self._step.feeder.send(rows, share * optimization.learning_rate, share * optimization.code_learning_rate)

    def _first_step(self, feed: Any) -> tf.Tensor:
        """Take the step that compiles the programs."""
        with console.waiting("Compiling"), process.returning_freed_memory():
            metrics = self._step(feed)
        program_cache.store()  # Now, since a long run may be killed.
        # Not before, or compiling would leave holes in the heap.
        process.keep_freed_memory(self._phase.prepared.has_room)
        return metrics

    def _record(self, metrics: StepMetrics, seconds: float) -> str:
        """Count and log a step that has ended, and return its line for the progress bar."""
        progress = self._progress
        progress.step += 1
        speed = metrics.tokens / seconds
        line = {
            "loss": metrics.loss,
            "tokens": round(metrics.tokens),
            "tokens_per_second": speed,
            "gradient_norm": metrics.gradient_norm,
            "learning_rate": self._share_of_peak(progress.step) * self._resolved.optimization.learning_rate,
        }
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

    def _validates_after(self, number: int) -> bool:
        return number == self._resolved.steps or number % self._validate_every == 0

    def _poll(self, number: int, saved_at: float, stop_requested: bool) -> tuple[bool, bool]:
        """Whether to stop after step `number`, and whether a checkpoint is due. All workers get the same answers."""
        unsaved_seconds = time.perf_counter() - saved_at
        is_late = self._workers.is_chief and unsaved_seconds > 60 * self._settings.checkpoint_minutes
        is_stopping, is_late = self._workers.any(stop_requested, is_late)
        return is_stopping, is_late or number % self._settings.checkpoint_every == 0

    def _pause(self, loss: float, is_save_due: bool, is_stopping: bool) -> bool:
        """Validate, save and stop, each if it is due, and return whether it saved. No step may be in flight."""
        progress = self._progress
        if self._validates_after(progress.step):
            found = self._validator.validate(progress)
            if found:
                self._log(**found)
        is_done = self._is_done()
        if is_done and not math.isfinite(loss):
            raise diverged("The loss is not finite", progress.step)
        is_best = progress.step == progress.best_step
        saves = is_done or is_stopping or is_best or (is_save_due and math.isfinite(loss))
        if saves:
            state.save(self._phase, self._step, progress, self._workers.is_chief)
            signals.beat(self._phase.plan.placement.kind)
        if is_stopping and not is_done:
            raise Interrupted(f"Stopped and saved at step {progress.step}. The same command goes on from there.")
        return saves

    def _give_up(self) -> None:
        """Record in a checkpoint that the validator has cancelled the phase, and discard the earlier checkpoints."""
        if self._workers.is_chief:
            self._phase.run.discard_checkpoints()
        state.save(self._phase, self._step, self._progress, self._workers.is_chief)

    def _later_work(self) -> int:
        """The rest of the run after this phase, counted in this phase's steps. The time that is left includes it."""
        seconds = self._phase.prepared.seconds_by_phase
        name = self._phase.estimated_as
        if name not in seconds:
            return 0
        later = list(seconds.values())[list(seconds).index(name) + 1 :]
        return round(self._resolved.steps * sum(later) / seconds[name])

    def train(self) -> None:
        """Take steps until the phase is over or a callback ends it. On a stop signal, save and raise `Interrupted`."""
        progress = self._progress
        steps = self._resolved.steps
        numbers = range(progress.step + 1, steps + 1)
        # A GPU is given its next step before the last one's metrics are read, so it never waits for Python.
        lead = 1 if self._phase.plan.placement.kind == "GPU" else 0
        in_flight: collections.deque[concurrent.futures.Future[tuple[StepMetrics, float]]] = collections.deque()
        with (
            signals.stop_requests() as stop_requested,
            console.progress(self._phase.title, steps + self._later_work(), progress.step) as show,
            contextlib.closing(read_ahead(self._feed, numbers)) as feeds,
            concurrent.futures.ThreadPoolExecutor(1) as fetcher,
            contextlib.closing(self._metrics) if self._metrics else contextlib.nullcontext(),
        ):
            self._validator.begin(progress)
            if self._phase.is_over(progress):
                self._give_up()
                return
            saved_at = began = time.perf_counter()
            for number, feed in zip(numbers, feeds, strict=True):
                is_first = number == numbers[0]
                pending = self._first_step(feed) if is_first else self._step(feed)
                in_flight.append(fetcher.submit(_fetch, pending))

                is_stopping, is_save_due = self._poll(number, saved_at, stop_requested())
                pauses = is_first or is_stopping or is_save_due or self._validates_after(number)
                while len(in_flight) > (0 if pauses else lead):
                    metrics, ended = in_flight.popleft().result()
                    line = self._record(metrics, ended - began)
                    show(progress.step, line)
                    began = ended
                    pauses = pauses or self._ends_for_a_callback()
                if pauses:
                    has_saved = self._pause(metrics.loss, is_save_due, is_stopping)
                    if has_saved:
                        saved_at = time.perf_counter()
                    if self._is_done():
                        return
                    began = time.perf_counter()


def _is_out_of_memory(error: tf.errors.OpError) -> bool:
    """Whether the error means that memory ran out, which its type alone does not tell.

    TensorFlow reports a failed copy to a full GPU as an internal error, and a full disk as exhausted memory.
    """
    if _PROGRAM_FILE in error.message:
        return False
    return isinstance(error, tf.errors.ResourceExhaustedError) or "Dst tensor is not initialized" in error.message


def _explained(error: tf.errors.OpError, phase: Phase) -> Error | None:
    """An error that tells the user what to do about TensorFlow's, or None if its cause is not known."""
    settings = phase.resolved.settings
    if _is_out_of_memory(error):
        problem = f"Out of memory. Pass a {flag('memory_limit')} below what is free, and a leaner plan will be chosen"
    elif _PROGRAM_FILE in error.message:
        problem = "A compiled program could not be read or stored. See that the folder for temporary files has room"
    elif "nccl" in error.message.lower() and settings.all_reduce != "ring":
        ring = flag("all_reduce", "ring")
        problem = f"NCCL, which sums the gradients between GPUs, has failed. Pass {ring} to do without it"
    elif strategies.has_workers(settings):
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
    """Train a phase to its end, from the checkpoint `resume_from` or from its start.

    If memory runs out, it goes on with a leaner plan from the last checkpoint, since nothing on the device can be
    trusted after that.
    """
    while True:
        try:
            _train_from(phase, strategy, resume_from, callbacks)
            return
        except tf.errors.OpError as error:
            leaner = phase.plan.leaner()
            is_alone = not strategies.has_workers(phase.resolved.settings)  # One of several cannot go back by itself.
            if not (_is_out_of_memory(error) and leaner and is_alone):
                if explained := _explained(error, phase):
                    raise explained from error
                raise
        gc.collect()
        phase = dataclasses.replace(phase, resolved=dataclasses.replace(phase.resolved, plan=leaner))
        resume_from = phase.run.latest
        step = Progress.at(resume_from).step
        phase.run.rewind(step)
        console.warn(f"Out of memory. Going on from step {step} with the same batch, {leaner.describe()}.")
