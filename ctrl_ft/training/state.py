"""A run's tensors and progress, into a checkpoint and back."""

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
    """Distilling trains `only_codes`, of a model whose adapters are merged."""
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
    weights = {variable.name: variable.value for variable in model.trainable_variables}
    scales_loss = model.precision == "float16"
    with strategies.scope(strategy):
        optimizer = Optimizer(weights, resolved.optimization, resolved.data.seed, progress, scales_loss, model.sharding)
    return Step(model, objective, optimizer, strategy, resolved.data, resolved.plan)


class _Stored(NamedTuple):
    """A variable as a checkpoint has it: whole, however it is held."""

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
    if (sharding := step.model.sharding) and may_be_sharded and weight in sharding.columns:
        return _Stored(variable, sharding, sharding.columns[weight])
    return _Stored(variable)


def _trained(step: Step) -> dict[str, _Stored]:
    """bfloat16 embeddings are stored minus their mean, so save the mean too."""
    tables = (table for table in (step.model.embedding, step.model.softmax) if table.trainable and table.holds_centred)
    centres = {table.centre.name: table.centre.value for table in tables if table.centre is not None}
    return {name: _stored(step, name, variable) for name, variable in (step.weights | centres).items()}


def _optimizer_state(step: Step) -> dict[str, _Stored]:
    return {
        f"{name}.{index}": _stored(step, name, slot, step.optimizer.has_sharded_state(name))
        for name, bands in step.optimizer.state.items()
        for index, slot in enumerate(tf.nest.flatten(bands))
    }


def _weights(start: Pretrained, path: Path | None) -> Weights:
    if path is None:
        return start.weights
    saved = checkpoint.tensors(path, "weights")
    names, shapes = saved.names, start.architecture.shapes()
    return Weights(
        str(path), shapes, lambda name: checkpoint.trained_weight(saved, name) if name in names else start.weights[name]
    )


def _assign(variables: Mapping[str, _Stored], path: Path, stem: str) -> None:
    saved = checkpoint.tensors(path, stem)
    for name, variable in variables.items():
        variable.assign(saved[name])


def load(phase: Phase, strategy: Any, path: Path | None, progress: Progress) -> Step:
    """The step, with its model and optimizer as they are at the checkpoint `path`, or at the start."""
    resolved, start, precision = phase.resolved, phase.start, phase.plan.placement.precision
    weights_at = path or phase.first_weights
    sharding = Sharding(strategy) if phase.plan.sharded else None
    model = Transformer(start.architecture, setup_for(resolved, phase.only_codes, sharding))
    # The centre decides how half-precision logits round, so a resumed run keeps the one that it began with.
    is_half = phase.plan.half_weights
    is_recentred = weights_at is not None and resolved.model.method == "full" and precision != "float32" and not is_half
    centre = model.softmax.centre_of(start.weights[model.softmax.name]) if is_recentred else None
    with strategies.scope(strategy):
        model.load(
            _weights(start, weights_at),
            compact=is_half or resolved.model.method == "lora",
            trained_type="bfloat16" if is_half else "float32",
        )
    if model.softmax.centre is not None and centre is not None:
        model.softmax.centre.value.assign(centre)

    step = step_for(model, phase.objective(model), strategy, resolved, progress)
    if weights_at:
        # Adapters are no weights of the model, and a vocabulary that is centred anew would round differently.
        held = _trained(step)
        both = checkpoint.tensors(weights_at, "weights").names & held.keys()
        exact = [name for name in held if ".lora_" in name or f"{name.removesuffix('_centre')}_centre" in both]
        _assign({name: held[name] for name in exact}, weights_at, "weights")
    if path:
        _assign(_optimizer_state(step), path, "optimizer")
    return step


def save(phase: Phase, step: Step, progress: Progress, is_chief: bool) -> None:
    """Tensor by tensor. The other workers only give the chief their shards."""

    def values(variables: Mapping[str, _Stored]) -> Iterator[tuple[str, np.ndarray]]:
        for name, variable in variables.items():
            value = variable.read()
            if not math.isfinite(value.min()) or not math.isfinite(value.max()):
                raise diverged(f"The weights of {name} are no longer finite", progress.step)
            yield name, value

    weights, optimizer = values(_trained(step)), values(_optimizer_state(step))
    if not is_chief:
        for _ in itertools.chain(weights, optimizer) if phase.plan.sharded else ():
            pass
        return
    updates, good_streak, loss_scale = (float(counter.numpy()) for counter in step.optimizer.counters)
    progress = dataclasses.replace(progress, updates=int(updates), good_streak=int(good_streak), loss_scale=loss_scale)
    phase.run.sync_metrics()
    model = dataclasses.replace(phase.start, history=phase.prepared.history(progress))
    description = {**folder.describe(model), "progress": dataclasses.asdict(progress)}
    path = checkpoint.path_of(phase.run.path, progress.step)
    checkpoint.write(path, itertools.chain(weights, phase.replaced_rows.items()), optimizer, description)
    phase.run.prune(phase.prepared.resolved.settings.keep_checkpoints, progress.best_step)
