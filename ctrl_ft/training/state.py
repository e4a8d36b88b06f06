"""Save a phase's weights, optimizer state and progress as a checkpoint, and build its step from one."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ctrl_ft.model import flash, kernels
from ctrl_ft.model.lora import Lora
from ctrl_ft.model.setup import Setup
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.recovery.progress import Progress, diverged
from ctrl_ft.runtime import strategies
from ctrl_ft.runtime.sharding import Sharding
from ctrl_ft.settings.quantization import Quantization
from ctrl_ft.training.objectives import Objective
from ctrl_ft.training.optimizer import Optimizer
from ctrl_ft.training.phase import Phase
from ctrl_ft.training.resolved import ResolvedRun
from ctrl_ft.training.step import Step
from ctrl_ft.weights import checkpoint, folder
from ctrl_ft.weights.pretrained import Pretrained, Weights


def setup_for(resolved: ResolvedRun, only_codes: bool = False, sharding: Sharding | None = None) -> Setup:
    """How the model is computed in training: its precision, dropout, adapters, attention kernel and recomputation.

    Distilling passes `only_codes`. Its model has no dropout, and no adapters, since they are already merged.
    """
    plan = resolved.plan
    has_adapters = resolved.model.method == "lora" and not only_codes
    return Setup(
        precision=plan.placement.precision,
        dropout=0.0 if only_codes else resolved.model.dropout,
        quantization=Quantization(resolved.model.quantize),
        lora=Lora(resolved.model.lora_rank, resolved.data.seed, resolved.model.lora_scale) if has_adapters else None,
        only_codes=only_codes,
        kernel=flash.attend if plan.flash_attention else kernels.plain,
        recompute=plan.recompute,
        keep_products=plan.keep_products,
        sharding=sharding,
    )


def step_for(
    model: Transformer, objective: Objective, strategy: Any, resolved: ResolvedRun, progress: Progress
) -> Step:
    """The training step for a loaded model, with a new optimizer whose counters start from `progress`."""
    weights = {variable.name: variable.value for variable in model.trainable_variables}
    scales_loss = model.precision == "float16"
    with strategies.scope(strategy):
        optimizer = Optimizer(weights, resolved.optimization, resolved.data.seed, progress, scales_loss, model.sharding)
    return Step(model, objective, optimizer, strategy, resolved.data, resolved.plan)


class _Stored(NamedTuple):
    """Reads and assigns a variable as one whole tensor, as a checkpoint has it, even if it is sharded."""

    variable: tf.Variable
    sharding: Sharding | None = None
    columns: int = 0

    def read(self) -> np.ndarray:
        if self.sharding:
            return self.sharding.read(self.variable, self.columns)
        dtype = self.variable.dtype
        bits = tf.bitcast(self.variable, tf.int16 if dtype.size == 2 else tf.int32)  # Buffers know no bfloat16.
        value: np.ndarray = np.asarray(memoryview(bits)).view(dtype.as_numpy_dtype)  # numpy() would copy.
        return value

    def assign(self, value: np.ndarray) -> None:
        if self.sharding:
            self.sharding.assign(self.variable, value)
        else:
            self.variable.assign(value)


def _stored(step: Step, weight: str, variable: tf.Variable, may_be_sharded: bool = True) -> _Stored:
    sharding = step.model.sharding
    if sharding and may_be_sharded and weight in sharding.columns:
        return _Stored(variable, sharding, sharding.columns[weight])
    return _Stored(variable)


def _trained(step: Step) -> dict[str, _Stored]:
    """The trained weights, by name. bfloat16 embeddings are held minus their mean, so the mean is among them."""
    tables = (table for table in (step.model.embedding, step.model.softmax) if table.trainable and table.holds_centred)
    centres = {table.centre.name: table.centre.value for table in tables if table.centre is not None}
    return {name: _stored(step, name, variable) for name, variable in (step.weights | centres).items()}


def _optimizer_state(step: Step) -> dict[str, _Stored]:
    slots = {}
    for name, bands in step.optimizer.state.items():
        for index, slot in enumerate(tf.nest.flatten(bands)):
            slots[f"{name}.{index}"] = _stored(step, name, slot, step.optimizer.has_sharded_state(name))
    return slots


def _weights(start: Pretrained, path: Path | None) -> Weights:
    """The weights of `start`, with those that the checkpoint at `path` holds in their place."""
    if path is None:
        return start.weights
    saved = checkpoint.tensors(path, "weights")
    names = saved.names

    def read(name: str) -> np.ndarray:
        return checkpoint.trained_weight(saved, name) if name in names else start.weights[name]

    return Weights(str(path), start.architecture.shapes(), read)


def _assign(variables: Mapping[str, _Stored], path: Path, stem: str) -> None:
    saved = checkpoint.tensors(path, stem)
    for name, variable in variables.items():
        variable.assign(saved[name])


def _load_model(phase: Phase, strategy: Any, path: Path | None) -> Transformer:
    """The phase's model, with the weights of the checkpoint at `path` if there is one."""
    start = phase.start
    plan = phase.plan
    method = phase.resolved.model.method
    sharding = Sharding(strategy) if plan.sharded else None
    model = Transformer(start.architecture, setup_for(phase.resolved, phase.only_codes, sharding))
    # The centre decides how half-precision logits round, so a resumed run keeps the one that it began with.
    is_mixed_precision = plan.placement.precision != "float32" and not plan.half_weights
    centre = None
    if path is not None and method == "full" and is_mixed_precision:
        centre = model.softmax.centre_of(start.weights[model.softmax.name])
    with strategies.scope(strategy):
        model.load(
            _weights(start, path),
            compact=plan.half_weights or method == "lora",
            trained_type="bfloat16" if plan.half_weights else "float32",
        )
    if model.softmax.centre is not None and centre is not None:
        model.softmax.centre.value.assign(centre)
    return model


def _restore_adapters_and_centres(step: Step, path: Path) -> None:
    """Assign the checkpoint's adapters, and its centred embeddings with their centres, exactly as they were saved.

    Loading the model does not: adapters are no weights of it, and a table that is centred anew would round differently.
    """
    trained = _trained(step)
    in_both = checkpoint.tensors(path, "weights").names & trained.keys()
    exact = {}
    for name, variable in trained.items():
        centre = name.removesuffix("_centre") + "_centre"
        if ".lora_" in name or centre in in_both:
            exact[name] = variable
    _assign(exact, path, "weights")


def load(phase: Phase, strategy: Any, path: Path | None, progress: Progress) -> Step:
    """The step, with its model and optimizer as they are at the checkpoint `path`, or at the start."""
    weights_path = path or phase.first_weights
    model = _load_model(phase, strategy, weights_path)
    has_optimizer = path is not None and checkpoint.has_optimizer(path)
    if not has_optimizer:
        progress.updates = 0  # New moments need their bias correction.
    step = step_for(model, phase.objective(model), strategy, phase.resolved, progress)
    if weights_path:
        _restore_adapters_and_centres(step, weights_path)
    if path and has_optimizer:
        _assign(_optimizer_state(step), path, "optimizer")
    return step


def _finite_values(variables: Mapping[str, _Stored], progress: Progress) -> Iterator[tuple[str, np.ndarray]]:
    """Read the variables one at a time, with their names. Raises `Diverged` at the first that is not finite."""
    for name, variable in variables.items():
        value = variable.read()
        if not math.isfinite(value.min()) or not math.isfinite(value.max()):
            raise diverged(f"The weights of {name} are no longer finite", progress.step)
        yield name, value


def save(phase: Phase, step: Step, progress: Progress, is_chief: bool) -> None:
    """Write a checkpoint, one tensor at a time, and prune the old ones.

    Every worker calls this. Only the chief writes, and the others give it their shards.
    """
    weights = _finite_values(_trained(step), progress)
    optimizer = _finite_values(_optimizer_state(step), progress)
    if not is_chief:
        if phase.plan.sharded:
            for _ in itertools.chain(weights, optimizer):
                pass  # Reading a sharded tensor is a collective, in which every worker must take part.
        return
    updates, good_streak, loss_scale = (float(counter.numpy()) for counter in step.optimizer.counters)
    progress = dataclasses.replace(progress, updates=int(updates), good_streak=int(good_streak), loss_scale=loss_scale)
    phase.run.sync_metrics()
    model = dataclasses.replace(phase.start, history=phase.prepared.history(progress))
    description = {**folder.describe(model), "progress": dataclasses.asdict(progress)}
    path = checkpoint.path_of(phase.run.path, progress.step)
    checkpoint.write(path, itertools.chain(weights, phase.replaced_rows.items()), optimizer, description)
    phase.run.prune(phase.prepared.resolved.settings.recent_checkpoints, progress.best_step)
