import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft.data.windows import Batch, stack
from ctrl_ft.model import loss
from ctrl_ft.model.layers import Setup
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.settings import config
from ctrl_ft.training.planner import Plan
from ctrl_ft.training.step import Step
from tests.support import random_model

LENGTH = 12
PLAN = Plan("adamw", micro_batch_size=2, recompute=False, half_gradients=False, loss_chunk=7)


def random_rows(count):
    rng = np.random.default_rng(0)
    return [
        Batch(
            rng.integers(263, size=LENGTH, dtype=np.int32),
            np.arange(LENGTH, dtype=np.int32) % (5 + row),
            rng.integers(257, size=LENGTH, dtype=np.int32),
            (rng.random(LENGTH) < 0.7).astype(np.float32),
            np.array(row, np.uint32),
        )
        for row in range(count)
    ]


@pytest.mark.parametrize(
    ("family", "setup", "plan", "tolerance"),
    [
        ("gpt2", {"method": "full"}, {}, 1e-4),
        ("ctrl", {"method": "full"}, {"recompute": True, "loss_chunk": 100}, 1e-4),
        ("gpt2", {"method": "full"}, {"recompute": True, "keep_products": True}, 1e-4),
        ("ctrl", {"method": "lora", "lora_rank": 2, "int8": True}, {"recompute": True, "keep_products": True}, 1e-4),
        ("ctrl", {"method": "full"}, {"recompute": True, "half_gradients": True}, 2e-2),
    ],
)
def test_chunks_micro_batches_and_recomputation_give_the_plain_gradients(family, setup, plan, tolerance, monkeypatch):
    monkeypatch.setattr(loss, "VOCABULARY_SLICE", 100)
    source, rows = random_model(family), random_rows(5)
    model = Transformer(source.architecture, Setup(source.weights, dropout=0.2, **setup))
    for variable in model.trainable_variables:
        if variable.name.endswith("lora_b"):  # At zero, it would hide the gradient of lora_a.
            variable.assign(np.random.default_rng(0).normal(0, 0.1, variable.shape))
    step = Step(model, tf.distribute.OneDeviceStrategy("/CPU:0"), config.Train(), dataclasses.replace(PLAN, **plan))
    step.accumulate(rows, scale=0.5)
    sums = step.reduce()

    batch = Batch(*map(tf.constant, stack(rows, len(rows), LENGTH)))
    with tf.GradientTape() as tape:
        hidden = model(batch.ids, batch.positions, seeds=batch.seeds)[0]
        logits = model.embedding.logits(tf.reshape(hidden, [-1, 32]))
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.reshape(batch.targets, [-1]), logits)
        total = tf.reduce_sum(losses * tf.reshape(batch.weights, [-1]))
    expected = {name: 0.5 * tf.convert_to_tensor(g).numpy() for name, g in tape.gradient(total, step.weights).items()}

    assert sums.loss == pytest.approx(float(total), rel=1e-5)
    assert sums.tokens == batch.weights.numpy().sum()
    assert sums.squared_norm == pytest.approx(sum((g**2).sum() for g in expected.values()), rel=tolerance)
    for name, gradient in expected.items():
        assert np.abs(step.sums[name].numpy() - gradient).max() < tolerance * np.abs(gradient).max(), name
    if setup["method"] == "lora":
        assert all(name == "code_embedding" or ".lora_" in name for name in step.state)


def test_float16_overflow_on_one_replica_reaches_all_of_them():
    source, rows = random_model(layers=1), random_rows(2)
    strategy = tf.distribute.MirroredStrategy(["/CPU:0", "/CPU:1"])
    with strategy.scope():
        model = Transformer(source.architecture, Setup(source.weights, "float16", "full"))
    step = Step(model, strategy, config.Train(), dataclasses.replace(PLAN, micro_batch_size=1))

    def finite_on_each():
        return [bool(np.isfinite(part).all()) for part in strategy.experimental_local_results(step.sums["embedding"])]

    step.accumulate([rows[0]._replace(weights=rows[0].weights * 1e-6), rows[1]], scale=1e6)
    assert finite_on_each() == [True, False]
    assert not np.isfinite(step.reduce().squared_norm)
    assert finite_on_each() == [False, False]
    step.discard()
    step.accumulate(rows, scale=1.0)
    assert np.isfinite(step.reduce().squared_norm)
