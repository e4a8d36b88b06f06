"""Training and sampling speed beside the peers. Each contender has its own process, and they take turns.

    python tools/benchmark_speed.py --peers PYTHON [--turns 15] [--gpt2 NAME] [--llama NAME] [--ctrl FOLDER] [RACE ...]

On a CPU it runs the races against llama.cpp, which needs llama-server, the server's, and those of training.
On a GPU it runs gpt2's and SmolLM2's, of which a CPU that is asked for them gets an eighth of each batch. CTRL's need
--ctrl, such as the folder that benchmark_memory.py makes. lora-rows and Qwen3.5's run only if they are named.
"""

import argparse
import concurrent.futures
import json
import sys
import tempfile
from pathlib import Path

import control_sets
from measuring import Contender, ctrl_ft, race, ratio

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"
MATRIX_WEIGHTS = 81e6  # Of distilgpt2. Training on a token takes six operations for each.
Race = tuple[list[str], list[str]]  # Each of the first contenders is compared with each of the second.


def write_tables(folder: Path, intents: Path | None) -> None:
    """Write made-up lodgings with three attributes, and the intents if they are at hand."""
    tables = {"lodgings": control_sets.lodgings(588, 0)[0]}
    if intents and intents.exists():
        rows = control_sets.intents(intents / "train.csv")
        tables["intents"] = [{"text": row["text"], "code": row["code"]} for row in rows]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in tables.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def cpu_races(tables: Path) -> dict[str, tuple[str, Race]]:
    """Each with its model."""

    def against_llama_cpp(size: str, *others: str) -> tuple[str, Race]:
        return SMOLLM2, ([f'sample_ctrl_ft precision="auto" {size}'], [f"sample_llama_cpp {size}", *others])

    def exact(size: str) -> tuple[str, Race]:
        peers = "sample_transformers", "sample_ctranslate2", "sample_saved_model"
        return DISTILGPT2, ([f"sample_ctrl_ft {size}"], [f"{peer} {size}" for peer in peers])

    def training(*table: str) -> tuple[str, Race]:
        size = " ".join(["batch=8 length=128", *(f'table="{tables / name}.jsonl"' for name in table)])
        return SMOLLM2, ([f"train_ctrl_ft {size}"], [f"train_transformers {size} compiled=true"])

    short_rows = f'batch=8 length=128 table="{tables / "intents.jsonl"}"'
    return {
        "long-text": training(),
        **{f"{name}-rows": training(name) for name in ("lodgings", "intents") if (tables / f"{name}.jsonl").exists()},
        "lora-rows": (
            "HuggingFaceTB/SmolLM2-1.7B",
            (
                [f'train_ctrl_ft {short_rows} method="lora"'],
                [f"train_transformers {short_rows} lora=true compiled={compiled}" for compiled in ("false", "true")],
            ),
        ),
        "one-sample": against_llama_cpp("batch=1", 'sample_ctrl_ft precision="float32"'),
        "bans": (
            SMOLLM2,
            (
                ['sample_ctrl_ft precision="auto" batch=8 tokens=64 bans=2500'],
                ['sample_ctrl_ft precision="auto" batch=8 tokens=64'],
            ),
        ),
        "eight-samples": against_llama_cpp("batch=8 tokens=64"),
        "long-prompt": against_llama_cpp("prompt=512 tokens=1"),
        "chats": (f"{SMOLLM2}-Instruct", (["chat_ctrl_ft chats=16"], ["chat_ctrl_ft"])),
        "training": (
            DISTILGPT2,
            (["train_ctrl_ft"], ["train_keras_hub", "train_transformers compiled=true", "matmul_rate"]),
        ),
        "exact-1": exact("batch=1"),
        "exact-8": exact("batch=8"),
    }


QWEN_RACES: dict[str, Race] = {
    "qwen3.5-lora": (['train_ctrl_ft batch=2 length=256 method="lora"'], ["train_transformers batch=2 lora=true"]),
    "qwen3.5-sample": (['sample_ctrl_ft precision="auto" tokens=48'], ["sample_transformers tokens=48"]),
}


def plan_against_the_peak(model: Path, output: Path) -> None:
    flags = "--model", model, "--method=lora", "--batch_size=2", "--sequence_len=256", "--distill_steps=0"
    planned = json.loads(ctrl_ft("plan", "--json", *flags).output)["peak_bytes"]
    used = ctrl_ft(
        "train", *flags, "--steps=2", f"--input=Text={json.__file__}", "--noshow_samples", "--output", output
    )
    print(f"plan says {planned / 1e9:.2f} GB, and a whole train peaks at {used.peak_bytes / 1e9:.2f}")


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


def prepare(model: str, tuned: Path, precision: str) -> None:
    """A model with a code to sample from, and its export for the peer."""
    flags = "--steps 1 --learning_rate 0 --batch_size 1 --validation_fraction 0 --noshow_samples".split()  # noqa: SIM905
    ctrl_ft("train", *flags, "--model", model, f"--input=Text={argparse.__file__}", "--output", tuned)
    if model == SMOLLM2:
        ctrl_ft("export", "--model", tuned, "--format=gguf", "--quantize=int8", "--output", tuned / "gguf")
    else:
        ctrl_ft("export", "--model", tuned, "--precision", precision, "--output", tuned / "saved_model")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("races", nargs="*")
    parser.add_argument("--peers", default=sys.executable)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--gpt2", default="openai-community/gpt2")
    parser.add_argument("--llama", default=SMOLLM2)
    parser.add_argument("--ctrl")
    parser.add_argument("--together", action="store_true", help="start all contenders at once, on a large machine")
    parser.add_argument("--intents", type=Path, help="a folder with BANKING77's train.csv, for the races on its rows")
    parser.add_argument("--tables", type=Path, default=Path("runs/bench"), help="where the races' tables are written")
    arguments = parser.parse_args()
    write_tables(arguments.tables, arguments.intents)
    on_a_cpu = cpu_races(arguments.tables.resolve())
    plan = json.loads(ctrl_ft("plan", "--json", "--model=scratch", "--precision", arguments.precision).output)
    device, precision = plan["settings"]["device"], plan["settings"]["precision"]
    races = {title: pair for title, (_, pair) in on_a_cpu.items()} | gpu_races(device == "GPU") | QWEN_RACES
    models = {title: model for title, (model, _) in on_a_cpu.items()}
    models |= {title: getattr(arguments, title.split("-")[0]) for title in gpu_races(True)}
    usual = (
        gpu_races(True) if device == "GPU" else [title for title in on_a_cpu if not title.startswith(("exact", "lora"))]
    )
    titles = arguments.races or [title for title in usual if models[title]]
    print(f"On the {device}, in {precision}. Rates are tokens a second, or the machine's operations.")

    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ThreadPoolExecutor(32 if arguments.together else 1) as pool,
    ):
        qwen = Path(folder, "qwen3.5")
        models |= dict.fromkeys(QWEN_RACES, str(qwen))
        if QWEN_RACES.keys() & titles:
            Contender(arguments.peers, "write_qwen3_5", qwen, precision).finish()

        def start(title: str, name: str) -> Contender:
            tuned = Path(folder, Path(models[title]).name)
            is_ours = any(part in name for part in ("ctrl_ft", "saved_model", "llama_cpp"))
            needs_code = is_ours and name.startswith("sample") and title in on_a_cpu
            if needs_code and not tuned.exists():
                prepare(models[title], tuned, precision)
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
                        factor = 6 * MATRIX_WEIGHTS if other.name == "matmul_rate" else 1
                        print(ratio(ours, other, factor), flush=True)
        if "qwen3.5-lora" in titles:
            plan_against_the_peak(qwen, Path(folder, "run"))

    if "one-sample" in titles:
        for flags in ([], ["--precision=float32"]):
            runs = [ctrl_ft("generate", "--model", SMOLLM2, "--prompt=It", "--max_tokens=16", *flags) for _ in range(2)]
            print(
                f"a second {' '.join(['generate', *flags])}: {runs[1].seconds:.1f} s, {runs[1].peak_bytes / 1e9:.2f} GB"
            )


if __name__ == "__main__":
    main()
