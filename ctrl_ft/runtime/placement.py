"""Choose devices and precision from the flags."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.runtime import gpus, machine, process
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.settings import config
from ctrl_ft.settings.options import parse_bytes

# What the driver counts for a process besides TensorFlow's tensors: CUDA's context, its libraries and compiled code.
CUDA_BYTES = 750_000_000
_USUAL_GPU_SHARE = 0.9  # Of a GPU's memory. A display can take the rest.
_USUAL_HOST_SHARE = 0.6  # Of the host's, which other programs need too.
# Trying Triton's kernels against cuBLAS's, and cuBLAS's against each other, would be most of the time to start.
_QUICK_START = {"xla_gpu_enable_triton_gemm": "false", "xla_gpu_autotune_level": "0"}
_ALREADY_RUNNING = "TensorFlow is already running here with other devices. Use a new process for these settings."
_UNKNOWN_MEMORY = "This GPU does not say how much memory it has, so the plan takes the host's. Pass --memory_limit."


@dataclass(frozen=True)
class Placement:
    """The devices that a model runs on, with their precision and their memory."""

    kind: str  # "CPU" or "GPU"
    devices: tuple[str, ...]
    label: str
    precision: str
    memory: int  # Bytes to plan with, on each device.
    has_flash_attention: bool = False
    usual_memory: int = 0  # Bytes that a device can usually give a run, whatever is free at the moment.
    speed: float = 1e11  # Multiply-adds a second in large matrix products, by the kind of processor.
    warnings: tuple[str, ...] = ()  # To show when a run is planned on these devices.

    def describe(self, count: int = 1) -> str:
        """A line for the console that names `count` such devices and the precision."""
        devices = f"{count} x {self.label}" if count > 1 else self.label
        return f"Device: {devices}. Precision: {self.precision}."


def _chosen_gpus(settings: config.Hardware) -> list[int]:
    """The indices of the GPUs that the settings allow. Raises `InputError` if one that they ask for is not there."""
    if settings.device == "cpu" or settings.cpu_replicas > 1:
        return []
    count = len(import_tensorflow().config.list_physical_devices("GPU"))
    needs_a_gpu = settings.device == "gpu" or settings.gpus
    missing = machine.missing_link() if needs_a_gpu else None
    if missing:
        _, fix = missing
        raise InputError(f"A GPU was asked for, and there is none. {fix} To do without, pass {flag('device', 'cpu')}.")
    if not settings.gpus:
        return list(range(count))
    chosen = sorted({int(index) for index in settings.gpus.split(",")})
    if chosen[-1] >= count:
        raise InputError(
            f"{flag('gpus', settings.gpus)}: the GPUs here are numbered 0 to {count - 1}. See ctrl-ft devices."
        )
    return chosen


def _compile_quickly() -> None:
    """Add the flags for a quick start to XLA_FLAGS, except those that the user has set.

    XLA reads its flags when it first compiles.
    """
    given = os.environ.get("XLA_FLAGS", "")
    ours = [f"--{name}={value}" for name, value in _QUICK_START.items() if name not in given]
    os.environ["XLA_FLAGS"] = " ".join([given, *ours]).strip()


def _configure(settings: config.Hardware, physical_gpus: list[Any], limit: int | None) -> None:
    """Set TensorFlow's visible GPUs, their memory, the logical CPUs and the number of threads.

    That is possible only before the devices' first use, so later calls keep what is set.
    """
    tf = import_tensorflow()
    if physical_gpus:
        if limit and limit <= CUDA_BYTES:
            raise InputError(
                f"CUDA itself takes {CUDA_BYTES / 1e9:.2f} GB of a GPU. Pass a higher {flag('memory_limit')}."
            )
        _compile_quickly()
    with contextlib.suppress(RuntimeError):
        tf.config.set_visible_devices(physical_gpus, "GPU")
        for gpu in physical_gpus:
            if limit:  # A limit and growth exclude each other.
                mebibytes = (limit - CUDA_BYTES) // 2**20
                tf.config.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(mebibytes)])
            else:
                tf.config.experimental.set_memory_growth(gpu, settings.memory_growth)
        if settings.cpu_replicas > 1:
            replicas = [tf.config.LogicalDeviceConfiguration()] * settings.cpu_replicas
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], replicas)
        cores = machine.usable_cores()
        if cores < (os.cpu_count() or 1) and "TF_NUM_INTRAOP_THREADS" not in os.environ:
            tf.config.threading.set_intra_op_parallelism_threads(cores)


def _physical_gpus(indices: list[int]) -> list[Any]:
    return [import_tensorflow().config.list_physical_devices("GPU")[index] for index in indices]


def _on_gpus(settings: config.Hardware, used: list[int], limit: int | None) -> Placement:
    tf = import_tensorflow()
    described = gpus.in_use()
    physical = _physical_gpus(used)
    visible = tf.config.get_visible_devices("GPU")
    if not set(physical) <= set(visible):
        raise InputError(_ALREADY_RUNNING)

    details = [tf.config.experimental.get_device_details(gpu) for gpu in physical]
    oldest_generation = min(detail.get("compute_capability", (0, 0))[0] for detail in details)
    fast = gpus.precisions(oldest_generation)
    precision = fast[0] if settings.precision == "auto" else settings.precision
    if settings.precision == "float32":  # Ampere and later would otherwise round the inputs of products to 10 bits.
        tf.config.experimental.enable_tensor_float_32_execution(False)

    in_use = [described[index] for index in used]
    of_known_size = [gpu for gpu in in_use if gpu and gpu.total_bytes]
    notes = [gpus.support_warning(gpu) for gpu in of_known_size]
    warnings = [note for note in dict.fromkeys(notes) if note]
    if not limit and len(of_known_size) < len(used):
        warnings.append(_UNKNOWN_MEMORY)
    return Placement(
        kind="GPU",
        devices=tuple(f"/GPU:{visible.index(gpu)}" for gpu in physical),
        label=f"GPU ({details[0].get('device_name', 'unnamed')})",
        precision=precision,
        memory=limit or min((gpu.free_bytes for gpu in of_known_size), default=machine.free_host_bytes()),
        has_flash_attention=gpus.has_flash_attention(fast, precision),
        usual_memory=limit or round(_USUAL_GPU_SHARE * min((gpu.total_bytes for gpu in of_known_size), default=0)),
        speed=gpus.speed(oldest_generation, precision),
        warnings=tuple(warnings),
    )


def _on_cpu(settings: config.Hardware, limit: int | None) -> Placement:
    tf = import_tensorflow()
    count = settings.cpu_replicas
    logical = tf.config.get_logical_device_configuration(tf.config.list_physical_devices("CPU")[0])
    available = len(logical) if logical else 1
    if available < count:
        raise InputError(_ALREADY_RUNNING)
    label = "CPU" if settings.device == "cpu" or count > 1 else "CPU (no GPU: ctrl-ft devices says why)"
    precision = machine.cpu_precisions()[0] if settings.precision == "auto" else settings.precision
    devices = tuple(f"/CPU:{index}" for index in range(count))
    return Placement(
        kind="CPU",
        devices=devices,
        label=label,
        precision=precision,
        memory=limit or machine.free_host_bytes() // count,
        usual_memory=limit or round(_USUAL_HOST_SHARE * machine.total_host_bytes() / count),
        speed=machine.cpu_speed(precision),
    )


def place(settings: config.Hardware) -> Placement:
    """Choose the devices and the precision for these settings, and set TensorFlow up for them.

    Only training with a strategy for several devices takes more than the first GPU.
    """
    limit = parse_bytes(settings.memory_limit) if settings.memory_limit else None
    chosen = _chosen_gpus(settings)
    is_distributed = isinstance(settings, config.Train) and settings.strategy != "single"
    used = chosen if is_distributed else chosen[:1]
    kept = used if process.is_owned() else chosen  # A library's next call may want the others, and could not get them.
    _configure(settings, _physical_gpus(kept), limit)
    return _on_gpus(settings, used, limit) if used else _on_cpu(settings, limit)
