"""Every plan computes the same step. tests/oracle/test_training.py holds that step against PyTorch."""

import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft.recovery.progress import Progress
from ctrl_ft.runtime.graphs import writing
from ctrl_ft.training import in_place
from tests.support import OTHER_TRAITS, built, log_softmax, random_model, reference_logits
from tests.training.steps import CLASSES, GPU, first_gradients, random_rows, step_of, take

UNCLIPPED = {"clip_norm": 0}
BY_BLOCK = {"recompute": True, "by_block": True}
TILED = {"micro_batch_size": 2, "loss_chunk": 7, "vocabulary_slice": 100}
SETUPS = {
    "gpt2": ({}, {"method": "full"}),
    "ctrl": ({"family": "ctrl"}, {"method": "full"}),
    "lora": (OTHER_TRAITS, {"method": "lora", "int8": True}),
}


def gradients(setup, **plan):
    traits, how = SETUPS[setup]
    recomputing = {name: plan.get(name, False) for name in ("recompute", "keep_products")}
    model = built(random_model(**traits), dropout=0.2, **how, **recomputing)
    for variable in model.trainable_variables:
        if variable.name.endswith("lora_b"):  # At zero, it would hide the gradient of lora_a.
            variable.assign(np.random.default_rng(0).normal(0, 0.1, variable.shape))
    step = step_of(model, options=UNCLIPPED, **plan)
    return take(step, random_rows(5)), first_gradients(step)


@pytest.fixture(scope="module")
def plain():
    return {setup: gradients(setup) for setup in SETUPS}


@pytest.mark.parametrize(
    ("setup", "plan", "tolerance"),
    [
        ("gpt2", TILED, 1e-4),
        ("ctrl", TILED | BY_BLOCK | {"skips": True}, 1e-4),
        ("gpt2", BY_BLOCK | {"keep_products": True, "placement": GPU}, 1e-4),
        ("ctrl", {"recompute": True, "keep_products": True, "placement": GPU}, 1e-4),
        ("lora", TILED | BY_BLOCK | {"keep_products": True}, 1e-4),
        ("ctrl", TILED | BY_BLOCK | {"half_gradients": True}, 2e-2),
    ],
)
def test_tiles_micro_batches_and_recomputation_give_the_same_gradients(plain, setup, plan, tolerance):
    (figures, found), (expected_figures, expected) = gradients(setup, **plan), plain[setup]
    assert figures == pytest.approx(expected_figures, rel=tolerance)
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert np.abs(found[name] - gradient).max() < tolerance * np.abs(gradient).max(), name


def test_lora_trains_adapters_and_codes_alone(plain):
    assert {name.rpartition(".")[2] for name in plain["lora"][1]} == {"code_embedding", "lora_a", "lora_b"}


def test_each_gradient_is_the_slope_of_a_plain_implementations_loss():
    source, rows = random_model(layers=1, **OTHER_TRAITS), random_rows(2)
    step = step_of(built(source, method="full"), options=UNCLIPPED)
    tokens = take(step, rows).tokens

    def loss():
        total = 0
        for row in rows:
            for part in np.split(np.arange(len(row.ids)), np.flatnonzero(row.positions == 0)[1:]):
                probabilities = np.exp(log_softmax(reference_logits(source, row.ids[part])))
                for each, at in zip(probabilities, part, strict=True):
                    right = CLASSES[row.targets[at]] == CLASSES if row.withheld[at] else row.targets[at]
                    total -= np.log(each[right].sum()) * row.weights[at]
        return total / tokens

    for name, gradient in first_gradients(step).items():
        weight, norm = source.weights[name], np.linalg.norm(gradient)
        weight += 1e-3 * gradient / norm
        ahead = loss()
        weight -= 2e-3 * gradient / norm
        assert (ahead - loss()) / 2e-3 == pytest.approx(norm, rel=2e-3), name
        weight += 1e-3 * gradient / norm


def test_a_step_is_the_same_whichever_token_of_its_class_a_withheld_target_is():
    def after(rows):
        step = step_of(built(random_model(layers=1), method="full"), options=UNCLIPPED, **TILED)
        return take(step, rows), first_gradients(step)

    rows = random_rows(5)
    others = [row._replace(targets=np.where(row.withheld, row.targets % 7, row.targets)) for row in rows]
    np.testing.assert_equal(after(others), after(rows))


def values(strategy, variables):
    return [part.numpy().tolist() for each in variables for part in strategy.experimental_local_results(each)]


def test_float16_overflow_on_one_replica_skips_the_step_on_all_and_the_scale_grows_back():
    strategy, rows = tf.distribute.MirroredStrategy(["/CPU:0", "/CPU:1"]), random_rows(2)
    with strategy.scope():
        model = built(random_model(layers=1), "float16", "full")
    step = step_of(model, strategy, Progress(loss_scale=8), {"batch_size": 2}, replicas=2, micro_batch_size=1)
    held = tf.nest.flatten([step.weights, step.optimizer.state])
    before = values(strategy, held)

    figures = take(step, [rows[0], rows[1]._replace(weights=rows[1].weights * 1e6)], 0.1, 0.1)
    assert np.isfinite(figures.loss)
    assert not np.isfinite(figures.gradient_norm)
    assert values(strategy, held) == before
    assert values(strategy, step.optimizer.counters) == [0, 0, 0, 0, 4, 4]

    step.optimizer.counters.good_streak.assign(498)
    assert [take(step, rows, 0.1, 0.1).loss_scale for _ in range(3)] == [4, 4, 8]
    after = values(strategy, held)
    assert after[::2] == after[1::2] != before[::2]


def test_variables_that_a_failed_call_could_write_are_never_touched_again():
    written, other = tf.Variable([1.0]), tf.Variable([1.0])
    with pytest.raises(tf.errors.ResourceExhaustedError), writing([written]):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM")
    in_place.release(tf.distribute.get_strategy(), [written, other])
    assert (written.numpy().size, other.numpy().size) == (1, 0)
