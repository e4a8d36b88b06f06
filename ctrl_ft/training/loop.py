"""The plain Python loop around the step: data in, decisions, validation, and when to save."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ctrl_ft.data.windows import Batch
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error, Interrupted
from ctrl_ft.runtime import process
from ctrl_ft.training import planner, signals, state
from ctrl_ft.training.metrics import Metrics
from ctrl_ft.training.prepare import Prepared
from ctrl_ft.training.progress import Progress, diverged, schedule
from ctrl_ft.weights import checkpoint

_VALIDATION_TOKENS = 4096  # Over all codes, but each gets at least one window.


def is_out_of_memory(error: tf.errors.OpError) -> bool:
    """TensorFlow reports a failed copy to a full GPU as an internal error."""
    return isinstance(error, tf.errors.ResourceExhaustedError) or "Dst tensor is not initialized" in error.message


class Trainer:
    def __init__(self, job: Prepared, strategy: Any, resume_from: Path | None) -> None:
        self._job, self._settings = job, job.settings
        self._is_chief = strategy.extended.should_checkpoint
        self._scaled = job.placement.precision == "float16"
        self.step, self.progress = state.load(job, strategy, resume_from), Progress.at(resume_from)
        self.progress.stopped_early = False
        self.metrics = Metrics(job.run) if self._is_chief else None

        local = len(strategy.extended.worker_devices)
        ids = strategy.experimental_distribute_values_from_function(lambda context: context.replica_id_in_sync_group)
        worker = int(strategy.experimental_local_results(ids)[0]) // local
        self._own_rows = range(worker, job.settings.batch_size, strategy.num_replicas_in_sync // local)
        limit = max(1, _VALIDATION_TOKENS // job.sequence_len // len(job.records.codes))
        self._validation = {name: job.windows.validation_rows(name, limit) for name in job.records.codes}

    def _log(self, **values: Any) -> None:
        if self.metrics:
            self.metrics.log(self.progress.step, values)

    def _accumulate(self, rows: list[Batch], scale: float) -> None:
        while True:
            try:
                return self.step.accumulate(rows, scale)
            except tf.errors.OpError as error:
                if not is_out_of_memory(error) or not (plan := planner.smaller(self.step.plan)):
                    raise
                recomputed = ", with activations recomputed" * plan.recompute
                console.warn(
                    f"Out of memory. Trying the same batch in micro-batches of {plan.micro_batch_size}{recomputed}."
                )
                self.step.discard()
                self.step.follow(plan)

    def train_step(self, votes: list[float]) -> tuple[float, float, list[float]]:
        """Take the next step. Returns its loss, its tokens a second, and every worker's votes summed."""
        settings, progress, began = self._settings, self.progress, time.perf_counter()
        rows = self._job.windows.training_rows(progress.step * settings.batch_size + row for row in self._own_rows)
        # The count of real tokens is known only after the reduction, so the sums are scaled by a stand-in until then.
        scale = (progress.loss_scale if self._scaled else 1.0) / (settings.batch_size * self._job.sequence_len)
        self._accumulate(rows, scale)
        sums = self.step.reduce(votes)
        progress.step += 1

        tokens = max(sums.tokens, 1.0)
        loss, norm = sums.loss / tokens, math.sqrt(sums.squared_norm) / (scale * tokens)
        rate = schedule(progress.step, settings.warmup_steps or 0, self._job.steps)
        finite = math.isfinite(loss) and math.isfinite(norm)
        if finite and sums.tokens:
            progress.count_update(self._scaled)
            clip = settings.clip_norm / norm if norm > settings.clip_norm > 0 else 1.0
            self.step.update(clip / (scale * tokens), rate, progress.updates)
        else:
            self.step.discard()
        speed = sums.tokens / (time.perf_counter() - began)
        line = {"loss": loss, "tokens_per_second": speed, "gradient_norm": norm}
        line["learning_rate"] = rate * (settings.learning_rate or 0)
        line |= {"loss_scale": progress.loss_scale} if self._scaled else {}
        self._log(**line if finite else line | {"skipped": True})
        if not finite:
            progress.count_skip(self._scaled)
        return loss, speed, sums.votes

    def _validate(self) -> None:
        """Every worker validates the same rows, so all of them reach the same decision to stop."""
        rows = [(name, row) for name, own in self._validation.items() for row in own if row.weights.any()]
        if not rows:
            return
        sums: dict[str, np.ndarray] = {}
        for (name, row), loss in zip(rows, self.step.validate([row for _, row in rows]), strict=True):
            sums[name] = sums.get(name, 0) + np.array([loss, row.weights.sum()], np.float64)
        by_code = {name: float(loss / tokens) for name, (loss, tokens) in sums.items()}
        loss, progress = sum(by_code.values()) / len(by_code), self.progress
        self._log(validation_loss=loss, validation_loss_by_code=by_code)
        each = ", ".join(f"{name} {value:.3f}" for name, value in list(by_code.items())[:8])
        console.say(f"Step {progress.step}: validation loss {loss:.3f} ({each}{', ...' * (len(by_code) > 8)})")
        progress.count_validation(loss, self._settings.patience)
        if progress.overfits(loss) and progress.best_step is not None:
            console.warn(
                f"The model is overfitting: validation loss was {progress.best_loss:.3f} at step {progress.best_step}. "
                f"To use that step, pass --model {checkpoint.path_of(self._job.run.path, progress.best_step)}"
            )

    def train(self) -> None:
        job, settings, progress = self._job, self._settings, self.progress
        validate_every = settings.validate_every or min(500, math.ceil(job.steps / 4))
        with signals.stop_requests() as stop, console.progress("Training", job.steps, progress.step) as show:
            saved_at, done = time.monotonic(), False
            while not done:
                is_late = self._is_chief and time.monotonic() - saved_at > 60 * settings.checkpoint_minutes
                loss, speed, (stopping, is_due) = self.train_step([stop(), is_late])
                stopping = stopping or (stop() and settings.strategy != "multi_worker")  # Alone, no vote is needed.
                signals.beat(job.placement.kind)
                process.keep_freed_memory(job.has_room)  # Not before, or compiling would leave holes in the heap.
                show(progress.step, f"step {progress.step}/{job.steps}, loss {loss:.3f}, {speed:,.0f} tokens/s")
                if progress.step % validate_every == 0 or progress.step == job.steps:
                    self._validate()

                done = progress.stopped_early or progress.step == job.steps
                if done and not math.isfinite(loss):
                    raise diverged("The loss is not finite", progress.step)
                is_due = math.isfinite(loss) and (is_due or progress.step % settings.checkpoint_every == 0)
                if self._is_chief and (done or stopping or is_due or progress.step == progress.best_step):
                    state.save(job, self.step, progress)
                    saved_at = time.monotonic()
                    signals.beat(job.placement.kind)
                if stopping and not done:
                    raise Interrupted(
                        f"Stopped and saved at step {progress.step}. The same command goes on from there."
                    )


def train(job: Prepared, strategy: Any, resume_from: Path | None) -> None:
    try:
        trainer = Trainer(job, strategy, resume_from)
        trainer.train()
        trainer.step.release()
        if trainer.metrics:
            trainer.metrics.close()
    except tf.errors.OpError as error:
        if is_out_of_memory(error):
            problem = "Out of memory. Pass a --memory_limit below what is free, and a leaner plan will be chosen"
        elif job.settings.strategy == "multi_worker":
            problem = f"Lost contact with another worker ({type(error).__name__}). Start all of them again to resume"
        else:
            raise
        raise Error(f"{problem}. The checkpoints so far are whole.") from error
    finally:
        process.keep_freed_memory(False)
