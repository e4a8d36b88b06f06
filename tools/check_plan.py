"""Hold `plan` against XLA's GPU compiler, on a machine without a GPU.

    python tools/check_plan.py --compiler PYTHON [CASE ...]

For each case, the real step or decoder is lowered with weights of zeros and compiled for the card. PYTHON has the
packages of tools/compiler.txt. Nothing is executed, and the runtime's own gigabyte is left out on both sides. It fails
if a program does not compile, or if the plan is more than 15% off.
"""

import argparse
import dataclasses
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from ctrl_ft.families import FAMILIES
from ctrl_ft.families.family import Config
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.planning import cards
from ctrl_ft.planning.plan import Plan
from ctrl_ft.planning.planner import Planner
from ctrl_ft.recovery.progress import Progress
from ctrl_ft.runtime import process
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.training.resolved import ResolvedRun
from ctrl_ft.weights.pretrained import Pretrained

TOLERANCE = 0.15
SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
SIZES += "num_key_value_heads", "head_dim", "tie_word_embeddings", "max_position_embeddings"
MODELS = {
    "gpt2": ("gpt2", {}),
    "ctrl": ("ctrl", {}),
    "smollm2": ("llama", dict(zip(SIZES, (49152, 576, 1536, 30, 9, 3, 64, True, 8192), strict=True))),
    "qwen3-8b": ("qwen3", dict(zip(SIZES, (151936, 4096, 12288, 36, 32, 8, 128, False, 40960), strict=True))),
}
FOUR = "V100-16GB", "T4", "A100-40GB", "H100"
STEPS: dict[str, dict[str, Any]] = {
    **{f"gpt2-{card}": {"model": "gpt2", "card": card, "batch_size": 32, "sequence_len": 256} for card in FOUR},
    "smollm2-A100": {"model": "smollm2", "card": "A100-40GB", "batch_size": 16, "sequence_len": 512},
    "smollm2-T4": {"model": "smollm2", "card": "T4", "batch_size": 8, "sequence_len": 1024},
    "qwen3-8b-A4000": {
        "model": "qwen3-8b",
        "card": "A4000",
        "sequence_len": 2048,
        "method": "lora",
        "quantize": "int4",
    },
    "ctrl-2xV100": {"model": "ctrl", "card": "V100-16GB", "sequence_len": 256, "optimizer": "adamw"}
    | {"cards": 2, "strategy": "sharded"},
}
DECODERS = {f"decoder-{card}": card for card in FOUR}
Compile = Callable[[str, Sequence[str]], list[dict[str, Any]]]


def architecture_of(model: str) -> Architecture:
    family, sizes = MODELS[model]
    return dataclasses.replace(FAMILIES[family].read(Config(family, sizes)), code_rows=24)


def built(architecture: Architecture, setup: Any, half_weights: bool) -> Any:
    from ctrl_ft.model import quantized
    from ctrl_ft.model.transformer import Transformer

    def as_zeros(rounded: Any, matrix: np.ndarray) -> list[np.ndarray]:
        return [np.zeros((len(matrix), *part.shape[1:]), part.dtype) for part in rounded(matrix[:1])]

    model = Transformer(architecture, setup)
    zeros = {name: np.broadcast_to(np.float32(0), shape) for name, shape in architecture.shapes().items()}
    with mock.patch.object(quantized, "_by_rows", as_zeros):
        return model.load(zeros, trained_type="bfloat16" if half_weights else "float32")


def lowered(function: Any, *inputs: Any) -> str:
    tf = process.import_tensorflow()
    with mock.patch.object(tf.config, "get_visible_devices", lambda kind: ["a card"]):
        return str(function.experimental_get_compiler_ir(*inputs)(stage="stablehlo"))


def step_of(architecture: Architecture, settings: config.Plan, plan: Plan) -> Any:
    from ctrl_ft.model.loss import Tile
    from ctrl_ft.training import objectives, state, step

    settled = {"optimizer": plan.optimizer, "learning_rate": 1e-3, "warmup_steps": 0}
    resolved = ResolvedRun(settings, Recipe(), plan).with_options(**settled)
    model = built(architecture, state.setup_for(resolved), plan.half_weights)
    strategy = process.import_tensorflow().distribute.OneDeviceStrategy("/CPU:0")
    with mock.patch.object(step.Step, "_on_replicas", lambda self, function: function):
        return state.step_for(
            model,
            objectives.NextToken(model.softmax, Tile(plan.loss_chunk, plan.vocabulary_slice)),
            strategy,
            resolved,
            Progress(),
        )


def as_one_program(planner: Planner, plan: Plan, compile_: Compile) -> int:
    """The step's variables, and the scratch memory of its largest program."""
    step = step_of(planner.architecture, planner.settings, plan)
    (sizes,) = compile_(planner.settings.card, [lowered(step.calls[0][0], step.feeder.send([]))])
    totals = step._accumulators.totals.values() if step._accumulators else []
    variables = [*(weight.value for weight in step.model.weights), *step.optimizer.variables, *totals]
    return sizes["temp"] + sum(v.shape.num_elements() * v.dtype.size for v in variables)


def block_by_block(planner: Planner, plan: Plan, compile_: Compile) -> int:
    """The planned variables, what each block's program hands on, and the most that any one program adds to those."""
    from ctrl_ft.runtime import graphs, sharding
    from ctrl_ft.training.accumulators import Accumulators

    tf, architecture = process.import_tensorflow(), planner.architecture
    alone = dataclasses.replace(plan, replicas=1, sharded=False, optimizer="adafactor")
    step = step_of(dataclasses.replace(architecture, blocks=architecture.blocks[:1]), planner.settings, alone)
    (block,), (recomputed,), table = step.model.blocks, step.model._recomputations, step.model.softmax.matrix
    batch = tf.nest.map_structure(lambda field: field[0], step.feeder.unpack(step.feeder.send([])).rows)
    x, hidden = (tf.zeros([*shape, architecture.width]) for shape in ([int(tf.size(batch.ids))], batch.ids.shape))
    weights = [list(map(tf.convert_to_tensor, v)) for v in (block.trainable_variables, block.non_trainable_variables)]
    inputs = x, *weights, batch.positions, None
    programs = [lowered(recomputed._forward, *inputs)]
    kept = recomputed._forward.get_concrete_function(*inputs).structured_outputs[1]
    programs.append(lowered(recomputed._backward, x, [tf.zeros(t.shape, t.dtype) for t in kept], *inputs))

    def head(hidden: Any, batch: Any) -> Any:
        names = *step._softmax_names, "loss_and_tokens"
        accumulators = Accumulators({name: step._accumulator_specs[name] for name in names})
        return step._head(accumulators, hidden, batch.targets, batch), accumulators.totals

    programs.append(lowered(graphs.compiled(head), hidden, batch))
    if plan.sharded:
        words = tf.zeros([plan.replicas, table.shape[0], table.shape[1] * table.value.dtype.size // 4 // plan.replicas])
        programs.append(lowered(sharding._joined, words, table.value.dtype, table.shape[1]))
    forward, *others = compile_(planner.settings.card, programs)
    most = max(sizes["temp"] + (sizes["argument"] + sizes["output"]) * plan.sharded for sizes in others)
    parts = planner.footprint.parts(plan)
    return parts["weights"] + parts["gradients"] + parts["optimizer"] + architecture.layers * forward["output"] + most


def check_step(options: dict[str, Any], compile_: Compile) -> tuple[str, int, int]:
    settings = config.Plan(**options)
    architecture = architecture_of(options["model"])
    planner = Planner(architecture, settings, cards.placement(settings), options["sequence_len"], settings.cards)
    plan = planner.plan()
    planned = planner.footprint.peak(plan) - planner.footprint.parts(plan)["runtime"]
    return plan.describe(), planned, (block_by_block if plan.by_block else as_one_program)(planner, plan, compile_)


def check_decoder(card: str, compile_: Compile) -> tuple[str, int, int]:
    """gpt2, for 32 rows of 1,024 tokens. The plan is the weights and the pool. It also reads the compiled program."""
    from ctrl_ft.inference.engine import Engine
    from ctrl_ft.inference.requests import make_requests
    from ctrl_ft.runtime.graphs import compiled

    tf, architecture = process.import_tensorflow(), architecture_of("gpt2")
    zeros, precision = architecture.shapes(), cards.placement(config.Plan(card=card)).precision
    source = Pretrained("gpt2", architecture, HuggingFaceTokenizer.of_bytes, lambda: lambda n: np.zeros(zeros[n], "f"))
    engine, programs = Engine(source, precision, compiles=True), []

    def lower(*inputs: Any) -> None:
        rows, samples, offsets = inputs
        given = rows, samples._replace(forbidden=np.zeros((len(rows.token), 257), bool)), offsets
        programs.append(lowered(compiled(engine.decoder._decode), *tf.nest.map_structure(tf.constant, given)))
        raise StopIteration

    scheduler = engine.scheduler()
    scheduler.waiting.extend(make_requests(source, [("a" * 300, None)] * 32, config.Sampling()))
    with mock.patch.multiple(engine.decoder, compiled_decode=lower, prefill=mock.Mock()), suppress(StopIteration):
        scheduler.step(1)
    (sizes,), pool = (
        compile_(card, programs),
        sum(int(tf.size(v)) * v.dtype.size for v in engine.decoder.pool.variables),
    )
    lines = sizes["program"].splitlines()
    counts = {
        "branches": sum(" conditional(" in line for line in lines),
        "loops of unknown length": sum(" while(" in line and "known_trip_count" not in line for line in lines),
        "copies of the cache": sum(
            bool(re.search(r"= \w+\[32,12,1024,64\]\S* (copy|transpose)\(", line)) for line in lines
        ),
        "paddings of the embedding": sum(bool(re.search(r"= \w+\[502\d\d,768\]\S* pad\(", line)) for line in lines),
    }
    found = sizes["argument"] + sizes["temp"] + sizes["output"] - sizes["alias"]
    how = ", ".join(f"{count} {name}" for name, count in counts.items())
    if any(counts.values()):
        sys.exit(f"The decoder for {card} has {how}.")
    return how, engine.model.bytes_held + pool, found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=[*STEPS, *DECODERS], help=", ".join([*STEPS, *DECODERS]))
    parser.add_argument("--compiler", required=True)
    parser.add_argument("--set", default="{}", help="options of plan to lay over each case, as JSON")
    arguments = parser.parse_intermixed_args()
    process.own()
    process.import_tensorflow()

    def compile_(card: str, programs: Sequence[str]) -> list[dict[str, Any]]:
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, f"{index}.mlir") for index in range(len(programs))]
            for path, program in zip(paths, programs, strict=True):
                path.write_text(program)
            script, capability = Path(__file__).with_name("compile_for_card.py"), cards.CARDS[card].capability
            output = subprocess.check_output([arguments.compiler, script, str(capability), *paths], text=True)
            texts = (path.with_suffix(".hlo").read_text() for path in paths)
            return [json.loads(line) | {"program": text} for line, text in zip(output.splitlines(), texts, strict=True)]

    is_off = False
    for case in arguments.cases:
        if case in DECODERS:
            how, planned, found = check_decoder(DECODERS[case], compile_)
        else:
            how, planned, found = check_step(STEPS[case] | json.loads(arguments.set), compile_)
        is_off |= abs(planned / found - 1) > TOLERANCE
        print(f"{case}: plan {planned / 1e9:.2f} GB, compiler {found / 1e9:.2f} GB, {how}", flush=True)
    sys.exit(is_off)


if __name__ == "__main__":
    main()
