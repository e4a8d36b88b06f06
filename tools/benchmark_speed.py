"""Training and sampling speed on distilgpt2, beside the peers. Each contender has its own process, and they take turns.

python tools/benchmark_speed.py --peers PYTHON [--turns 15] [RACE ...]
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import Contender, ctrl_ft, race, ratio

MODEL = "distilbert/distilgpt2"
MATRIX_WEIGHTS = 81e6  # Of distilgpt2: each is multiplied 3 times to train on a token, and read once to write one.
# The first of each race is compared with the rest.
RACES = {
    "training": "train_ctrl_ft train_transformers_compiled train_transformers train_keras_hub matmul_rate",
    "batch-1": "sample_ctrl_ft_1 sample_transformers_1 sample_ctranslate2_1 sample_saved_model_1 memory_bandwidth",
    "batch-8": "sample_ctrl_ft_8 sample_transformers_8 sample_ctranslate2_8 sample_saved_model_8",
    "features": "sample_ctrl_ft_1 sample_ctrl_ft_guided sample_ctrl_ft_sliding",
}


def prepare(tuned: Path, precision: str) -> None:
    """A model with a code to sample from, and its SavedModel."""
    flags = "--steps 1 --learning_rate 0 --batch_size 1 --validation_fraction 0 --noshow_samples".split()  # noqa: SIM905
    ctrl_ft("train", *flags, "--model", MODEL, f"--input=Text={argparse.__file__}", "--output", tuned)
    ctrl_ft("export", "--model", tuned, "--precision", precision, "--output", tuned / "saved_model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("races", nargs="*", default=list(RACES))
    parser.add_argument("--peers", default=sys.executable)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    plan = json.loads(ctrl_ft("plan", "--json", "--precision", arguments.precision).output)
    precision = plan["settings"]["precision"]
    costs = {"matmul_rate": 6, "memory_bandwidth": 4 if precision == "float32" else 2}
    print(f"In {precision}. Rates are tokens a second, or the machine's operations or bytes. Memory is the host's.")

    with tempfile.TemporaryDirectory() as folder:
        tuned = Path(folder, "tuned")

        def start(name: str) -> Contender:
            is_ours = "ctrl_ft" in name or "saved_model" in name
            model = tuned if is_ours and name.startswith("sample") else MODEL
            return Contender(sys.executable if is_ours else arguments.peers, name, model, precision)

        if arguments.races != ["training"]:
            prepare(tuned, precision)
        for title in arguments.races:
            print(f"\n{title}")
            ours, *others = map(start, RACES[title].split())
            race([ours, *others], arguments.turns)
            for other in others:
                print(ratio(ours, other, costs[other.name] * MATRIX_WEIGHTS if other.name in costs else 1), flush=True)

    for command in (["generate", "--model", MODEL, "--prompt=It", "--max_tokens=1"], ["train", "--help"]):
        print(f"ctrl-ft {' '.join(command)}: {statistics.median(ctrl_ft(*command).seconds for _ in range(3)):.2f} s")


if __name__ == "__main__":
    main()
