import pytest
import tensorflow as tf

from ctrl_ft import api
from ctrl_ft.runtime import slurm, strategies
from ctrl_ft.settings import config
from tests.training.steps import CPU, GPU


def test_slurms_lists_of_hosts_are_spelled_out():
    spelled = "node9 node10 gpu08 gpu09 gpu10 gpu12 login r1n7-ib r2n7-ib"
    assert list(slurm.hosts("node[9-10],gpu[08-10,12],login,r[1-2]n[7]-ib")) == spelled.split()


def test_uneven_tasks_get_ports_of_their_own_and_another_job_gets_others(monkeypatch):
    step = {"STEP_NODELIST": "n[9-11]", "STEP_TASKS_PER_NODE": "1(x2),3", "NODEID": "2", "LOCALID": "1", "JOB_ID": "7"}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    addresses, index = slurm.cluster()
    assert [address.partition(":")[0] for address in addresses] == ["n9", "n10", "n11", "n11", "n11"]
    assert (len(set(addresses)), strategies.cluster_size(), index) == (5, 5, 3)
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    assert set(addresses).isdisjoint(slurm.cluster()[0])


def test_a_task_outside_its_cluster_is_refused(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": ["a:1"]}, "task": {"type": "worker", "index": 1}}')
    with pytest.raises(api.InputError, match="TF_CONFIG"):
        strategies.cluster_size()


@pytest.mark.parametrize(
    ("place", "all_reduce", "expected"), [(GPU, "auto", "NCCL"), (GPU, "ring", "RING"), (CPU, "auto", "RING")]
)
@pytest.mark.parametrize("strategy", ["multi_worker", "sharded"])
def test_a_cluster_of_gpus_asks_for_nccl(strategy, place, all_reduce, expected, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "{}")
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", lambda resolver, options: options)
    options = strategies.make_strategy(config.Train(strategy=strategy, all_reduce=all_reduce), place)
    assert options.implementation.name == expected
