"""The plain Python loop around the step: data in, decisions, metrics, validation and checkpoints."""

import dataclasses
import importlib.util
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ctrl_ft import console, files
from ctrl_ft.data.windows import Batch
from ctrl_ft.errors import Error, Interrupted
from ctrl_ft.model.layers import Array, Setup
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.runtime import process
from ctrl_ft.training import planner, signals
from ctrl_ft.training.prepare import Prepared
from ctrl_ft.training.progress import Progress, diverged, schedule
from ctrl_ft.training.step import Step
from ctrl_ft.weights import checkpoint, folder
from ctrl_ft.weights.pretrained import Weights

_VALIDATION_TOKENS = 4096  # Over all codes, but each gets at least one window.


def is_out_of_memory(error: tf.errors.OpError) -> bool:
    """TensorFlow reports a failed copy to a full GPU as an internal error."""
    return isinstance(error, tf.errors.ResourceExhaustedError) or "Dst tensor is not initialized" in error.message


class Trainer:
    def __init__(self, job: Prepared, strategy: Any, resume_from: Path | None) -> None:
        self._job, self._settings, self._run = job, job.settings, job.run
        self._is_chief = strategy.extended.should_checkpoint
        self._scaled = job.placement.precision == "float16"
        self._events = None
        if self._is_chief and importlib.util.find_spec("tensorboard"):
            self._events = tf.summary.create_file_writer(str(job.run.path / "tensorboard"))

        settings, start = job.settings, job.start
        weights = start.weights
        if resume_from:
            saved = checkpoint.tensors(resume_from, "weights")
            names, fresh = saved.keys(), weights
            weights = Weights(
                str(resume_from), start.architecture.shapes(), lambda n: (saved if n in names else fresh)[n]
            )
        int8 = settings.quantize == "int8"
        setup = Setup(
            weights, job.placement.precision, settings.method, int8, settings.lora_rank, settings.dropout, settings.seed
        )
        with strategy.scope():
            self.model = Transformer(start.architecture, setup)
        self.step = Step(self.model, strategy, settings, job.plan)
        self.progress = self._restore(resume_from) if resume_from else Progress()

        local = len(strategy.extended.worker_devices)
        ids = strategy.experimental_distribute_values_from_function(lambda context: context.replica_id_in_sync_group)
        worker = int(strategy.experimental_local_results(ids)[0]) // local
        self._own_rows = range(worker, settings.batch_size, strategy.num_replicas_in_sync // local)
        limit = max(1, _VALIDATION_TOKENS // job.sequence_len // len(job.records.codes))
        self._validation = {name: job.windows.validation_rows(name, limit) for name in job.records.codes}

    def _optimizer_state(self) -> dict[str, tf.Variable]:
        return {f"{name}.{i}": slot for name, slots in self.step.state.items() for i, slot in enumerate(slots)}

    def _restore(self, path: Path) -> Progress:
        adapters = {name: weight for name, weight in self.step.weights.items() if ".lora_" in name}
        for stem, variables in (("weights", adapters), ("optimizer", self._optimizer_state())):
            saved = checkpoint.tensors(path, stem)
            for name, variable in variables.items():
                variable.assign(saved[name])
        return Progress(**{**files.read_versioned(path / checkpoint.STATE)["progress"], "stopped_early": False})

    def _save(self) -> None:
        def values(variables: dict[str, tf.Variable]) -> Iterator[tuple[str, Array]]:
            for name, variable in variables.items():
                value = np.asarray(memoryview(tf.convert_to_tensor(variable)))  # Unlike numpy(), this does not copy.
                if not math.isfinite(value.min()) or not math.isfinite(value.max()):
                    raise diverged(f"The weights of {name} are no longer finite", self.progress.step)
                yield name, value

        self._run.sync_metrics()
        model = dataclasses.replace(self._job.start, history=self._job.history(self.progress.step))
        state = {**folder.describe(model), "progress": dataclasses.asdict(self.progress)}
        path = checkpoint.path_of(self._run.path, self.progress.step)
        checkpoint.write(path, values(self.step.weights), values(self._optimizer_state()), state)
        self._run.prune(self._settings.keep_checkpoints, self.progress.best_step)

    def _log(self, **metrics: Any) -> None:
        if not self._is_chief:
            return
        metrics = tf.nest.map_structure(lambda x: None if isinstance(x, float) and not math.isfinite(x) else x, metrics)
        self._run.log({"step": self.progress.step, **metrics})
        if self._events:
            with self._events.as_default(self.progress.step):
                for name, value in metrics.items():
                    if isinstance(value, float):
                        tf.summary.scalar(name, value)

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
        extras = {
            **({"loss_scale": progress.loss_scale} if self._scaled else {}),
            **({} if finite else {"skipped": True}),
        }
        self._log(
            loss=loss,
            tokens_per_second=speed,
            gradient_norm=norm,
            learning_rate=rate * (settings.learning_rate or 0),
            **extras,
        )
        if not finite:
            progress.count_skip(self._scaled)
        return loss, speed, sums.votes

    def _validate(self) -> None:
        """Every worker validates the same rows, so all of them reach the same decision to stop."""
        rows = [(name, row) for name, own in self._validation.items() for row in own if row.weights.any()]
        if not rows:
            return
        sums: dict[str, Array] = {}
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
                f"To use that step, pass --model {checkpoint.path_of(self._run.path, progress.best_step)}"
            )

    def train(self) -> None:
        settings, progress, steps = self._settings, self.progress, self._job.steps
        validate_every = settings.validate_every or max(1, min(500, math.ceil(steps / 4)))
        process.keep_freed_memory(not self.step.plan.recompute)
        with signals.stop_requests() as stop, console.progress("Training", steps, progress.step) as show:
            saved_at = time.monotonic()
            while progress.step < steps and not progress.stopped_early:
                is_due = time.monotonic() - saved_at > 60 * settings.checkpoint_minutes
                loss, speed, (stopping, due) = self.train_step([stop(), is_due])
                stopping = stopping or (stop() and settings.strategy != "multi_worker")
                signals.beat(self._job.placement.kind)
                show(progress.step, f"step {progress.step}/{steps}, loss {loss:.3f}, {speed:,.0f} tokens/s")
                if progress.step % validate_every == 0 or progress.step == steps:
                    self._validate()
                ending = stopping or progress.stopped_early or progress.step == steps
                if (
                    ending
                    or due
                    or progress.step % settings.checkpoint_every == 0
                    or progress.step == progress.best_step
                ):
                    if ending and not math.isfinite(loss) and not stopping:
                        raise diverged("The loss is not finite", progress.step)
                    if self._is_chief and (ending or math.isfinite(loss)):
                        self._save()
                    saved_at = time.monotonic()
                    signals.beat(self._job.placement.kind)
                if stopping and progress.step < steps:
                    raise Interrupted(
                        f"Stopped and saved at step {progress.step}. Run the same command again to go on."
                    )


def train(job: Prepared, strategy: Any, resume_from: Path | None) -> None:
    try:
        trainer = Trainer(job, strategy, resume_from)
        trainer.train()
        trainer.step.release()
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
