"""What the benchmarks share."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PEERS = Path(__file__).with_name("peers.py")


@dataclass(frozen=True)
class Measured:
    output: str
    seconds: float
    peak_bytes: int


def measure(*command: object) -> Measured:
    """Run a command in a process of its own. The peak is the kernel's count for its largest process."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        output.seek(0)
        log.seek(0)
        if status:
            raise RuntimeError(f"{command} failed:\n{log.read()[-3000:]}")
        return Measured(output.read(), seconds, usage.ru_maxrss * 1024)


def ctrl_ft(*arguments: object) -> Measured:
    return measure(sys.executable, "-m", "ctrl_ft", *arguments)


def speeds(run: Path) -> list[float]:
    """Tokens a second at each step of a run."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line["tokens_per_second"] for line in lines if "loss" in line]
