"""What this machine has, and which link is missing when TensorFlow sees no GPU."""

import contextlib
import math
import os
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


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's cgroup and each one above it, in versions 2 and 1. Slurm limits a job some levels down."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            yield from (root / level for level in (group, *group.parents))


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in those of these files that each cgroup has. One without a limit says `max` or -1."""
    for group in _cgroups(controller):
        with contextlib.suppress(OSError, ValueError):
            words = [word for name in names if (group / name).exists() for word in (group / name).read_text().split()]
            if words and int(words[0]) > 0:
                yield list(map(int, words))


def usable_cores() -> int:
    """The logical cores that this process is allowed, by its affinity, its cgroups' quotas and Slurm."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    quotas = _limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits += [math.ceil(quota / period) for quota, period in quotas]
    allotted = (os.environ.get(name, "") for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"))
    return max(1, min(limits + [int(count) for count in allotted if count.isdecimal()]))


def free_host_bytes() -> int:
    """The limit of a container or a job can be far below what the machine reports."""
    free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    return int(min([free, *(limit for (limit,) in _limits("memory", "memory.max", "memory.limit_in_bytes"))]))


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
