"""NVIDIA's cards, as their driver describes them. TensorFlow reports neither total nor free memory."""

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
    index: int
    uuid: str
    name: str
    total_bytes: int  # 0 if the driver does not say.
    free_bytes: int
    capability: float
    fast_precisions: list[str]


def precisions(capability: float) -> list[str]:
    """Fastest and safest first. V100 and T4 (7.x) have tensor cores for float16 alone, and older cards have none."""
    if capability >= 8:
        return ["bfloat16", "float16", "float32"]
    return ["float16", "float32"] if capability >= 7 else ["float32"]


def has_flash_attention(fast_precisions: list[str], precision: str) -> bool:
    """cuDNN's needs Ampere or later, as bfloat16 does, and half precision."""
    return "bfloat16" in fast_precisions and precision != "float32"


def _instances(card: Any) -> Iterator[Any]:
    """Those that MIG has cut a card into."""
    with contextlib.suppress(pynvml.NVMLError):  # Most cards do not have MIG.
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with contextlib.suppress(pynvml.NVMLError):
                yield pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot)


def _described(index: int) -> Iterator[Gpu]:
    card = pynvml.nvmlDeviceGetHandleByIndex(index)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    for handle in list(_instances(card)) or [card]:
        total = free = 0
        with contextlib.suppress(pynvml.NVMLError):  # As where the memory is the host's.
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            total, free = memory.total, memory.free
        names = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        yield Gpu(index, *names, total, free, major + minor / 10, precisions(major))


def installed() -> list[Gpu]:
    """In the order of the PCI bus, as nvidia-smi lists them. There are none if the driver does not answer."""
    found: list[Gpu] = []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # One that a scheduler has given to another job.
                found += _described(index)
        pynvml.nvmlShutdown()
    return found


def visible() -> list[Gpu]:
    """The cards that CUDA_VISIBLE_DEVICES lets through, in its order. CUDA stops at the first entry that is wrong."""
    gpus, through = installed(), []
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return gpus
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        matches = [gpu for gpu in gpus if entry == str(gpu.index) or (len(entry) > 4 and gpu.uuid.startswith(entry))]
        if not matches:
            break
        through.append(matches[0])
    return through


def in_use() -> list[Gpu | None]:
    """For each of TensorFlow's GPUs, the same card, or None if it is not NVIDIA's.

    CUDA may have put the fastest first, but cards of one name are in the order of the bus either way.
    """
    config, left, found = import_tensorflow().config, visible(), []
    for device in config.list_physical_devices("GPU"):
        name = config.experimental.get_device_details(device).get("device_name")
        found.append(next((left.pop(at) for at, gpu in enumerate(left) if gpu.name == name), None))
    return found


def note_on(gpu: Gpu) -> str | None:
    """What the installed libraries lack for this card."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        version = importlib.metadata.version(_CUDNN)
        if gpu.capability < 7.5 and tuple(map(int, version.split(".")[:2])) >= (9, 11):
            return f"cuDNN {version} has dropped this card. Run: pip install '{_CUDNN}<9.11'"
    if gpu.capability >= _NEWER_THAN_TENSORFLOW:
        return (
            "TensorFlow's wheels have no kernels for so new a card. The driver compiles them at the first start, which "
            "can take half an hour, and users report crashes (CUDA_ERROR_INVALID_PTX). Set "
            "CUDA_CACHE_MAXSIZE=4294967296 to keep the result. If it crashes, use NVIDIA's TensorFlow container."
        )
    return None
