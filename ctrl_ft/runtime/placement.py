"""Choose devices and precision from the flags."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

from ctrl_ft.messages.errors import InputError
from ctrl_ft.runtime import gpus, machine, process
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.settings import config
from ctrl_ft.settings.options import parse_bytes

# What the driver counts for a process besides TensorFlow's tensors: CUDA's context, its libraries and compiled code.
CUDA_BYTES = 750_000_000
# Trying Triton's kernels against cuBLAS's, and cuBLAS's against each other, would be most of the time to start.
_QUICK_START = {"xla_gpu_enable_triton_gemm": "false", "xla_gpu_autotune_level": "0"}
_ALREADY_RUNNING = "TensorFlow is already running here with other devices. Use a new process for these settings."
_UNKNOWN_MEMORY = "This GPU does not say how much memory it has, so the plan takes the host's. Pass --memory_limit."


@dataclass(frozen=True)
class Placement:
    kind: str  # "CPU" or "GPU"
    devices: tuple[str, ...]
    label: str
    precision: str
    memory: int  # Bytes to plan with, on each device.
    has_flash_attention: bool = False
    warnings: tuple[str, ...] = ()  # For a run that is planned on it.

    def describe(self, count: int = 1) -> str:
        devices = f"{count} x {self.label}" if count > 1 else self.label
        return f"Device: {devices}. Precision: {self.precision}."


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


def _compile_quickly() -> None:
    """XLA reads its flags when it first compiles. One that the user has set stays as it is."""
    given = os.environ.get("XLA_FLAGS", "")
    ours = [f"--{name}={value}" for name, value in _QUICK_START.items() if name not in given]
    os.environ["XLA_FLAGS"] = " ".join([given, *ours]).strip()


def _configure(settings: config.Hardware, cards: list[Any], limit: int | None) -> None:
    """That is possible only before the devices' first use, so later calls keep what is set."""
    tf = import_tensorflow()
    if cards and limit and limit <= CUDA_BYTES:
        raise InputError(f"CUDA itself takes {CUDA_BYTES / 1e9:.2f} GB of a GPU. Pass a higher --memory_limit.")
    if cards:
        _compile_quickly()
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(cards, "GPU")
        for card in cards:
            if limit:  # A limit and growth exclude each other.
                share = tf.config.LogicalDeviceConfiguration((limit - CUDA_BYTES) >> 20)
                tf.config.set_logical_device_configuration(card, [share])
            else:
                tf.config.experimental.set_memory_growth(card, settings.memory_growth)
        if settings.cpu_replicas > 1:
            replicas = [tf.config.LogicalDeviceConfiguration()] * settings.cpu_replicas
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], replicas)
        if machine.usable_cores() < (os.cpu_count() or 1) and "TF_NUM_INTRAOP_THREADS" not in os.environ:
            tf.config.threading.set_intra_op_parallelism_threads(machine.usable_cores())


def _on_gpus(settings: config.Hardware, used: list[int], limit: int | None) -> Placement:
    tf, described = import_tensorflow(), gpus.in_use()
    cards, visible = [tf.config.list_physical_devices("GPU")[i] for i in used], tf.config.get_visible_devices("GPU")
    if not set(cards) <= set(visible):
        raise InputError(_ALREADY_RUNNING)
    details = [tf.config.experimental.get_device_details(card) for card in cards]
    fast = gpus.precisions(min(detail.get("compute_capability", (0, 0))[0] for detail in details))
    precision = fast[0] if settings.precision == "auto" else settings.precision
    if settings.precision == "float32":  # Ampere and later would otherwise round the inputs of products to 10 bits.
        tf.config.experimental.enable_tensor_float_32_execution(False)
    known = [gpu for index in used if (gpu := described[index]) and gpu.total_bytes]
    warnings = list(dict.fromkeys(filter(None, map(gpus.note_on, known))))
    if not limit and len(known) < len(used):
        warnings.append(_UNKNOWN_MEMORY)
    return Placement(
        "GPU",
        tuple(f"/GPU:{visible.index(card)}" for card in cards),
        f"GPU ({details[0].get('device_name', 'unnamed')})",
        precision,
        limit or min((gpu.free_bytes for gpu in known), default=machine.free_host_bytes()),
        has_flash_attention=gpus.has_flash_attention(fast, precision),
        warnings=tuple(warnings),
    )


def _on_cpu(settings: config.Hardware, limit: int | None) -> Placement:
    tf, count = import_tensorflow(), settings.cpu_replicas
    if len(tf.config.get_logical_device_configuration(tf.config.list_physical_devices("CPU")[0]) or [None]) < count:
        raise InputError(_ALREADY_RUNNING)
    label = "CPU" if settings.device == "cpu" or count > 1 else "CPU (no GPU: ctrl-ft devices says why)"
    precision = machine.cpu_precisions()[0] if settings.precision == "auto" else settings.precision
    devices = tuple(f"/CPU:{index}" for index in range(count))
    return Placement("CPU", devices, label, precision, limit or machine.free_host_bytes() // count)


def place(settings: config.Hardware) -> Placement:
    """Set up TensorFlow's devices. Only a strategy for several takes more than the first GPU."""
    limit, chosen = parse_bytes(settings.memory_limit) if settings.memory_limit else None, _chosen_gpus(settings)
    used = chosen if isinstance(settings, config.Train) and settings.strategy != "single" else chosen[:1]
    kept = used if process.is_owned() else chosen  # A library's next call may want the others, and could not get them.
    _configure(settings, [import_tensorflow().config.list_physical_devices("GPU")[index] for index in kept], limit)
    return _on_gpus(settings, used, limit) if used else _on_cpu(settings, limit)
