"""tf.distribute's strategies, and the workers of a cluster."""

import contextlib
import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.runtime import slurm
from ctrl_ft.runtime.placement import Placement
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.settings import config

# Every strategy numbers its collectives from a base, and a process cannot use a number twice.
_KEY_BASES = itertools.count(1000, 1000)


def cluster_size() -> int:
    """The number of workers that TF_CONFIG describes, or else Slurm. Raises `InputError` if neither does."""
    try:
        if "TF_CONFIG" not in os.environ:
            return len(slurm.cluster()[0])
        described = json.loads(os.environ["TF_CONFIG"])
        cluster = described["cluster"]
        task = described["task"]
        if task["index"] not in range(len(cluster[task["type"]])):
            raise IndexError
        return sum(len(cluster.get(job, ())) for job in ("chief", "worker"))
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"{flag('strategy', 'multi_worker')} needs to be started by Slurm's srun, or with TF_CONFIG set to the "
            "likes of "
            '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from None


def _is_in_a_cluster() -> bool:
    if "TF_CONFIG" in os.environ:
        return True
    return "SLURM_STEP_NODELIST" in os.environ and len(slurm.cluster()[0]) > 1


def has_workers(settings: config.Train) -> bool:
    """Whether a run spans several processes: it is `multi_worker`, or it is `sharded` and was started in a cluster."""
    is_in_a_cluster = _is_in_a_cluster()
    return settings.strategy == "multi_worker" or (settings.strategy == "sharded" and is_in_a_cluster)


@contextlib.contextmanager
def scope(strategy: Any) -> Iterator[None]:
    """Enter the strategy's scope, but let each worker initialize new variables itself, and not from the chief.

    All workers read the same files. The chief's broadcast would take time, and fails for bfloat16 and int8.
    """
    tf = import_tensorflow()
    latest = {}  # The initial value of the variable that is being created, before the strategy replaces it.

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


def _mirrored(devices: tuple[str, ...], nccl: bool, is_sharded: bool) -> Any:
    distribute = import_tensorflow().distribute
    if nccl and is_sharded:
        # Only its default, the collective ops, has an all-gather. The others gather on the first device.
        keyed = type("MirroredStrategy", (distribute.MirroredStrategy,), {"_collective_key_base": next(_KEY_BASES)})
        return keyed(devices)
    reduction = distribute.NcclAllReduce() if nccl else distribute.ReductionToOneDevice()
    return distribute.MirroredStrategy(devices, reduction)


def _cluster_resolver(placement: Placement) -> Any:
    tf = import_tensorflow()
    resolvers = tf.distribute.cluster_resolver
    if "TF_CONFIG" in os.environ:
        return resolvers.TFConfigClusterResolver()
    addresses, index = slurm.cluster()
    spec = tf.train.ClusterSpec({"worker": addresses})
    gpus = len(placement.devices) if placement.kind == "GPU" else 0
    return resolvers.SimpleClusterResolver(spec, "", "worker", index, "", {"GPU": gpus}, "grpc")


def _multi_worker(placement: Placement, nccl: bool) -> Any:
    distribute = import_tensorflow().distribute
    resolver = _cluster_resolver(placement)
    # AUTO would take the ring over gRPC even on GPUs.
    implementation = distribute.experimental.CommunicationImplementation["NCCL" if nccl else "RING"]
    options = distribute.experimental.CommunicationOptions(implementation=implementation)
    return distribute.MultiWorkerMirroredStrategy(resolver, options)


def make_strategy(settings: config.Train, placement: Placement) -> Any:
    """Create the tf.distribute strategy that the settings ask for, on the placement's devices."""
    if settings.strategy == "single":
        return import_tensorflow().distribute.OneDeviceStrategy(placement.devices[0])
    if settings.all_reduce == "nccl" and placement.kind == "CPU":
        raise InputError(f"{flag('all_reduce', 'nccl')} needs GPUs. Pass {flag('all_reduce', 'ring')}.")
    nccl = placement.kind == "GPU" and settings.all_reduce != "ring"
    if has_workers(settings):
        return _multi_worker(placement, nccl)
    return _mirrored(placement.devices, nccl, is_sharded=settings.strategy == "sharded")


class Workers:
    """The processes of a run, seen from one of them: its index, their count, and ways to agree and to wait."""

    def __init__(self, strategy: Any) -> None:
        tf = import_tensorflow()
        local_replicas = len(strategy.extended.worker_devices)
        ids = strategy.experimental_distribute_values_from_function(lambda context: context.replica_id_in_sync_group)
        self.index = int(strategy.experimental_local_results(ids)[0]) // local_replicas
        self.count = strategy.num_replicas_in_sync // local_replicas
        self.is_chief = strategy.extended.should_checkpoint
        self._sum = tf.function(
            lambda votes: strategy.reduce("sum", strategy.run(tf.identity, [votes]), axis=None), autograph=False
        )

    def any(self, *votes: bool) -> list[bool]:
        """For each argument, whether it is true on any worker. All workers must call this together."""
        if self.count == 1:
            return list(votes)
        own = import_tensorflow().constant([float(vote) for vote in votes])
        return [bool(total) for total in self._sum(own).numpy()]

    def wait(self) -> None:
        """Block until every worker has reached this call."""
        self.any(True)

    @contextlib.contextmanager
    def chief_first(self) -> Iterator[None]:
        """Run the block on the chief first, and on the other workers once the chief has finished it."""
        if not self.is_chief:
            self.wait()
        yield
        if self.is_chief:
            self.wait()
