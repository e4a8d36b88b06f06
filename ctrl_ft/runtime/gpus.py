"""NVIDIA's GPUs, as their driver describes them. TensorFlow reports neither total nor free memory."""

import contextlib
import importlib.metadata
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pynvml

from ctrl_ft.runtime.process import import_tensorflow

_CUDNN = "nvidia-cudnn-cu12"
_NEWER_THAN_TENSORFLOW = 10  # Blackwell, and so the RTX 50 series. TensorFlow does not say what it was built for.


@dataclass(frozen=True)
class Gpu:
    """One GPU, or one MIG instance of a GPU."""

    index: int
    uuid: str
    name: str
    total_bytes: int  # 0 if the driver does not say.
    free_bytes: int
    capability: float
    fast_precisions: list[str]


def precisions(capability: float) -> list[str]:
    """The float types that a GPU of this compute capability runs fast, with the fastest and safest first.

    V100 and T4 (7.x) have tensor cores for float16 alone, and older GPUs have none.
    """
    if capability >= 8:
        return ["bfloat16", "float16", "float32"]
    return ["float16", "float32"] if capability >= 7 else ["float32"]


def speed(capability: float, precision: str) -> float:
    """Multiply-adds a second to expect of a GPU: a third of the stated peak of a modest one of its generation."""
    if precision == "float32" or capability < 7:
        return 1.5e12
    return 1e14 if int(capability) == 9 else 8e12


def has_flash_attention(fast_precisions: list[str], precision: str) -> bool:
    """Whether cuDNN's flash attention can run. It needs half precision, and Ampere or later, as bfloat16 does."""
    return "bfloat16" in fast_precisions and precision != "float32"


def _mig_instances(device: Any) -> Iterator[Any]:
    """The NVML handles of the instances that MIG has cut a GPU into."""
    with contextlib.suppress(pynvml.NVMLError):  # Most GPUs do not have MIG.
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(device)):
            with contextlib.suppress(pynvml.NVMLError):
                yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(device, slot)


def _described(index: int) -> Iterator[Gpu]:
    """The GPU with this NVML index, or its MIG instances if it has any."""
    device = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(device)
    handles = list(_mig_instances(device)) or [device]
    for handle in handles:
        total = free = 0
        with contextlib.suppress(pynvml.NVMLError):  # As where the memory is the host's.
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            total, free = memory.total, memory.free
        yield Gpu(
            index=index,
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            name=pynvml.nvmlDeviceGetName(handle),
            total_bytes=total,
            free_bytes=free,
            capability=major + minor / 10,
            fast_precisions=precisions(major),
        )


def installed() -> list[Gpu]:
    """The machine's GPUs in PCI bus order, as nvidia-smi lists them. There are none if the driver does not answer."""
    found: list[Gpu] = []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # One that a scheduler has given to another job.
                found += _described(index)
        pynvml.nvmlShutdown()
    return found


def _is_named_by(gpu: Gpu, entry: str) -> bool:
    """Whether an entry of CUDA_VISIBLE_DEVICES is this GPU's index or the start of its UUID."""
    return entry == str(gpu.index) or (len(entry) > len("GPU-") and gpu.uuid.startswith(entry))


def visible() -> list[Gpu]:
    """The GPUs that CUDA_VISIBLE_DEVICES lets through, in its order. CUDA stops at the first entry that is wrong."""
    gpus = installed()
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return gpus
    named = []
    for entry in os.environ["CUDA_VISIBLE_DEVICES"].split(","):
        matches = [gpu for gpu in gpus if _is_named_by(gpu, entry.strip())]
        if not matches:
            break
        named.append(matches[0])
    return named


def in_use() -> list[Gpu | None]:
    """The driver's description of each of TensorFlow's GPUs, or None for one that is not NVIDIA's.

    They are matched by name. CUDA may have put the fastest first, but GPUs of one name are in bus order either way.
    """
    config = import_tensorflow().config
    unmatched = visible()
    found = []
    for device in config.list_physical_devices("GPU"):
        name = config.experimental.get_device_details(device).get("device_name")
        match = next((gpu for gpu in unmatched if gpu.name == name), None)
        if match:
            unmatched.remove(match)
        found.append(match)
    return found


def _major_and_minor(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


def support_warning(gpu: Gpu) -> str | None:
    """A warning, with its fix, if the installed cuDNN or TensorFlow does not support this GPU. Otherwise None."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        version = importlib.metadata.version(_CUDNN)
        if gpu.capability < 7.5 and _major_and_minor(version) >= (9, 11):
            return f"cuDNN {version} has dropped this GPU. Run: pip install '{_CUDNN}<9.11'"
    if gpu.capability >= _NEWER_THAN_TENSORFLOW:
        return (
            "TensorFlow's wheels have no kernels for so new a GPU. The driver compiles them at the first start, which "
            "can take half an hour, and users report crashes (CUDA_ERROR_INVALID_PTX). Set "
            "CUDA_CACHE_MAXSIZE=4294967296 to keep the result. If it crashes, use NVIDIA's TensorFlow container."
        )
    return None
