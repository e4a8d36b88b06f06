"""What this machine has, and which link is missing when TensorFlow sees no GPU."""

import contextlib
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil

from ctrl_ft.runtime import gpus
from ctrl_ft.runtime.process import import_tensorflow

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"

_FIXES = {
    "native_windows": "TensorFlow has no GPU support on native Windows. Install ctrl-ft inside WSL2.",
    "mac": "A Mac has no CUDA, and tensorflow-metal cannot run XLA, which training needs. Use the CPU.",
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


def cpu_precisions() -> list[str]:
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text().split() if cpuinfo.exists() else []
    return ["bfloat16", "float32"] if "avx512_bf16" in flags or "amx_bf16" in flags else ["float32"]


def _limit_files() -> Iterator[Path]:
    """Of this process's cgroup and of each one above it, in versions 2 and 1. Slurm limits a job some levels down."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:
                yield _CGROUPS / level / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUPS / "memory" / level / "memory.limit_in_bytes"


def free_host_bytes() -> int:
    """The limit of a container or a job can be far below what the machine reports."""
    limits = [psutil.virtual_memory().available + psutil.Process().memory_info().rss]
    for path in _limit_files():
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return int(min(limits))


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
    elif platform.system() == "Darwin":
        link = "mac"
    elif not gpus.installed():
        link = "no_driver" if _has_card() else "no_card"
    else:
        link = "no_cuda_libraries" if gpus.visible() else "hidden"
    return link, _FIXES[link]
