"""One list of losses holds for every way of running the same steps."""

import contextlib
import json
import os
import shutil
import socket
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft import api
from ctrl_ft.training.step import Step
from ctrl_ft.weights import checkpoint
from tests.support import TINY, metrics, start, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def options(table):
    return TINY | {
        "input": table,
        "steps": 20,
        "batch_size": 6,
        "dropout": 0.1,
        "checkpoint_every": 10,
        "validate_every": 20,
    }


@pytest.fixture(scope="module")
def plain(options, tmp_path_factory):
    run = api.train(**options, output=tmp_path_factory.mktemp("plain") / "run")
    assert len(set(metrics(run))) == 20
    return run


def assert_same_losses(run, plain, tolerance=1e-4):
    for key in ("loss", "validation_loss"):
        np.testing.assert_allclose(metrics(run, key), metrics(plain, key), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("change", "tolerance"),
    [
        pytest.param({"strategy": "mirrored", "cpu_replicas": 4}, 1e-4, marks=pytest.mark.variant),
        ({"micro_batch_size": 4}, 1e-4),
        ({"strategy": "mirrored", "cpu_replicas": 2, "micro_batch_size": 2, "recompute": True}, 1e-4),
        ({"strategy": "mirrored", "cpu_replicas": 2, "precision": "float16"}, 5e-3),
        ({"strategy": "mirrored", "cpu_replicas": 2, "precision": "bfloat16", "all_reduce": "ring"}, 2e-2),
        pytest.param({"strategy": "sharded", "cpu_replicas": 2}, 1e-4, marks=pytest.mark.variant),
        ({"strategy": "sharded", "cpu_replicas": 4, "micro_batch_size": 1}, 1e-4),
        ({"strategy": "sharded", "cpu_replicas": 3, "precision": "float16"}, 5e-3),
    ],
    ids=str,
)
def test_devices_and_micro_batches_change_nothing(options, plain, change, tolerance, tmp_path):
    assert_same_losses(api.train(**options | change, output=tmp_path / "run"), plain, tolerance)


def test_two_devices_and_their_checkpoint_resumed_on_one(options, plain, tmp_path, capsys):
    run = api.train(**options, strategy="mirrored", cpu_replicas=2, output=tmp_path / "run")
    assert_same_losses(run, plain)
    shutil.rmtree(run / "model")
    shutil.rmtree(checkpoint.path_of(run, 20))
    assert_same_losses(api.train(**options, output=run), plain)
    assert "Resuming from step 10" in capsys.readouterr().err


@pytest.mark.parametrize(
    "error",
    [
        tf.errors.ResourceExhaustedError(None, None, "OOM"),
        tf.errors.InternalError(None, None, "Dst tensor is not initialized."),
    ],
    ids=["exhausted", "internal"],
)
def test_running_out_of_memory_shrinks_the_micro_batch_and_keeps_the_batch(
    options, plain, error, tmp_path, monkeypatch
):
    call, taken = Step.__call__, []

    def on_a_small_gpu(step, feed):
        """It fails in the middle of the run, and leaves the weights unusable."""
        taken.append(step._plan.micro_batch_size)
        if len(taken) == 13:
            for weight in step.weights.values():
                weight.assign(weight * np.nan)
            raise error
        return call(step, feed)

    monkeypatch.setattr(Step, "__call__", on_a_small_gpu)
    assert_same_losses(api.train(**options, output=tmp_path / "run"), plain)
    assert taken == [6] * 13 + [3] * 10


def test_a_failure_in_nccl_names_the_way_round_it(options, tmp_path, monkeypatch):
    failure = tf.errors.UnknownError(None, None, "NCCL: unhandled system error. Set NCCL_DEBUG=WARN for detail.")
    monkeypatch.setattr(Step, "__call__", mock.Mock(side_effect=failure))
    with pytest.raises(api.Error, match="all_reduce='ring'"):
        api.train(**options, strategy="mirrored", cpu_replicas=2, output=tmp_path / "run")


@contextlib.contextmanager
def two_workers(options, under_slurm=False, strategy="multi_worker"):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{held.getsockname()[1]}" for held in (first, second)]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in (0, 1)]
    step = {"SLURM_STEP_NODELIST": "127.0.0.1", "SLURM_STEP_TASKS_PER_NODE": "2", "SLURM_JOB_ID": str(os.getpid())}
    envs = [step | {"SLURM_PROCID": str(i)} if under_slurm else {"TF_CONFIG": configs[i]} for i in (0, 1)]
    workers = [start("train", options | {"strategy": strategy}, env) for env in envs]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


def test_two_workers_give_the_same_losses_and_outlive_a_killed_one(options, plain, tmp_path):
    run = tmp_path / "run"
    options = options | {"output": run, "checkpoint_every": 1}
    with two_workers(options) as (chief, other):
        wait_until(lambda: checkpoint.steps_in(run) or chief.poll() is not None)
        other.kill()
        assert "Lost contact with another worker" in chief.communicate(timeout=120)[1]
        assert chief.returncode == 1
    with two_workers(options, under_slurm=True) as workers:
        logs = [worker.communicate(timeout=180)[1] for worker in workers]
        assert [worker.returncode for worker in workers] == [0, 0], logs
    assert all("Resuming from step" in log for log in logs)
    assert_same_losses(run, plain)
