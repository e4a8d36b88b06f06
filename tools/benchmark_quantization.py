"""What 8 and 4 bits cost in perplexity, and what a model of Qwen3-8B's shape needs in memory.

    python tools/benchmark_quantization.py int8 BOOK.txt
    python tools/benchmark_quantization.py int4 BOOK.txt --work FOLDER
    python tools/benchmark_quantization.py memory

`memory` loads random weights as `train` does, tensor by tensor, and takes one step. It reads and writes no file.
"""

import argparse
import json
import resource
from pathlib import Path

import numpy as np
from check_plan import architecture_of
from measuring import ctrl_ft

from ctrl_ft.data.records.store import VALIDATION, Records
from ctrl_ft.data.windows.window import blank_row
from ctrl_ft.inference.loading import Use, load_engine
from ctrl_ft.planning.planner import Planner
from ctrl_ft.recovery.progress import Progress
from ctrl_ft.runtime import placement, process, strategies
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.training.resolved import ResolvedRun
from ctrl_ft.weights.opening import open_model
from ctrl_ft.weights.pretrained import Weights

TRAINING = "--model=HuggingFaceTB/SmolLM2-360M", "--method=lora", "--steps=16", "--batch_size=2", "--validate_every=99"


def int8(book: Path) -> None:
    """As a CPU writes by default, on 12 passages of 128 tokens from the middle of the book."""
    text = book.read_text(encoding="utf-8")
    for model in map(open_model, ("HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2")):
        passages = [(None, ids) for ids in model.tokenizer.encode(text[len(text) // 2 :])[:1536].reshape(12, 128)]
        engines = (load_engine(model, config.Hardware(precision=kind), Use.GENERATING) for kind in ("float32", "auto"))
        exact, rounded = (np.exp(-engine.score(passages).sum() / 1536) for engine in engines)
        print(f"{model.name}: {exact:.2f} in float32, {rounded:.2f} in int8 ({rounded / exact - 1:+.1%})", flush=True)


def int4(book: Path, work: Path) -> None:
    """As it was trained, and as it is saved: with the adapters merged into the weights that were never rounded."""
    for quantize in ("none", "int4"):
        run = work / quantize
        ctrl_ft("train", *TRAINING, f"--input=Book={book}", "--quantize", quantize, "--noshow_samples", "--output", run)
        trained = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["validation_loss"]
        held = [("Book", piece.tokens) for piece in Records(run / "records").sample(VALIDATION, "Book", 16, 120)]
        engine = load_engine(open_model(str(run)), config.Hardware(precision="float32"), Use.SCORING)
        merged = -engine.score(held).sum() / sum(len(tokens) for _, tokens in held)
        print(f"--quantize {quantize}: {np.exp(trained):.2f} as trained, {np.exp(merged):.2f} merged", flush=True)


def memory() -> None:
    settings = config.Train(method="lora", quantize="int4", batch_size=1, sequence_len=256, memory_limit="9GB")
    architecture, place = architecture_of("qwen3-8b"), placement.place(settings)
    from ctrl_ft.model.loss import Tile
    from ctrl_ft.model.transformer import Transformer
    from ctrl_ft.training import objectives, state

    planner, shapes = Planner(architecture, settings, place, 256), architecture.shapes()
    plan, noise = planner.plan(), np.random.default_rng(0).normal(0, 0.02, 2**20 + 1).astype(np.float32)
    resolved = ResolvedRun(settings, Recipe(), plan).with_options(optimizer=plan.optimizer)
    weights = Weights("random", shapes, lambda name: np.resize(noise, shapes[name]))
    model = Transformer(architecture, state.setup_for(resolved)).load(weights, compact=True)
    step = state.step_for(
        model,
        objectives.NextToken(model.softmax, Tile(plan.loss_chunk, plan.vocabulary_slice)),
        strategies.make_strategy(settings, place),
        resolved,
        Progress(),
    )
    ids = np.arange(256, dtype=np.int32)
    row = blank_row(256)._replace(ids=ids, targets=ids + 1, weights=np.ones(256, np.float32))
    with process.returning_freed_memory():
        loss = float(step(step.feeder.send([row], 1e-3))[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(f"loss {loss:.2f}, peak {peak / 1e9:.2f} GB, planned {planner.footprint.peak(plan) / 1e9:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["int8", "int4", "memory"])
    parser.add_argument("book", type=Path, nargs="?")
    parser.add_argument("--work", type=Path)
    arguments = parser.parse_args()
    process.own()
    if arguments.part == "memory":
        memory()
    elif arguments.part == "int8":
        int8(arguments.book)
    else:
        int4(arguments.book, arguments.work)


if __name__ == "__main__":
    main()
