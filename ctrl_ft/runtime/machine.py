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
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_NVIDIA = "0x10de"  # Its PCI vendor id.
_DISPLAY_CLASS = "0x03"  # The PCI class of GPUs.

# Multiply-adds a second, of one core in float32.
_CORE_SPEED = 3.5e10
_ZEN_CORE_SPEED = 5e10
_AVX512_CORE_SPEED = 5.5e10
_ZEN_5_CORE_SPEED = 1.25e11  # AMD's first whose AVX-512 is at full width.
_BFLOAT16_GAIN = 1.75
_SCALING = 0.85  # Speed grows as this power of the number of logical cores.

_FIXES = {
    "native_windows": "TensorFlow has no GPU support on native Windows. Install ctrl-ft inside WSL2.",
    "mac": "A Mac has no CUDA, and tensorflow-metal cannot run XLA, which training needs. Use the CPU.",
    "no_card": "No NVIDIA GPU was found. In a container, pass it in (docker run --gpus all).",
    "no_driver": (
        "An NVIDIA GPU is there, but its driver does not answer (nvidia-smi fails). Install the driver and reboot. "
        "After a suspend, reload it: sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm."
    ),
    "hidden": "CUDA_VISIBLE_DEVICES hides every GPU. Unset it, or name a GPU that exists, such as 0.",
    "no_cuda_libraries": (
        "The driver works, but TensorFlow cannot load the CUDA libraries. In the clone, run: pip install '.[gpu]'"
    ),
}


def _cpu_flags() -> set[str]:
    cpuinfo = Path("/proc/cpuinfo")
    return set(cpuinfo.read_text().split()) if cpuinfo.exists() else set()


def cpu_precisions() -> list[str]:
    """The float types that this CPU computes natively, fastest first."""
    return ["bfloat16", "float32"] if _cpu_flags() & {"avx512_bf16", "amx_bf16"} else ["float32"]


def cpu_multiplies_int8() -> bool:
    """Whether this CPU has instructions for dot products in int8. Without them, large products gain nothing by it."""
    return bool(_cpu_flags() & {"avx512_vnni", "avx_vnni", "asimddp"})


def cpu_speed(precision: str) -> float:
    """Multiply-adds a second to expect of this CPU in large matrix products, from its instructions and its cores."""
    flags = _cpu_flags()
    speed = _CORE_SPEED
    if {"AuthenticAMD", "vaes"} <= flags:  # Zen 3 or later.
        speed = _ZEN_CORE_SPEED
    if "avx512f" in flags:
        speed = _AVX512_CORE_SPEED
    if {"AuthenticAMD", "avx512_vp2intersect"} <= flags:
        speed = _ZEN_5_CORE_SPEED
    if precision == "bfloat16" and precision in cpu_precisions():
        speed *= _BFLOAT16_GAIN
    return float(speed * usable_cores() ** _SCALING)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of each one above it, in cgroup versions 1 and 2.

    Slurm sets a job's limits some levels above the process.
    """
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        if not controllers or controller in controllers.split(","):
            root = _CGROUPS / controller if controllers else _CGROUPS
            yield from (root / level for level in (group, *group.parents))


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """For each cgroup that sets a limit, the numbers in its files of these names. Others say `max` or -1."""
    for group in _cgroups(controller):
        with contextlib.suppress(OSError, ValueError):
            present = [group / name for name in names if (group / name).exists()]
            numbers = [int(word) for path in present for word in path.read_text().split()]
            if numbers and numbers[0] > 0:
                yield numbers


def usable_cores() -> int:
    """The number of logical cores that this process may use, by its affinity, its cgroups' quotas and Slurm."""
    all_cores = os.cpu_count() or 1
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else all_cores]
    for quota, period in _limits("cpu", "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
        limits.append(math.ceil(quota / period))
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        allotted = os.environ.get(name, "")
        if allotted.isdecimal():
            limits.append(int(allotted))
    return max(1, min(limits))


def free_host_bytes() -> int:
    """The bytes of RAM that this process can use, including what it holds already.

    It heeds the limit of a container or a job, which can be far below what the machine reports.
    """
    free = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    return int(min(free, total_host_bytes()))


def total_host_bytes() -> int:
    """The bytes of RAM that the machine has, or the limit of this container or job if that is lower."""
    limits = [limit for (limit,) in _limits("memory", "memory.max", "memory.limit_in_bytes")]
    return int(min([psutil.virtual_memory().total, *limits]))


def _is_nvidia_gpu(pci_device: Path) -> bool:
    if (pci_device / "vendor").read_text().strip() != _NVIDIA:
        return False
    return (pci_device / "class").read_text().startswith(_DISPLAY_CLASS)


def missing_link() -> tuple[str, str] | None:
    """Why TensorFlow has no GPU, as a short name and a sentence with the fix. None if it has one."""
    if import_tensorflow().config.list_physical_devices("GPU"):
        return None
    if platform.system() == "Windows":
        link = "native_windows"
    elif platform.system() == "Darwin":
        link = "mac"
    elif not gpus.installed():
        is_on_the_bus = any(_is_nvidia_gpu(device) for device in _PCI_DEVICES.glob("*"))
        link = "no_driver" if is_on_the_bus else "no_card"
    else:
        link = "no_cuda_libraries" if gpus.visible() else "hidden"
    return link, _FIXES[link]
