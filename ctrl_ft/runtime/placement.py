"""Choose devices, precision and a tf.distribute strategy from the flags."""

import contextlib
import json
import os
from dataclasses import dataclass
from typing import Any

from ctrl_ft.messages.errors import InputError
from ctrl_ft.runtime import machine
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.settings import config
from ctrl_ft.settings.options import parse_bytes


@dataclass(frozen=True)
class Placement:
    kind: str  # "CPU" or "GPU"
    devices: tuple[str, ...]
    label: str
    precision: str
    memory: int  # Bytes to plan with, on each device.

    def describe(self, count: int = 1) -> str:
        return f"Device: {f'{count} x ' * (count > 1)}{self.label}. Precision: {self.precision}."


def _chosen_gpus(settings: config.Hardware) -> list[int]:
    if settings.device == "cpu" or settings.cpu_replicas > 1:
        return []
    count = len(import_tensorflow().config.list_physical_devices("GPU"))
    if (settings.device == "gpu" or settings.gpus) and (missing := machine.missing_link()):
        raise InputError(f"A GPU was asked for, and there is none. {missing[1]} To do without, pass --device cpu.")
    chosen = sorted({int(index) for index in settings.gpus.split(",")}) if settings.gpus else list(range(count))
    if chosen and chosen[-1] >= count:
        raise InputError(f"--gpus {settings.gpus}: the GPUs here are numbered 0 to {count - 1}. See ctrl-ft devices.")
    return chosen


def place(settings: config.Hardware) -> Placement:
    """Configure TensorFlow's devices. That is possible only before their first use, so later calls keep what is set."""
    tf = import_tensorflow()
    limit = parse_bytes(settings.memory_limit) if settings.memory_limit else None
    chosen = _chosen_gpus(settings)
    gpus = [tf.config.list_physical_devices("GPU")[index] for index in chosen]
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(gpus, "GPU")
        for gpu in gpus:
            if limit:  # A limit and growth exclude each other.
                tf.config.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(limit >> 20)])
            else:
                tf.config.experimental.set_memory_growth(gpu, settings.memory_growth)
        if settings.cpu_replicas > 1:
            replicas = [tf.config.LogicalDeviceConfiguration()] * settings.cpu_replicas
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], replicas)

    visible = tf.config.get_visible_devices("GPU")
    cpus = tf.config.get_logical_device_configuration(tf.config.list_physical_devices("CPU")[0]) or [None]
    if not set(gpus) <= set(visible) or len(cpus) < settings.cpu_replicas:
        raise InputError("TensorFlow is already running here with other devices. Use a new process for these settings.")
    if gpus:
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        fast = machine.gpu_precisions(min(detail.get("compute_capability", (0, 0))[0] for detail in details))
        free = [gpu.free_bytes for index, gpu in enumerate(machine.visible_gpus()) if index in chosen]
        kind, devices = "GPU", [f"/GPU:{visible.index(gpu)}" for gpu in gpus]
        label = f"GPU ({details[0].get('device_name', 'unnamed')})"
        memory = min(free, default=0) or machine.free_host_bytes()
    else:
        fast = machine.cpu_precisions()
        kind, devices = "CPU", [f"/CPU:{index}" for index in range(settings.cpu_replicas)]
        label = "CPU" if settings.device == "cpu" or len(devices) > 1 else "CPU (no GPU: ctrl-ft devices says why)"
        memory = machine.free_host_bytes() // len(devices)
    precision = fast[0] if settings.precision == "auto" else settings.precision
    return Placement(kind, tuple(devices), label, precision, limit or memory)


def cluster_size() -> int:
    """The number of workers that the environment describes."""
    try:
        if "TF_CONFIG" not in os.environ:
            return int(os.environ["SLURM_STEP_NUM_TASKS"])
        described = json.loads(os.environ["TF_CONFIG"])
        described["cluster"][described["task"]["type"]][described["task"]["index"]]
        return sum(len(described["cluster"].get(job, ())) for job in ("chief", "worker"))
    except (LookupError, TypeError, ValueError):
        raise InputError(
            "--strategy multi_worker needs to be started by Slurm's srun, or with TF_CONFIG set to the likes of "
            '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from None


def make_strategy(settings: config.Train, placement: Placement) -> Any:
    distribute = import_tensorflow().distribute
    if settings.strategy == "single":
        return distribute.OneDeviceStrategy(placement.devices[0])
    if settings.all_reduce == "nccl" and placement.kind == "CPU":
        raise InputError("--all_reduce nccl needs GPUs. Pass --all_reduce ring.")
    if settings.strategy == "mirrored":
        nccl = placement.kind == "GPU" and settings.all_reduce != "ring"
        reduction = distribute.NcclAllReduce() if nccl else distribute.ReductionToOneDevice()
        return distribute.MirroredStrategy(placement.devices, reduction)
    resolvers = distribute.cluster_resolver
    gpus = len(placement.devices) * (placement.kind == "GPU")
    if "TF_CONFIG" in os.environ:
        resolver = resolvers.TFConfigClusterResolver()
    else:
        tasks_here = int(os.environ["SLURM_STEP_TASKS_PER_NODE"].split("(")[0].split(",")[0])
        resolver = resolvers.SlurmClusterResolver(
            gpus_per_node=gpus * tasks_here, gpus_per_task=gpus, auto_set_gpu=False
        )
    implementation = distribute.experimental.CommunicationImplementation[settings.all_reduce.upper()]
    options = distribute.experimental.CommunicationOptions(implementation=implementation)
    return distribute.MultiWorkerMirroredStrategy(resolver, options)
