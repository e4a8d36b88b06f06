"""The workers of a step that Slurm's srun has started.

TensorFlow's own resolver needs GPUs, pads node[9-10] to node09, and gives every job the same port.
"""

import itertools
import os
import re
import zlib
from collections.abc import Iterator

_PORTS = range(15_000, 32_000)  # Under those that Linux hands out by itself.


def _spelled_out(ranges: str) -> Iterator[str]:
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges):
        yield from (str(number).zfill(len(first)) for number in range(int(first), int(last or first) + 1))


def hosts(nodelist: str) -> Iterator[str]:
    """Of the likes of `gpu[08-10,12],rack[1-2]n[9-10]`."""
    for pattern in re.findall(r"(?:[^,\[]|\[.*?\])+", nodelist):
        parts = re.split(r"\[(.*?)\]", pattern)
        choices = (list(_spelled_out(part)) if at % 2 else [part] for at, part in enumerate(parts))
        yield from map("".join, itertools.product(*choices))


def cluster() -> tuple[list[str], int]:
    """The address of each task, and the place of this one among them."""
    env = os.environ
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    port = _PORTS[zlib.crc32(f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}".encode()) % len(_PORTS)]
    nodes = zip(hosts(env["SLURM_STEP_NODELIST"]), counts, strict=True)
    addresses = [f"{host}:{port + task}" for host, count in nodes for task in range(count)]
    if "SLURM_NODEID" in env and "SLURM_LOCALID" in env:  # Unlike the rank, these hold for a cyclic distribution too.
        return addresses, sum(counts[: int(env["SLURM_NODEID"])]) + int(env["SLURM_LOCALID"])
    return addresses, int(env["SLURM_PROCID"])
