"""A run's tensors and progress, into a checkpoint and back."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ctrl_ft.model import flash, kernels
from ctrl_ft.model.adapters import Lora
from ctrl_ft.model.layers import centre_of
from ctrl_ft.model.loss import Tile
from ctrl_ft.model.setup import Setup
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.planning.plan import Plan
from ctrl_ft.recovery.progress import Progress, diverged
from ctrl_ft.settings.quantization import Quantization
from ctrl_ft.settings.spec import RunSpec
from ctrl_ft.training.objectives import Distillation, NextToken
from ctrl_ft.training.optimizer import Optimizer
from ctrl_ft.training.prepare import Prepared, Teacher
from ctrl_ft.training.step import Step
from ctrl_ft.weights import checkpoint, folder
from ctrl_ft.weights.pretrained import Weights


def setup_for(spec: RunSpec, plan: Plan, only_codes: bool = False) -> Setup:
    """Distilling trains `only_codes`, of a model whose adapters are merged."""
    has_adapters = spec.model.method == "lora" and not only_codes
    return Setup(
        precision=plan.placement.precision,
        dropout=0.0 if only_codes else spec.model.dropout,
        quantization=Quantization(spec.model.quantize),
        lora=Lora(spec.model.lora_rank, spec.data.seed) if has_adapters else None,
        only_codes=only_codes,
        kernel=flash.attend if plan.flash_attention else kernels.plain,
        recompute=plan.recompute,
        keep_products=plan.keep_products,
    )


def step_for(
    model: Transformer, strategy: Any, spec: RunSpec, plan: Plan, progress: Progress, teacher: Teacher | None = None
) -> Step:
    weights = {variable.name: variable.value for variable in model.trainable_variables}
    with strategy.scope():
        optimizer = Optimizer(weights, spec.optimization, spec.data.seed, progress, model.precision == "float16")
    tile = Tile(plan.loss_chunk, plan.vocabulary_slice)
    objective = Distillation(model, teacher, tile) if teacher else NextToken(model.softmax, tile)
    return Step(model, objective, optimizer, strategy, spec.data, plan)


def _centres(model: Transformer) -> dict[str, tf.Variable]:
    """bfloat16 embeddings are stored minus their mean, so save the mean too."""
    tables = (table for table in (model.embedding, model.softmax) if table.trainable and table.holds_centred)
    return {table.centre.name: table.centre.value for table in tables if table.centre is not None}


def _optimizer_state(step: Step) -> dict[str, tf.Variable]:
    state = step.optimizer.state
    return {f"{name}.{index}": slot for name in state for index, slot in enumerate(tf.nest.flatten(state[name]))}


def _weights(prepared: Prepared, path: Path | None) -> Weights:
    start = prepared.start
    if path is None:
        return start.weights
    saved = checkpoint.tensors(path, "weights")
    names, shapes = saved.names, start.architecture.shapes()
    return Weights(
        str(path), shapes, lambda name: checkpoint.trained_weight(saved, name) if name in names else start.weights[name]
    )


def load(prepared: Prepared, strategy: Any, path: Path | None, progress: Progress) -> Step:
    """The step, with its model and optimizer as they are at the checkpoint `path`, or at the start."""
    spec, start, precision = prepared.spec, prepared.start, prepared.plan.placement.precision
    model = Transformer(start.architecture, setup_for(spec, prepared.plan, only_codes=bool(prepared.teacher)))
    # The centre decides how half-precision logits round, so a resumed run keeps the one that it began with.
    is_half = prepared.plan.half_weights
    is_recentred = path is not None and spec.model.method == "full" and precision != "float32" and not is_half
    centre = centre_of(start.weights[model.softmax.name]) if is_recentred else None
    with strategy.scope():
        model.load(
            _weights(prepared, path),
            compact=is_half or spec.model.method == "lora",
            trained_type="bfloat16" if is_half else "float32",
        )
    if model.softmax.centre is not None and centre is not None:
        model.softmax.centre.value.assign(centre)

    step, centres = step_for(model, strategy, spec, prepared.plan, progress, prepared.teacher), _centres(model)
    if path:
        # Adapters are no weights of the model, and a vocabulary that is centred anew would round differently.
        stored, held = checkpoint.tensors(path, "weights").names, step.weights | centres
        exact = {name: held[name] for name in held if ".lora_" in name or f"{name}_centre" in stored & held.keys()}
        exact |= {name: centres[name] for name in stored & centres.keys()}
        for stem, variables in (("weights", exact), ("optimizer", _optimizer_state(step))):
            saved = checkpoint.tensors(path, stem)
            for name, variable in variables.items():
                variable.assign(saved[name])
    return step


def save(prepared: Prepared, step: Step, progress: Progress) -> None:
    def values(variables: Mapping[str, tf.Variable]) -> Iterator[tuple[str, np.ndarray]]:
        for name, variable in variables.items():
            bits = tf.bitcast(variable, tf.int16 if variable.dtype.size == 2 else tf.int32)  # Buffers know no bfloat16.
            value = np.asarray(memoryview(bits)).view(variable.dtype.as_numpy_dtype)  # numpy() would copy.
            if not math.isfinite(value.min()) or not math.isfinite(value.max()):
                raise diverged(f"The weights of {name} are no longer finite", progress.step)
            yield name, value

    updates, good_streak, loss_scale = (float(counter.numpy()) for counter in step.optimizer.counters)
    progress = dataclasses.replace(progress, updates=int(updates), good_streak=int(good_streak), loss_scale=loss_scale)
    prepared.run.sync_metrics()
    model = dataclasses.replace(prepared.start, history=prepared.history(progress))
    description = {**folder.describe(model), "progress": dataclasses.asdict(progress)}
    path = checkpoint.path_of(prepared.run.path, progress.step)
    frozen = prepared.fresh_rows if prepared.spec.model.method == "lora" else {}  # They are not in the base.
    checkpoint.write(
        path,
        itertools.chain(values(step.weights | _centres(step.model)), frozen.items()),
        values(_optimizer_state(step)),
        description,
    )
    prepared.run.prune(prepared.settings.keep_checkpoints, progress.best_step)
