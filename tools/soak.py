"""Kill a run at random moments, saves included, and check that it ends bit for bit as an uninterrupted one."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FLAGS = "--model scratch --layers 1 --width 32 --sequence_len 32 --dropout 0.1 --checkpoint_every 2 --noshow_samples"
STEPS_PER_KILL = 12


def start(run: Path, steps: int) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "ctrl_ft.train", *FLAGS.split(), f"--steps={steps}", f"--output={run}"]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def finish(process: subprocess.Popen[str]) -> None:
    log = process.communicate()[1]
    if process.returncode:
        sys.exit(f"Training failed:\n{log}")


def losses(run: Path) -> list[tuple[int, float]]:
    path = run / "metrics.jsonl"
    lines = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return [(line["step"], line.get("loss", line.get("validation_loss"))) for line in lines]


def is_saving(run: Path) -> bool:
    return any((run / "checkpoints").glob(".*.partial"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills, rng, during_saves = parser.parse_args().kills, random.Random(0), 0
    steps = STEPS_PER_KILL * kills + 50
    with tempfile.TemporaryDirectory() as folder:
        whole, killed = Path(folder, "whole"), Path(folder, "killed")
        began = time.monotonic()
        process = start(whole, steps)
        while not losses(whole) and process.poll() is None:
            time.sleep(0.05)
        starting = time.monotonic() - began
        finish(process)

        for _ in range(kills):
            process, moment = start(killed, steps), rng.choice(["starting", "training", "saving"])
            deadline = time.monotonic() + rng.uniform(0, starting)
            target = len(losses(killed)) + rng.randint(1, STEPS_PER_KILL // 2)
            while process.poll() is None:
                if moment == "starting" and time.monotonic() > deadline:
                    break
                if len(losses(killed)) >= target and (moment != "saving" or is_saving(killed)):
                    time.sleep(rng.uniform(0, 0.004))
                    break
                time.sleep(0.001)
            process.kill()
            log = process.communicate()[1]
            if process.returncode != -9 or "damaged" in log:
                sys.exit(f"A restart ended by itself, or met a damaged checkpoint:\n{log}")
            during_saves += is_saving(killed)
        finish(start(killed, steps))

        weights = [[path.read_bytes() for path in sorted(run.glob("model/*.safetensors"))] for run in (whole, killed)]
        if losses(whole) != losses(killed) or weights[0] != weights[1] or not weights[0]:
            sys.exit("The killed run differs from the uninterrupted one.")
    print(
        f"{kills} kills, {during_saves} of which left a half-written save: {steps} steps and the weights are identical."
    )


if __name__ == "__main__":
    main()
