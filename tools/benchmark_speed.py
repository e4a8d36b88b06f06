"""Training and sampling speed beside the peers. Each contender has its own process, and they take turns.

    python tools/benchmark_speed.py --peers PYTHON [--turns 15] [--gpt2 NAME] [--llama NAME] [--ctrl FOLDER] [RACE ...]

By default it runs gpt2's and SmolLM2's races, which are sized for a GPU, and on a CPU also distilgpt2's. A CPU gets an
eighth of each batch that was meant for a GPU. CTRL's need --ctrl, such as the folder that benchmark_memory.py makes.
"""

import argparse
import concurrent.futures
import json
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import Contender, ctrl_ft, race, ratio

DISTILGPT2 = "distilbert/distilgpt2"
MATRIX_WEIGHTS = 81e6  # Of distilgpt2: each is multiplied 3 times to train on a token, and read once to write one.
Race = tuple[list[str], list[str]]  # Each of the first contenders is compared with each of the second.


def cpu_races() -> dict[str, Race]:
    def both(name: str) -> list[str]:
        return [f"{name} onednn=1", f"{name} onednn=0"]

    def sampling(batch: int) -> list[str]:
        peers = [f"sample_transformers batch={batch}", f"sample_ctranslate2 batch={batch}"]
        return peers + both(f"sample_saved_model batch={batch}")

    trainers = ["train_transformers compiled=true", "train_transformers", "train_keras_hub", "matmul_rate"]
    return {
        "training": (both("train_ctrl_ft"), trainers),
        "batch-1": (both("sample_ctrl_ft"), [*sampling(1), "memory_bandwidth"]),
        "batch-8": (both("sample_ctrl_ft batch=8"), sampling(8)),
        "guidance": (both("sample_ctrl_ft"), both("sample_ctrl_ft guidance=1.5")),
        "int8": (['sample_ctrl_ft quantize="int8"'], ["sample_ctrl_ft"]),
        "sliding": (["sample_ctrl_ft"], ["sample_ctrl_ft words=1014 max_tokens=512"]),
    }


def gpu_races(on_gpu: bool) -> dict[str, Race]:
    def training(batch: int, length: int, steps: int, ours: str = "", theirs: str = "compiled=true") -> Race:
        size = f"batch={batch} length={length} steps={steps}" if on_gpu else f"batch={batch // 8} length={length}"
        return [f"train_ctrl_ft {size} {ours}".strip()], [f"train_transformers {size} {theirs}".strip()]

    def sampling(batch: int) -> Race:
        size = f"batch={batch if on_gpu else max(1, batch // 8)}"
        return [f"sample_ctrl_ft {size}"], [f"sample_transformers {size} compiled=true"]

    return {
        "gpt2-8x128": training(8, 128, steps=30),
        "gpt2-32x256": training(32, 256, steps=20),
        "gpt2-16x1024": training(16, 1024, steps=12),
        "gpt2-sample-1": sampling(1),
        "gpt2-sample-64": sampling(64),
        "llama-8x128": training(8, 128, steps=30),
        "llama-32x256": training(32, 256, steps=20),
        "llama-sample-1": sampling(1),
        "llama-sample-64": sampling(64),
        "ctrl-full": training(8, 256, steps=5, theirs=""),
        "ctrl-lora": training(8, 256, steps=5, ours='method="lora"', theirs="lora=true"),
    }


def prepare(tuned: Path, precision: str) -> None:
    """A model with a code to sample from, and its SavedModel."""
    flags = "--steps 1 --learning_rate 0 --batch_size 1 --validation_fraction 0 --noshow_samples".split()  # noqa: SIM905
    ctrl_ft("train", *flags, "--model", DISTILGPT2, f"--input=Text={argparse.__file__}", "--output", tuned)
    ctrl_ft("export", "--model", tuned, "--precision", precision, "--output", tuned / "saved_model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("races", nargs="*")
    parser.add_argument("--peers", default=sys.executable)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--gpt2", default="openai-community/gpt2")
    parser.add_argument("--llama", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ctrl")
    parser.add_argument("--together", action="store_true", help="start all contenders at once, on a large machine")
    arguments = parser.parse_args()
    plan = json.loads(ctrl_ft("plan", "--json", "--model=scratch", "--precision", arguments.precision).output)
    device, precision = plan["settings"]["device"], plan["settings"]["precision"]
    races = cpu_races() | gpu_races(device == "GPU")
    models = dict.fromkeys(cpu_races(), DISTILGPT2 if device == "CPU" or arguments.races else None)
    models |= {title: getattr(arguments, title.split("-")[0]) for title in gpu_races(True)}
    titles = arguments.races or [title for title in races if models[title]]
    costs = {"matmul_rate": 6, "memory_bandwidth": 4 if precision == "float32" else 2}
    print(f"On the {device}, in {precision}. Rates are tokens a second, or the machine's operations or bytes.")

    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ThreadPoolExecutor(32 if arguments.together else 1) as pool,
    ):
        tuned = Path(folder, "tuned")

        def start(title: str, name: str) -> Contender:
            is_ours = "ctrl_ft" in name or "saved_model" in name
            needs_code = is_ours and name.startswith("sample") and models[title] == DISTILGPT2
            if needs_code and not tuned.exists():
                prepare(tuned, precision)
            python = sys.executable if is_ours else arguments.peers
            return Contender(python, name, tuned if needs_code else models[title], precision)

        for heat in [titles] if arguments.together else [[title] for title in titles]:
            fields = {
                title: [pool.submit(start, title, name) for side in races[title] for name in side] for title in heat
            }
            concurrent.futures.wait([future for field in fields.values() for future in field])
            for title, field in fields.items():
                print(f"\n{title}")
                if failure := next(filter(None, (future.exception() for future in field)), None):
                    print(failure, flush=True)
                    continue
                contenders, count = [future.result() for future in field], len(races[title][0])
                race(contenders, arguments.turns)
                for ours in contenders[:count]:
                    for other in contenders[count:]:
                        factor = costs[other.name] * MATRIX_WEIGHTS if other.name in costs else 1
                        print(ratio(ours, other, factor), flush=True)

    if device == "CPU":
        for command in (["generate", "--model", DISTILGPT2, "--prompt=It", "--max_tokens=1"], ["train", "--help"]):
            seconds = statistics.median(ctrl_ft(*command).seconds for _ in range(3))
            print(f"ctrl-ft {' '.join(command)}: {seconds:.2f} s")


if __name__ == "__main__":
    main()
