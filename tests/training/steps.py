"""The training step by itself, on rows and a plan that a test makes up."""

import dataclasses

import numpy as np
import tensorflow as tf

from ctrl_ft.data.windows.window import Batch
from ctrl_ft.model.loss import Tile
from ctrl_ft.planning.plan import Plan
from ctrl_ft.recovery.progress import Progress
from ctrl_ft.runtime.placement import Placement
from ctrl_ft.training.objectives import NextToken
from ctrl_ft.training.state import step_for
from ctrl_ft.training.step import StepMetrics
from tests.support import resolved_run

LENGTH = 12
CLASSES = np.arange(257, dtype=np.int32) % 7
CPU = Placement("CPU", ("/CPU:0",), "CPU", "float32", 10**10)
GPU = dataclasses.replace(CPU, kind="GPU")  # A GPU's plans, run on the CPU.
PLAN = Plan(
    placement=CPU,
    replicas=1,
    optimizer="adamw",
    half_weights=False,
    half_gradients=False,
    micro_batch_size=5,
    recompute=False,
    keep_products=False,
    by_block=False,
    loss_chunk=1000,
    vocabulary_slice=1000,
    flash_attention=False,
)


def random_rows(count, seed=0):
    """Each packs several documents, and has targets that count for nothing, for less and for more.

    A third of its targets are withheld.
    """
    rng = np.random.default_rng(seed)
    return [
        Batch(
            np.int32([257 + row, *rng.integers(263, size=LENGTH - 1)]),
            np.arange(LENGTH, dtype=np.int32) % (5 + row),
            np.minimum((np.arange(LENGTH, dtype=np.int32) // (5 + row) + 1) * (5 + row), LENGTH),
            rng.integers(257, size=LENGTH, dtype=np.int32),
            rng.choice(np.float32([0, 0.5, 1, 2]), LENGTH),
            np.arange(LENGTH) % 3 == row % 3,
            np.array(row, np.uint32),
        )
        for row in range(count)
    ]


def step_of(model, strategy=None, progress=None, options=None, objective=None, skips=False, **plan):
    strategy = strategy or tf.distribute.OneDeviceStrategy("/CPU:0")
    plan = dataclasses.replace(PLAN, **plan)
    resolved = resolved_run(plan, **{"batch_size": 5, "sequence_len": LENGTH} | (options or {}))
    tile = Tile(plan.loss_chunk, plan.vocabulary_slice, skips)
    objective = objective or NextToken(model.softmax, tile, np.resize(CLASSES, model.architecture.vocabulary))
    return step_for(model, objective, strategy, resolved, progress or Progress())


def take(step, rows, rate=0.0, code_rate=0.0):
    return StepMetrics(*step(step.feeder.send(rows, rate, code_rate)).numpy().tolist())


def first_gradients(step):
    """After one step without clipping, AdamW's running mean is a tenth of the gradient."""
    return {
        name: 10 * np.concatenate([mean.numpy() for mean, _ in bands]) for name, bands in step.optimizer.state.items()
    }
