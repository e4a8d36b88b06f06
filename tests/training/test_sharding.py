"""A sharded run is the same run. test_equivalence.py holds its losses on 2, 3 and 4 devices."""

import dataclasses
import shutil

import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft import api
from ctrl_ft.runtime import placement, strategies
from ctrl_ft.runtime.sharding import Sharding
from ctrl_ft.training.step import Step
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.opening import open_model
from tests.support import TINY, metrics, wait_until
from tests.training.steps import GPU
from tests.training.test_equivalence import assert_same_losses, two_workers

SHARDED = {"strategy": "sharded", "cpu_replicas": 2}


@pytest.fixture(scope="module")
def options(table):
    return TINY | {"input": table, "steps": 8, "batch_size": 6, "checkpoint_every": 4, "validate_every": 8}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_a_matrix_is_cut_into_equal_shards_and_read_back_whole(dtype):
    strategy = tf.distribute.MirroredStrategy(["/CPU:0", "/CPU:1", "/CPU:2"], tf.distribute.ReductionToOneDevice())
    sharding, whole = Sharding(strategy), (np.arange(5 * 22).reshape(5, 22) - 50).astype(dtype)
    with strategies.scope(strategy):
        variable = sharding.hold("kernel", whole, trainable=False).value
    assert np.array_equal(strategy.experimental_local_results(variable)[1], whole[:, 8:16])
    assert np.array_equal(sharding.read(variable, 22), whole)


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe",
    [
        {"optimizer": "adafactor", "half_weights": True},
        {"method": "lora", "quantize": "int4", "family": "llama", "distill_steps": 3},
    ],
    ids=str,
)
def test_other_recipes_shard_and_resume_on_another_number_of_devices(options, recipe, tmp_path):
    plain = api.train(**options | recipe, output=tmp_path / "plain")
    run = api.train(**options | recipe | SHARDED, output=tmp_path / "run")
    shutil.rmtree(run / "model")
    shutil.rmtree(checkpoint.path_of(run, 8))
    api.train(**options | recipe | SHARDED | {"cpu_replicas": 3}, output=run)
    assert_same_losses(run, plain, 2e-3 if "half_weights" in recipe else 1e-4)
    found, expected = (open_model(str(each)).weights["code_embedding"] for each in (run, plain))
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.slow
def test_the_collectives_that_cards_shard_with_give_the_same_losses(options, tmp_path, monkeypatch):
    plain = api.train(**options, output=tmp_path / "plain")
    monkeypatch.setattr(placement, "place", lambda settings: dataclasses.replace(GPU, devices=("/CPU:0", "/CPU:1")))
    assert_same_losses(api.train(**options | SHARDED, output=tmp_path / "run"), plain)


@pytest.mark.slow
def test_each_device_holds_its_share_of_weights_gradients_and_state_as_planned(options, tmp_path, monkeypatch):
    held, release, large = {}, Step.release, options | {"width": 128, "steps": 1, "family": "llama"}

    def counting(step):
        groups = step.weights.values(), step._accumulators.totals.values(), step.optimizer.variables
        for part, group in zip(("weights", "gradients", "optimizer"), groups, strict=True):
            held[part] = sum(4 * variable.shape.num_elements() for variable in group)
        release(step)

    monkeypatch.setattr(Step, "release", counting)
    api.train(**large, strategy="sharded", cpu_replicas=4, output=tmp_path / "run")
    whole, planned = api.plan(**large)["parts"], api.plan(**large, strategy="sharded", cpu_replicas=4)["parts"]
    for part, size in held.items():
        assert size == pytest.approx(whole[part] / 4, rel=0.05)
        assert size == pytest.approx(planned[part], rel=0.05)


@pytest.mark.slow
def test_two_workers_shard_and_their_killed_run_resumes_on_one_device(options, tmp_path):
    options = options | {"steps": 30, "validate_every": 2, "checkpoint_every": 2, "half_gradients": False}
    plain, run = api.train(**options, output=tmp_path / "plain"), tmp_path / "run"
    with two_workers(options | {"output": run}, strategy="sharded") as (chief, _):
        wait_until(lambda: len(metrics(run)) > 4 or chief.poll() is not None)
        assert chief.poll() is None, chief.communicate()[1]
    assert 0 < checkpoint.steps_in(run)[-1] < 30
    assert_same_losses(api.train(**options, output=run), plain)


@pytest.mark.variant
def test_two_workers_tune_and_distil_a_quantized_base_in_half_precision(options, tmp_path):
    options = options | {"method": "lora", "quantize": "int8", "precision": "bfloat16", "distill_steps": 2}
    plain, run = api.train(**options, output=tmp_path / "plain"), tmp_path / "run"
    with two_workers(options | {"output": run}, strategy="sharded") as workers:
        logs = [worker.communicate(timeout=180)[1] for worker in workers]
        assert [worker.returncode for worker in workers] == [0, 0], logs
    assert_same_losses(run, plain, 2e-2)
    assert open_model(str(run)).codes.distilled
