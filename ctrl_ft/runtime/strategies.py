"""tf.distribute's strategies, and the workers of a cluster."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from ctrl_ft.messages.errors import InputError
from ctrl_ft.runtime import slurm
from ctrl_ft.runtime.placement import Placement
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.settings import config

_KEY_BASES = itertools.count(1000, 1000)


def cluster_size() -> int:
    """The number of workers that the environment describes."""
    try:
        if "TF_CONFIG" not in os.environ:
            return len(slurm.cluster()[0])
        described = json.loads(os.environ["TF_CONFIG"])
        cluster, task = described["cluster"], described["task"]
        if task["index"] not in range(len(cluster[task["type"]])):
            raise IndexError
        return sum(len(cluster.get(job, ())) for job in ("chief", "worker"))
    except (LookupError, TypeError, ValueError):
        raise InputError(
            "--strategy multi_worker needs to be started by Slurm's srun, or with TF_CONFIG set to the likes of "
            '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from None


def has_workers(settings: config.Train) -> bool:
    """A sharded run spans the workers of a cluster if it is started in one."""
    is_in_a_cluster = "TF_CONFIG" in os.environ or ("SLURM_STEP_NODELIST" in os.environ and len(slurm.cluster()[0]) > 1)
    return settings.strategy == "multi_worker" or (settings.strategy == "sharded" and is_in_a_cluster)


@contextlib.contextmanager
def scope(strategy: Any) -> Iterator[None]:
    """The strategy's scope, in which each worker keeps its own initial values.

    All read the same files. The chief's broadcast would take time, and fails for bfloat16 and int8.
    """
    tf, latest = import_tensorflow(), {}

    def remember(create: Callable[..., Any], **arguments: Any) -> Any:
        latest["initial_value"] = arguments["initial_value"]
        try:
            return create(**arguments)
        finally:
            latest.clear()

    def restore(create: Callable[..., Any], **arguments: Any) -> Any:
        return create(**arguments | latest)

    with tf.variable_creator_scope(restore), strategy.scope(), tf.variable_creator_scope(remember):
        yield


def make_strategy(settings: config.Train, placement: Placement) -> Any:
    distribute = import_tensorflow().distribute
    if settings.strategy == "single":
        return distribute.OneDeviceStrategy(placement.devices[0])
    if settings.all_reduce == "nccl" and placement.kind == "CPU":
        raise InputError("--all_reduce nccl needs GPUs. Pass --all_reduce ring.")
    nccl = placement.kind == "GPU" and settings.all_reduce != "ring"
    if not has_workers(settings):
        if nccl and settings.strategy == "sharded":
            # Only its default, the collective ops, has an all-gather. The others gather on the first device.
            # Every strategy numbers its collectives from this base, and a process cannot use a number twice.
            keyed = type("MirroredStrategy", (distribute.MirroredStrategy,), {"_collective_key_base": next(_KEY_BASES)})
            return keyed(placement.devices)
        reduction = distribute.NcclAllReduce() if nccl else distribute.ReductionToOneDevice()
        return distribute.MirroredStrategy(placement.devices, reduction)
    resolvers = distribute.cluster_resolver
    gpus = len(placement.devices) * (placement.kind == "GPU")
    if "TF_CONFIG" in os.environ:
        resolver = resolvers.TFConfigClusterResolver()
    else:
        addresses, index = slurm.cluster()
        spec = import_tensorflow().train.ClusterSpec({"worker": addresses})
        resolver = resolvers.SimpleClusterResolver(spec, "", "worker", index, "", {"GPU": gpus}, "grpc")
    # AUTO would take the ring over gRPC even on GPUs.
    implementation = distribute.experimental.CommunicationImplementation["NCCL" if nccl else "RING"]
    options = distribute.experimental.CommunicationOptions(implementation=implementation)
    return distribute.MultiWorkerMirroredStrategy(resolver, options)


class Workers:
    """The processes of a run, seen from one of them."""

    def __init__(self, strategy: Any) -> None:
        tf, local = import_tensorflow(), len(strategy.extended.worker_devices)
        ids = strategy.experimental_distribute_values_from_function(lambda context: context.replica_id_in_sync_group)
        self.index = int(strategy.experimental_local_results(ids)[0]) // local
        self.count = strategy.num_replicas_in_sync // local
        self.is_chief = strategy.extended.should_checkpoint
        self._sum = tf.function(
            lambda votes: strategy.reduce("sum", strategy.run(tf.identity, [votes]), axis=None), autograph=False
        )

    def any(self, *votes: bool) -> list[bool]:
        """For each question, whether any worker says yes. All must ask together."""
        if self.count == 1:
            return list(votes)
        return [bool(total) for total in self._sum(import_tensorflow().constant(list(map(float, votes)))).numpy()]

    def wait(self) -> None:
        """Until every worker has come this far."""
        self.any(True)

    @contextlib.contextmanager
    def chief_first(self) -> Iterator[None]:
        """The others do this block once the chief has done it."""
        if not self.is_chief:
            self.wait()
        yield
        if self.is_chief:
            self.wait()
