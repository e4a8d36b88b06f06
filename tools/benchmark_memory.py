"""Peak resident memory of whole `train` commands on the CPU, beside what `plan` said and beside transformers with PEFT.

    python tools/benchmark_memory.py --vocabulary FOLDER_WITH_VOCAB_AND_CODES --work FOLDER [--peers PYTHON] [CASE ...]

CTRL has its full shape and random weights, in a float32 Hugging Face folder. FOLDER needs 45 GB of disk.
"""

import argparse
import concurrent.futures
import json
import shutil
import socket
import statistics
import sys
from pathlib import Path

from measuring import Contender, ctrl_ft, measure, race, ratio, speeds

CTRL = "--batch_size 1 --sequence_len 256"
SHARDED = "--model HuggingFaceTB/SmolLM2-360M --optimizer adamw --batch_size 2 --sequence_len 128 --micro_batch_size 1"
CASES = {
    "full": f"{CTRL} --memory_limit 15.65GB",
    "full-half": f"{CTRL} --memory_limit 11.4GB",
    "half-weights": f"{CTRL} --memory_limit 8GiB",
    "lora": f"{CTRL} --method lora --memory_limit 5.5GB",
    "lora-float32": f"{CTRL} --method lora --memory_limit 5.5GB --precision float32",
    "int8": f"{CTRL} --method lora --quantize int8 --memory_limit 4GB",
    "int4": f"{CTRL} --method lora --quantize int4 --memory_limit 3.5GB",
    "int4-tuning-alone": f"{CTRL} --method lora --quantize int4 --memory_limit 3GB --distill_steps 0 --nolabeller",
    "int8-float32": f"{CTRL} --method lora --quantize int8 --memory_limit 4GB --precision float32",
    **{
        f"{model.split('/')[1]}-{batch}x{length}": f"--model {model} --batch_size {batch} --sequence_len {length}"
        for model in (
            "distilbert/distilgpt2",
            "openai-community/gpt2",
            *(f"HuggingFaceTB/SmolLM2-{n}M" for n in (135, 360)),
        )
        for batch in (1, 4)
        for length in (64, 256)
    },
}
# In a process of its own, since a child's peak starts from its parent's.
MAKE_CTRL = """
import sys
from pathlib import Path
from ctrl_ft.families import FAMILIES
from ctrl_ft.families.family import Config
from ctrl_ft.tokenizers import loading
from ctrl_ft.exports import huggingface
from ctrl_ft.weights import scratch
from ctrl_ft.weights.pretrained import Pretrained
shape = FAMILIES["ctrl"].read(Config("ctrl", {"n_positions": 512}))
read = lambda name: scratch.random_weight(name, shape.shapes()[name], 0)
model = Pretrained("ctrl", shape, lambda: loading.load(Path(sys.argv[1])), lambda: read)
huggingface.write(model, Path(sys.argv[2]), "float32")
"""
USE_SAVED_MODEL = """
import sys, tensorflow as tf
generate = tf.saved_model.load(sys.argv[1]).signatures["generate"]
params = dict(max_tokens=8, top_k=40, seed=0, temperature=1.0, top_p=1.0, penalty=1.0, guidance=1.0)
params |= dict(prompt=["It"], control_code=["Books"])
print(generate(**{name: tf.constant(value) for name, value in params.items()}))
"""


def train(name: str, flags: list[object], run: Path) -> None:
    shutil.rmtree(run, ignore_errors=True)
    planned = json.loads(ctrl_ft("plan", *flags, "--json").output)
    result, expected = ctrl_ft("train", *flags, "--output", run), planned["peak_bytes"]
    print(
        f"{name}: peak {result.peak_bytes / 1e9:.2f} GB, "
        f"planned {expected / 1e9:.2f} ({expected / result.peak_bytes - 1:+.0%}), "
        f"{statistics.median(speeds(run)[1:]):.1f} tokens/s, {result.seconds:.0f} s, {planned['settings']}",
        flush=True,
    )
    shutil.rmtree(run)


def sharded(flags: list[object], run: Path) -> None:
    """Two workers on this machine, over loopback, against one process that also goes block by block."""
    flags = ["train", *flags, *SHARDED.split(), "--output", run]
    shutil.rmtree(run, ignore_errors=True)
    alone = ctrl_ft(*flags).peak_bytes
    shutil.rmtree(run)
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{held.getsockname()[1]}" for held in (first, second)]}

    def work(index: int) -> int:
        described = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        return measure(
            "env", f"TF_CONFIG={described}", sys.executable, "-m", "ctrl_ft", *flags, "--strategy=sharded"
        ).peak_bytes

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        peaks = ", ".join(f"{peak / 1e9:.2f} GB ({peak / alone:.2f})" for peak in pool.map(work, range(2)))
    print(f"sharded: one process {alone / 1e9:.2f} GB, two workers {peaks}", flush=True)
    shutil.rmtree(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[*CASES, "sharded", "peft", "peft-float32", "export"])
    parser.add_argument("--vocabulary")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--peers", default=sys.executable)
    arguments = parser.parse_args()
    arguments.work.mkdir(exist_ok=True)
    ctrl = arguments.work / "ctrl"
    if not ctrl.exists() and any(
        "--model" not in CASES.get(name, SHARDED * (name == "sharded")) for name in arguments.cases
    ):
        measure(sys.executable, "-c", MAKE_CTRL, arguments.vocabulary, ctrl)
    flags = ["--device=cpu", "--steps=2", "--validate_every=9"]
    for code, module in {"Parser": argparse, "Files": shutil}.items():  # Two codes are distilled, and get a labeller.
        text = arguments.work / f"{code}.txt"
        text.write_text(Path(module.__file__).read_text()[:4000])
        flags += ["--input", f"{code}={text}"]

    for name in arguments.cases:
        if name in ("peft", "peft-float32"):
            fastest = json.loads(ctrl_ft("devices", "--json").output)["cpu"]["fast_precisions"][0]
            precision = fastest if name == "peft" else "float32"
            pair = [
                Contender(sys.executable, 'train_ctrl_ft batch=1 method="lora" memory_limit="5.5GB"', ctrl, precision),
                Contender(arguments.peers, "train_transformers batch=1 lora=true", ctrl, precision),
            ]
            race(pair, turns=5)
            print(ratio(*pair), flush=True)
        elif name == "sharded":
            sharded(flags, arguments.work / "benchmark-run")
        elif name == "export":
            saved = arguments.work / "saved_model"
            result = ctrl_ft("export", "--model", ctrl, "--output", saved)
            print(f"export: peak {result.peak_bytes / 1e9:.2f} GB, {result.seconds:.0f} s", flush=True)
            print(measure(sys.executable, "-c", USE_SAVED_MODEL, saved).output)
            shutil.rmtree(saved)
        else:
            train(name, ["--model", ctrl, *flags, *CASES[name].split()], arguments.work / "benchmark-run")


if __name__ == "__main__":
    main()
