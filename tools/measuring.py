"""What the benchmarks share."""

import contextlib
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ctrl_ft.runtime import gpus

_CONTENDERS = Path(__file__).with_name("contenders.py")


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


def gpu_bytes() -> int:
    """What the driver counts as used, on all the cards."""
    return sum(gpu.total_bytes - gpu.free_bytes for gpu in gpus.visible())


class Contender:
    """One of contenders.py. Its first round is warm-up, and counts only as the time to start."""

    def __init__(self, python: str, name: str, *arguments: object) -> None:
        self.name, self.rates = name, []
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        command = [python, _CONTENDERS, *name.split(), *map(str, arguments)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._log}
        self._process = subprocess.Popen(command, text=True, **pipes)
        self.seconds_to_start = self.run_round()[1]

    def run_round(self) -> tuple[float, float]:
        began = time.perf_counter()
        print(file=self._process.stdin, flush=True)
        if not (amount := self._process.stdout.readline()):
            self._process.wait()
            self._log.seek(0)
            raise RuntimeError(f"{self.name} failed:\n{self._log.read()[-3000:]}")
        result = json.loads(amount)
        return tuple(result) if isinstance(result, list) else (result, time.perf_counter() - began)

    def take_turn(self) -> float:
        amount, seconds = self.run_round()
        self.rates.append(amount / seconds)
        return self.rates[-1]

    def finish(self) -> int:
        """End the process, and return its peak: what the driver gets back from it on a GPU, and else resident bytes."""
        before = gpu_bytes()
        self._process.stdin.close()
        self._log.close()
        resident = os.wait4(self._process.pid, 0)[2].ru_maxrss * 1024
        if not before:
            return resident
        time.sleep(1)
        return before - gpu_bytes()


def race(contenders: Sequence[Contender], turns: int) -> None:
    """Give each a round in turn, and print the medians."""
    for contender in contenders:  # Heaps still grow in the second round.
        contender.run_round()
    for contender in list(contenders) * turns:
        contender.take_turn()
    print(f"{'':64}{'a second':>10} {'(least to most)':22}{'first round':>12}{'peak':>8}")
    for each in contenders:
        median, spread = statistics.median(each.rates), f"({min(each.rates):.3g} to {max(each.rates):.3g})"
        ending = f"{each.seconds_to_start:10.0f} s{each.finish() / 1e9:5.1f} GB"
        print(f"{each.name:64}{median:10.4g} {spread:22}{ending}", flush=True)


def ratio(ours: Contender, theirs: Contender, factor: float = 1) -> str:
    """Taken turn by turn, since a machine's speed drifts."""
    ratios = [factor * a / b for a, b in zip(ours.rates, theirs.rates, strict=True)]
    low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75])
    return f"{ours.name} / {theirs.name}: {middle:.2f} (quartiles {low:.2f} and {high:.2f})"


def ctrl_ft(*arguments: object) -> Measured:
    return measure(sys.executable, "-m", "ctrl_ft", *arguments)


def speeds(run: Path) -> list[float]:
    """Tokens a second at each step of a run."""
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [line["tokens_per_second"] for line in lines if "loss" in line]


@contextlib.contextmanager
def serving(model: str) -> Iterator[tuple[str, int]]:
    """Yield the address and the process id of `serve`."""
    command = [sys.executable, "-m", "ctrl_ft.serve", "--model", model, "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = server.stderr.readline()
            if not (url := said.split()[-1]).startswith("http"):
                raise RuntimeError(f"serve did not start: {said}")
            threading.Thread(target=shutil.copyfileobj, args=(server.stderr, sys.stderr), daemon=True).start()
            yield url, server.pid
        finally:
            server.terminate()
            server.wait()


@contextlib.contextmanager
def llama_server(model: Path, slots: int = 8) -> Iterator[str]:
    """Yield the address of llama.cpp's server, on this machine alone."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        "llama-server",
        "-m",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "-np",
        slots,
        "-c",
        min(1024 * slots, 8192),
    ]
    command += ["--threads", os.cpu_count(), "--cache-ram", 0]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
