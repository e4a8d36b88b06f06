"""Training and sampling speed on distilgpt2, beside the peers. Each contender gets its own process, in turns.

python tools/benchmark_speed.py --peers PYTHON [--turns 3] [CONTENDER ...]
"""

import argparse
import collections
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import PEERS, ctrl_ft, measure, speeds

MODEL = "distilbert/distilgpt2"
MATRIX_WEIGHTS = 81e6  # Of distilgpt2: each is multiplied 3 times to train on a token, and read once to write one.
OURS = [
    "train_ctrl_ft",
    *(f"sample_ctrl_ft_{case}" for case in (1, 8, "guided", "sliding")),
    "sample_saved_model_1",
    "sample_saved_model_8",
]
THEIRS = ["train_transformers", "train_transformers_compiled", "train_keras_hub"]
THEIRS += [f"sample_{peer}_{batch}" for peer in ("transformers", "ctranslate2") for batch in (1, 8)]
MACHINE = ["matmul_rate", "memory_bandwidth"]
RATIOS = [
    *(("train_ctrl_ft", peer) for peer in THEIRS[:3]),
    *(
        (f"sample_ctrl_ft_{n}", f"sample_{peer}_{n}")
        for peer in ("transformers", "ctranslate2", "saved_model")
        for n in (1, 8)
    ),
    ("sample_ctrl_ft_1", "sample_ctrl_ft_guided"),
    ("sample_ctrl_ft_1", "sample_ctrl_ft_sliding"),
]


def train(run: Path, steps: int) -> tuple[list[float], float, int]:
    """The real command. Its time to start is the whole command's, less its steps after the first."""
    shutil.rmtree(run, ignore_errors=True)
    flags = (
        f"--model {MODEL} --batch_size 4 --sequence_len 256 --validation_fraction 0 --noshow_samples --steps {steps}"
    )
    result = ctrl_ft("train", *flags.split(), f"--input=Text={argparse.__file__}", f"--output={run}")
    rates = speeds(run)[1:]
    return rates, result.seconds - sum(1024 / rate for rate in rates), result.peak_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "contenders", nargs="*", default=sorted(OURS + THEIRS + MACHINE, key=lambda name: (name[:5], name[-1]))
    )
    parser.add_argument("--peers", default=sys.executable)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    precision = json.loads(ctrl_ft("plan", "--json").output)["settings"]["precision"]
    rates, starts, peaks = collections.defaultdict(list), {}, {}

    with tempfile.TemporaryDirectory() as folder:
        tuned = Path(folder, "tuned")
        train(tuned, 2)
        ctrl_ft("export", "--model", tuned, "--output", tuned / "saved_model")
        for name in arguments.contenders * arguments.turns:
            if name == "train_ctrl_ft":
                new, starts[name], peaks[name] = train(Path(folder, "run"), 6)
            else:
                python, model = (arguments.peers, MODEL) if name in THEIRS else (sys.executable, tuned)
                result = measure(python, PEERS, name, model, precision, 5 if name.startswith(("train", "m")) else 2)
                found = json.loads(result.output.splitlines()[-1])
                new, starts[name], peaks[name] = found["rates"], found["first"], result.peak_bytes
            rates[name] += new
            print(f"{name}: {[round(rate) for rate in new]}", file=sys.stderr, flush=True)
        first_token = ctrl_ft("generate", "--model", MODEL, "--prompt=It", "--max_tokens=1").seconds

    median = {name: statistics.median(own) for name, own in rates.items()}
    print(f"Precision {precision}. Tokens a second: median (least to most), seconds to finish one round, peak memory.")
    for name in sorted(median.keys() - MACHINE):
        spread = f"({min(rates[name]):.0f} to {max(rates[name]):.0f})"
        print(f"{name:30}{median[name]:6.0f} {spread:16}{starts[name]:4.0f} s{peaks[name] / 1e9:6.1f} GB")
    for ours, theirs in RATIOS:
        if ours in median and theirs in median:
            print(f"{ours} / {theirs}: {median[ours] / median[theirs]:.2f}")
    size = 4 if precision == "float32" else 2
    for ours, limit, cost in (("train_ctrl_ft", "matmul_rate", 6), ("sample_ctrl_ft_1", "memory_bandwidth", size)):
        if ours in median and limit in median:
            share = median[ours] * cost * MATRIX_WEIGHTS / median[limit]
            print(f"{ours}: {share:.0%} of the {limit}, {median[limit] / 1e9:.0f} G a second")
    print(f"From command to first token: {first_token:.1f} s. --help: {ctrl_ft('train', '--help').seconds:.2f} s.")


if __name__ == "__main__":
    main()
