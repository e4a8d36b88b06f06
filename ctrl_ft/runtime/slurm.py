"""The workers of a step that Slurm's srun has started.

TensorFlow's own resolver needs GPUs, pads node[9-10] to node09, and gives every job the same port.
"""

import itertools
import os
import re
import zlib
from collections.abc import Iterator

_PORTS = range(15_000, 32_000)  # Under those that Linux hands out by itself.
_HOST_PATTERN = re.compile(r"(?:[^,\[]|\[.*?\])+")  # Up to a comma that is not in brackets.
_IN_BRACKETS = re.compile(r"\[(.*?)\]")
_RANGE = re.compile(r"(\d+)(?:-(\d+))?")  # `12`, or `08-10`.
_TASKS_ON_NODES = re.compile(r"(\d+)(?:\(x(\d+)\))?")  # `2`, or `2(x3)` for two tasks on each of three nodes.


def _numbers_in(ranges: str) -> Iterator[str]:
    """Expand `08-10,12` to 08, 09, 10 and 12."""
    for first, last in _RANGE.findall(ranges):
        for number in range(int(first), int(last or first) + 1):
            yield str(number).zfill(len(first))


def hosts(nodelist: str) -> Iterator[str]:
    """Expand a Slurm node list, such as `gpu[08-10,12],rack[1-2]n[9-10]`, into host names."""
    for pattern in _HOST_PATTERN.findall(nodelist):
        parts = _IN_BRACKETS.split(pattern)  # Those at odd indices were in brackets.
        choices = [list(_numbers_in(part)) if index % 2 else [part] for index, part in enumerate(parts)]
        yield from map("".join, itertools.product(*choices))


def cluster() -> tuple[list[str], int]:
    """The `host:port` of each task in this Slurm step, and the index of this task among them."""
    env = os.environ
    tasks_per_node: list[int] = []
    for tasks, repeats in _TASKS_ON_NODES.findall(env["SLURM_STEP_TASKS_PER_NODE"]):
        tasks_per_node += [int(tasks)] * int(repeats or 1)
    step = f"{env.get('SLURM_JOB_ID')}.{env.get('SLURM_STEP_ID')}"
    port = _PORTS[zlib.crc32(step.encode()) % len(_PORTS)]
    nodes = zip(hosts(env["SLURM_STEP_NODELIST"]), tasks_per_node, strict=True)
    addresses = [f"{host}:{port + task}" for host, count in nodes for task in range(count)]
    if "SLURM_NODEID" in env and "SLURM_LOCALID" in env:  # Unlike the rank, these hold for a cyclic distribution too.
        on_earlier_nodes = sum(tasks_per_node[: int(env["SLURM_NODEID"])])
        return addresses, on_earlier_nodes + int(env["SLURM_LOCALID"])
    return addresses, int(env["SLURM_PROCID"])
