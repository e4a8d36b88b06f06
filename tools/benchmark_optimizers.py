"""Validation loss after a short run of distilgpt2, at multiples of the default learning rate of each optimizer.

    python tools/benchmark_optimizers.py FOLDER [--methods full lora] [--optimizers adamw ...] [--factors 0.25 1 4]

Each .txt file in FOLDER is a code. At a factor of 0, only the codes learn.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

from measuring import ctrl_ft

from ctrl_ft.training.recipe import LEARNING_RATES

RUN = [
    "--model=distilbert/distilgpt2",
    "--steps=30",
    "--batch_size=8",
    "--sequence_len=64",
    "--validate_every=30",
    "--noshow_samples",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--methods", nargs="+", default=["full", "lora"])
    parser.add_argument("--optimizers", nargs="+", default=["adamw", "adafactor", "adagrad"])
    parser.add_argument("--factors", nargs="+", type=float, default=[0, 0.25, 1, 4])
    arguments = parser.parse_args()
    inputs = [f"--input={path.stem.title()}={path}" for path in sorted(arguments.corpora.glob("*.txt"))]
    for method, optimizer, factor in itertools.product(arguments.methods, arguments.optimizers, arguments.factors):
        rate = factor * LEARNING_RATES[method][optimizer]
        with tempfile.TemporaryDirectory() as run:
            flags = [f"--method={method}", f"--optimizer={optimizer}", f"--learning_rate={rate}", f"--output={run}"]
            ctrl_ft("train", *inputs, *RUN, *flags)
            last = json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1])
        print(f"{method}, {optimizer} at {rate:g}: {last['validation_loss']:.3f}", flush=True)


if __name__ == "__main__":
    main()
