"""A run's tensors and progress, into a checkpoint and back."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ctrl_ft.model.layers import Setup, centre_of
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.training.prepare import Prepared
from ctrl_ft.training.progress import Progress, diverged
from ctrl_ft.training.step import Step
from ctrl_ft.weights import checkpoint, folder
from ctrl_ft.weights.pretrained import Weights


def _optimizer_state(step: Step) -> dict[str, tf.Variable]:
    return {f"{name}.{i}": slot for name, state in step.state.items() for i, slot in enumerate(tf.nest.flatten(state))}


def _weights(job: Prepared, path: Path | None) -> Weights:
    if path is None:
        return job.start.weights
    saved = checkpoint.tensors(path, "weights")
    names, shapes = saved.names, job.start.architecture.shapes()
    return Weights(str(path), shapes, lambda name: saved[name] if name in names else job.start.weights[name])


def load(job: Prepared, strategy: Any, path: Path | None) -> Step:
    """The step, with its model and optimizer as they are at the checkpoint `path`, or at the start."""
    settings = job.settings
    setup = Setup(
        _weights(job, path),
        job.placement.precision,
        settings.method,
        int8=settings.quantize == "int8",
        lora_rank=settings.lora_rank,
        dropout=settings.dropout,
        seed=settings.seed,
        # The centre decides how half-precision logits round, so a resumed run keeps the one that it began with.
        centre=centre_of(job.start.weights["embedding"]) if path else None,
    )
    with strategy.scope():
        model = Transformer(job.start.architecture, setup)
    step = Step(model, strategy, settings, job.plan)
    if path:
        adapters = {name: weight for name, weight in step.weights.items() if ".lora_" in name}
        for stem, variables in (("weights", adapters), ("optimizer", _optimizer_state(step))):
            saved = checkpoint.tensors(path, stem)
            for name, variable in variables.items():
                variable.assign(saved[name])
    return step


def save(job: Prepared, step: Step, progress: Progress) -> None:
    def values(variables: Mapping[str, tf.Variable]) -> Iterator[tuple[str, np.ndarray]]:
        for name, variable in variables.items():
            value = np.asarray(memoryview(tf.convert_to_tensor(variable)))  # Unlike numpy(), this does not copy.
            if not math.isfinite(value.min()) or not math.isfinite(value.max()):
                raise diverged(f"The weights of {name} are no longer finite", progress.step)
            yield name, value

    job.run.sync_metrics()
    model = dataclasses.replace(job.start, history=job.history(progress.step))
    description = {**folder.describe(model), "progress": dataclasses.asdict(progress)}
    path = checkpoint.path_of(job.run.path, progress.step)
    checkpoint.write(path, values(step.weights), values(_optimizer_state(step)), description)
    job.run.prune(job.settings.keep_checkpoints, progress.best_step)
