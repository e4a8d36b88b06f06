"""What this machine has, and which link is missing when TensorFlow sees no GPU."""

import contextlib
import os
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path

import psutil

from ctrl_ft.runtime.process import import_tensorflow

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"

_FIXES = {
    "native_windows": "TensorFlow has no GPU support on native Windows. Install ctrl-ft inside WSL2.",
    "no_card": "No NVIDIA card was found. In a container, pass it in (docker run --gpus all).",
    "no_driver": (
        "An NVIDIA card is there, but its driver does not answer (nvidia-smi fails). Install the driver and reboot. "
        "After a suspend, reload it: sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm."
    ),
    "hidden": "CUDA_VISIBLE_DEVICES hides every GPU. Unset it, or name a card that exists, such as 0.",
    "no_cuda_libraries": (
        "The driver works, but TensorFlow cannot load the CUDA libraries. In the clone, run: pip install '.[gpu]'"
    ),
}


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    total_bytes: int
    free_bytes: int
    fast_precisions: list[str]


def gpu_precisions(capability: float) -> list[str]:
    """Fastest and safest first. V100 and T4 (7.x) have tensor cores for float16 alone, and older cards have none."""
    if capability >= 8:
        return ["bfloat16", "float16", "float32"]
    return ["float16", "float32"] if capability >= 7 else ["float32"]


def cpu_precisions() -> list[str]:
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text().split() if cpuinfo.exists() else []
    return ["bfloat16", "float32"] if "avx512_bf16" in flags or "amx_bf16" in flags else ["float32"]


def free_host_bytes() -> int:
    """A container's limit can be far below what the machine reports."""
    limits = [psutil.virtual_memory().available + psutil.Process().memory_info().rss]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return int(min(limits))


def driver_gpus() -> list[Gpu]:
    """TensorFlow reports neither total nor free memory, so ask the driver."""
    query = "--query-gpu=index,uuid,name,memory.total,memory.free,compute_cap"
    try:
        command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
        lines = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []

    def number(field: str) -> float:
        return float(field) if field.replace(".", "").isdigit() else 0  # It prints [N/A] for shared memory.

    return [
        Gpu(
            int(index),
            uuid,
            name,
            int(number(total)) << 20,
            int(number(free)) << 20,
            gpu_precisions(number(capability)),
        )
        for index, uuid, name, total, free, capability in (line.split(", ") for line in lines if line.count(", ") == 5)
    ]


def visible_gpus() -> list[Gpu]:
    """The cards that CUDA_VISIBLE_DEVICES lets through, in its order. CUDA stops at the first entry that is wrong."""
    gpus, visible = driver_gpus(), []
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return gpus
    for entry in map(str.strip, os.environ["CUDA_VISIBLE_DEVICES"].split(",")):
        matches = [gpu for gpu in gpus if entry == str(gpu.index) or (len(entry) > 4 and gpu.uuid.startswith(entry))]
        if not matches:
            break
        visible.append(matches[0])
    return visible


def _has_card() -> bool:
    return any(
        (device / "vendor").read_text().strip() == _NVIDIA and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in _PCI_DEVICES.glob("*")
    )


def missing_link() -> tuple[str, str] | None:
    """Why TensorFlow has no GPU, as a short name and a sentence with the fix. None if it has one."""
    if import_tensorflow().config.list_physical_devices("GPU"):
        return None
    if platform.system() == "Windows":
        link = "native_windows"
    elif not driver_gpus():
        link = "no_driver" if _has_card() else "no_card"
    else:
        link = "no_cuda_libraries" if visible_gpus() else "hidden"
    return link, _FIXES[link]
