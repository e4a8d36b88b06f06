"""Kill a run at random moments, saves included, and check that it ends bit for bit as an uninterrupted one."""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

from ctrl_ft import train as command

FLAGS = (
    "--model scratch --layers 1 --width 32 --sequence_len 32 --dropout 0.1 --checkpoint_every 2 --noshow_samples "
    "--precision bfloat16"  # On every machine alike, and with more state to get wrong than in float32.
)
STEPS_PER_KILL = 8


def train(run: Path, flags: list[str]) -> None:
    with run.with_suffix(".log").open("a") as log, contextlib.redirect_stderr(log):
        sys.exit(command.main([*FLAGS.split(), *flags, f"--output={run}"]))


def start(run: Path, flags: list[str]) -> BaseProcess:
    """Each start is a new process, forked from one that has only imported TensorFlow, which saves half the time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["keras"])
    process = context.Process(target=train, args=(run, flags))
    process.start()
    return process


def require(process: BaseProcess, status: int, run: Path) -> None:
    process.join()
    log = run.with_suffix(".log")
    if process.exitcode != status or (log.exists() and "damaged" in log.read_text()):
        sys.exit(f"Training ended with {process.exitcode}, or met a damaged checkpoint:\n{log.read_text()[-2000:]}")


def losses(run: Path) -> list[tuple[int, float]]:
    path = run / "metrics.jsonl"
    lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return [(line["step"], line.get("loss", line.get("validation_loss"))) for line in lines]


def is_saving(run: Path) -> bool:
    return any((run / "checkpoints").glob(".*.partial"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--half_weights", action="store_true")
    arguments = parser.parse_args()
    kills, rng, during_saves = arguments.kills, random.Random(0), 0
    steps = STEPS_PER_KILL * kills + 200
    flags = [f"--steps={steps}", f"--half_weights={arguments.half_weights}"]
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")
    with tempfile.TemporaryDirectory() as folder:
        whole, killed = Path(folder, "whole"), Path(folder, "killed")
        process, began = start(whole, flags), time.monotonic()
        while not losses(whole) and process.is_alive():
            time.sleep(0.05)
        starting = time.monotonic() - began
        require(process, 0, whole)

        for kill in range(1, kills + 1):
            process, moment = start(killed, flags), rng.choice(["starting", "training", "saving"])
            if moment == "starting":
                process.join(starting * rng.random() ** 2 / 2)
            else:
                target = len(losses(killed)) + rng.randint(1, 6)
                while process.is_alive() and len(losses(killed)) < target:
                    time.sleep(0.02)
                while process.is_alive() and moment == "saving" and not is_saving(killed):
                    time.sleep(0.0005)
                time.sleep(rng.uniform(0, 0.004))
            process.kill()
            require(process, -signal.SIGKILL, killed)
            during_saves += is_saving(killed)
            print(f"Kill {kill}, while {moment}", file=sys.stderr)
        require(start(killed, flags), 0, killed)

        weights = [[path.read_bytes() for path in sorted(run.glob("model/*.safetensors"))] for run in (whole, killed)]
        for expected, found in itertools.zip_longest(losses(whole), losses(killed)):
            if expected != found:
                sys.exit(f"The killed run has (step, loss) {found}, where the uninterrupted one has {expected}.")
        if weights[0] != weights[1] or not weights[0]:
            sys.exit("The killed run's weights differ from the uninterrupted one's.")
    print(
        f"{kills} kills, {during_saves} of which left a half-written save: {steps} steps and the weights are identical."
    )


if __name__ == "__main__":
    main()
