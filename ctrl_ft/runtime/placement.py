"""Choose devices and precision from the flags."""

import contextlib
import os
from dataclasses import dataclass

from ctrl_ft.messages.errors import InputError
from ctrl_ft.runtime import machine
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.settings import config
from ctrl_ft.settings.options import parse_bytes

# What the driver counts for a process besides TensorFlow's tensors: CUDA's context, its libraries and compiled code.
CUDA_BYTES = 750_000_000
# Trying Triton's kernels against cuBLAS's, and cuBLAS's against each other, would be most of the time to start.
_QUICK_START = {"xla_gpu_enable_triton_gemm": "false", "xla_gpu_autotune_level": "0"}


@dataclass(frozen=True)
class Placement:
    kind: str  # "CPU" or "GPU"
    devices: tuple[str, ...]
    label: str
    precision: str
    memory: int  # Bytes to plan with, on each device.
    has_flash_attention: bool = False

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


def place(settings: config.Hardware) -> Placement:
    """Configure TensorFlow's devices. That is possible only before their first use, so later calls keep what is set."""
    tf = import_tensorflow()
    limit = parse_bytes(settings.memory_limit) if settings.memory_limit else None
    chosen = _chosen_gpus(settings)
    gpus = [tf.config.list_physical_devices("GPU")[index] for index in chosen]
    if gpus and limit and limit <= CUDA_BYTES:
        raise InputError(f"CUDA itself takes {CUDA_BYTES / 1e9:.2f} GB of a GPU. Pass a higher --memory_limit.")
    if gpus:
        _compile_quickly()
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(gpus, "GPU")
        for gpu in gpus:
            if limit:  # A limit and growth exclude each other.
                share = tf.config.LogicalDeviceConfiguration((limit - CUDA_BYTES) >> 20)
                tf.config.set_logical_device_configuration(gpu, [share])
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
    has_flash_attention = kind == "GPU" and "bfloat16" in fast and precision != "float32"  # Ampere and later.
    return Placement(kind, tuple(devices), label, precision, limit or memory, has_flash_attention)
