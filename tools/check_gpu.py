"""Do on this machine's GPU all that a user would, through the real commands, and print a table of what held.

    python tools/check_gpu.py [--ctrl FOLDER] [SCENARIO ...]

It needs no network. Scenarios run side by side, so pass fewer --jobs on a small card. Without a GPU it runs on the CPU,
and skips what cannot happen there. With --ctrl, such as the folder that benchmark_memory.py makes, it also runs CTRL's
recipes.
"""

import argparse
import concurrent.futures
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ctrl_ft.messages import console
from ctrl_ft.runtime import gpus

CONFIGS = Path(__file__).parents[1] / "configs"
TINY = "--model=scratch --layers=2 --width=128 --heads=2 --sequence_len=64 --steps=20 --validate_every=20".split()  # noqa: SIM905
TINY += ["--checkpoint_every=10", "--noshow_samples"]
LARGE = [*TINY, "--layers=4", "--width=1024", "--heads=16", "--context=1024", "--sequence_len=1024", "--steps=2"]
FLOAT32, ON_CPU = "--precision=float32", {"CUDA_VISIBLE_DEVICES": "-1"}

# Each of these stands in for something that one machine lacks, and then runs `train`.
TRAIN = "\nimport runpy; runpy.run_module('ctrl_ft.train', run_name='__main__')"
HALVED_CARD = """
import dataclasses
from ctrl_ft.runtime import placement, process
process.own()
tf, place = process.import_tensorflow(), placement.place
halves = [tf.config.LogicalDeviceConfiguration(1000)] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], halves)
tf.config.list_logical_devices()
placement.place = lambda settings: dataclasses.replace(place(settings), devices=("/GPU:0", "/GPU:1"))"""
WRONG_PLAN = """
from ctrl_ft.planning.footprint import Footprint
Footprint.peak = lambda *_: 1"""
GROUPED_KEYS = """
import dataclasses
from ctrl_ft.families.llama import Llama
sized = Llama.sized
Llama.sized = lambda *sizes: dataclasses.replace(sized(*sizes), kv_heads=1)"""
USE_SAVED_MODEL = """
import sys, tensorflow as tf
signature = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
print(signature(prompt=tf.constant(["whale"]), control_code=tf.constant(["Sea"]))["text"].numpy()[0])"""


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


class Ended(NamedTuple):
    output: str
    log: str
    gpu_bytes: int  # The most that the driver counted for the process.


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Failed(problem)


def gpu_bytes_of(pid: int) -> int:
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = (line.split(", ") for line in subprocess.check_output(query, text=True).splitlines())
    return sum(int(used) << 20 for own, used in rows if own == str(pid))


class Checks:
    """Each public method is a scenario, and returns what it found."""

    def __init__(self, work: Path, ctrl: str | None) -> None:
        self._work, self._ctrl, self._gpus = work, ctrl, len(gpus.visible())
        self._locks: dict[str, threading.Lock] = {}
        rng, words = random.Random(0), {"Sea": ["whale", "ship", "sail", "wave"], "Sums": ["12", "365", "42", "7"]}
        with (work / "rows.jsonl").open("w") as file:  # Short documents, so that rows pack several.
            for code in rng.choices(list(words), k=2000):
                text = " ".join(rng.choices(words[code], k=rng.randint(1, 30)))
                print(json.dumps({"code": code, "text": text}), file=file)

    def _run(
        self, *arguments: object, env: dict[str, str] | None = None, status: int = 0, watch: bool = False
    ) -> Ended:
        environment = os.environ | {"TF_FORCE_GPU_ALLOW_GROWTH": "true"} | (env or {})
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        peak = 0
        with subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, text=True, **pipes) as process:
            while True:
                try:
                    output, log = process.communicate(timeout=0.5)
                    break
                except subprocess.TimeoutExpired:
                    peak = max(peak, gpu_bytes_of(process.pid)) if watch else 0
        require(process.returncode == status, f"exit status {process.returncode}: {log[-600:]}")
        return Ended(output, log, peak)

    def _command(self, *arguments: object, **how: object) -> Ended:
        return self._run("-m", "ctrl_ft", *arguments, **how)

    def _train(self, name: str, *flags: object, prelude: str = "", **how: object) -> Ended:
        where = f"--input={self._work}/rows.jsonl", f"--output={self._work / name}"
        return self._run("-c", prelude + TRAIN, *flags, *where, **how)

    def _reference(self, name: str = "cpu") -> Path:
        """A float32 run that several scenarios share, on the CPU or on the default device."""
        with self._locks.setdefault(name, threading.Lock()):
            if not (self._work / name / "model").exists():
                self._train(name, *TINY, FLOAT32, env=ON_CPU if name == "cpu" else None)
        return self._work / name

    def _losses(self, run: str | Path) -> list[float]:
        lines = map(json.loads, (self._work / run / "metrics.jsonl").read_text().splitlines())
        return [line.get("loss", line.get("validation_loss")) for line in lines]

    def _near_the_cpu(self, run: str | Path, tolerance: float, reference: str | None = None) -> str:
        pairs = zip(self._losses(run), self._losses(reference or self._reference()), strict=True)
        gap = max(abs(a - b) for a, b in pairs)
        require(gap < tolerance, f"losses are {gap:.0e} from the CPU's")
        return f"losses within {gap:.0e} of the CPU's in float32"

    def _rewound(self, source: Path, name: str) -> None:
        shutil.copytree(source, self._work / name, ignore=shutil.ignore_patterns("model", "step-*20"))

    def _needs_a_gpu(self) -> None:
        if not self._gpus:
            raise Skipped("needs a GPU")

    def _within_limit(self, name: str, limit: float, *flags: object) -> str:
        self._needs_a_gpu()
        ended = self._train(name, *flags, watch=True)
        shutil.rmtree(self._work / name)
        require("Out of memory" not in ended.log, "the plan did not fit")
        require(0 < ended.gpu_bytes <= limit, f"the driver counted {ended.gpu_bytes / 1e9:.2f} GB")
        return f"the driver counted {ended.gpu_bytes / 1e9:.2f} GB of {limit / 1e9:g}"

    def _recipe(self, gigabytes: int, limit: float) -> str:
        if not self._ctrl:
            raise Skipped("needs --ctrl")
        flags = f"--config={CONFIGS}/ctrl-{gigabytes}gb.toml", f"--model={self._ctrl}", "--steps=2"
        return self._within_limit(f"ctrl-{gigabytes}", limit, *flags)

    def ctrl_16gb(self) -> str:
        return self._recipe(16, 15e9)

    def ctrl_4gb(self) -> str:
        return self._recipe(4, 4e9)

    def out_of_memory(self) -> str:
        self._needs_a_gpu()
        log = self._train("full", *LARGE, "--batch_size=32", "--memory_limit=4GB", prelude=WRONG_PLAN).log
        require("Out of memory" in log, "it never ran out")
        require(None not in self._losses("full"), "a loss is not finite")
        return f"finished after {log.count('Out of memory')} new starts"

    def memory_limit(self) -> str:
        return self._within_limit("limited", 3e9, *LARGE, "--batch_size=32", "--memory_limit=3GB")

    def plan(self) -> str:
        self._needs_a_gpu()
        flags = [*LARGE, "--batch_size=16"]
        planned = json.loads(self._command("plan", *flags, "--json").output)["peak_bytes"]
        used = self._train("planned", *flags, watch=True).gpu_bytes
        found = f"planned {planned / 1e9:.2f} GB, and the driver counted {used / 1e9:.2f}"
        require(0.8 * used < planned < 1.3 * used, found)
        return found

    def float32(self) -> str:
        return self._near_the_cpu(self._reference("default"), 1e-3)

    def bfloat16(self) -> str:
        log = self._train("bfloat16", *TINY, "--precision=bfloat16", "--show_samples").log
        require("is not used" not in log, "flash attention failed its check")
        kernel = "flash" if "with flash attention" in log else "plain"
        return f"{kernel} attention, {self._near_the_cpu('bfloat16', 2e-2)}"

    def float16(self) -> str:
        self._train("float16", *TINY, "--precision=float16", "--recompute", "--micro_batch_size=3")
        return self._near_the_cpu("float16", 5e-3)

    def llama(self) -> str:
        flags = [*TINY, "--family=llama", "--show_samples"]
        self._train("llama-cpu", *flags[:-1], FLOAT32, prelude=GROUPED_KEYS, env=ON_CPU)
        log = self._train("llama", *flags, "--precision=bfloat16", prelude=GROUPED_KEYS).log
        require("is not used" not in log, "flash attention failed its check")
        return f"with grouped keys, {self._near_the_cpu('llama', 2e-2, reference='llama-cpu')}"

    def deterministic(self) -> str:
        flags = [*TINY, "--precision=bfloat16", "--dropout=0.1", "--deterministic"]
        self._train("first", *flags)
        self._rewound(self._work / "first", "resumed")
        self._train("resumed", *flags)
        weights = [next(self._work.glob(f"{run}/model/*.safetensors")).read_bytes() for run in ("first", "resumed")]
        require(self._losses("first") == self._losses("resumed") and weights[0] == weights[1], "the runs differ")
        return "a resumed run ends bit for bit as the whole one"

    def moved_to_the_cpu(self) -> str:
        self._rewound(self._reference("default"), "moved")
        self._train("moved", *TINY, FLOAT32, env=ON_CPU)
        return self._near_the_cpu("moved", 1e-3)

    def _lora(self, quantize: str) -> str:
        flags = "--layers=25", "--method=lora", f"--quantize={quantize}", "--show_samples", "--distill_steps=4"
        self._train(quantize, *TINY, *flags)
        first, *_, last, _ = self._losses(quantize)
        require(last < first, f"the loss went from {first:.2f} to {last:.2f}")
        return f"the loss went from {first:.2f} to {last:.2f}"

    def lora_in_8_bits(self) -> str:
        return self._lora("int8")

    def lora_in_4_bits(self) -> str:
        return self._lora("int4")

    def _mirrored(self, all_reduce: str, strategy: str = "mirrored", **how: object) -> Ended:
        flags = [*TINY, FLOAT32, f"--strategy={strategy}", f"--all_reduce={all_reduce}"]
        flags += [] if self._gpus else ["--cpu_replicas=2"]
        return self._train(
            all_reduce if strategy == "mirrored" else strategy,
            *flags,
            prelude=HALVED_CARD if self._gpus == 1 else "",
            **how,
        )

    def two_replicas(self) -> str:
        self._mirrored("ring")
        return self._near_the_cpu("ring", 1e-3)

    def sharded(self) -> str:
        self._mirrored("auto" if self._gpus > 1 else "ring", "sharded")
        return self._near_the_cpu("sharded", 1e-3)

    def nccl(self) -> str:
        self._needs_a_gpu()
        if self._gpus > 1:
            self._mirrored("nccl")
            return self._near_the_cpu("nccl", 1e-3)
        log = self._mirrored("nccl", status=1).log
        require("--all_reduce ring" in log and "Traceback" not in log, log[-600:])
        return "it refuses two halves of one card, and the message names --all_reduce ring"

    def two_workers(self) -> str:
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            cluster = {"worker": [f"127.0.0.1:{held.getsockname()[1]}" for held in (first, second)]}

        def work(index: int) -> None:
            env = {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})}
            self._train("workers", *TINY, FLOAT32, "--strategy=multi_worker", "--all_reduce=ring", env=env)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            list(pool.map(work, range(2)))
        return self._near_the_cpu("workers", 1e-3)

    def generate(self) -> str:
        flags = ["--model", self._reference(), FLOAT32, "--control_code=Sea:0.8,Sums:0.2", "--prompt=whale", "--json"]
        flags += ["--samples=5", "--max_tokens=300", "--penalty=1.2", "--top_k=0", "--top_p=0.9", "--seed=0"]
        exact = {"NVIDIA_TF32_OVERRIDE": "0"}
        here, on_cpu = (self._command("generate", *flags, env=env).output for env in (exact, ON_CPU))
        require(here == on_cpu and len(here.splitlines()) == 5, "its samples are not the CPU's")
        return "five seeded samples of a blend equal the CPU's"

    def evaluate(self) -> str:
        report = self._work / "report.html"
        self._command("evaluate", "--model", self._reference(), "--samples=4", "--output", report)
        ranked = self._command("attribute", "--model", self._reference(), "--text=whale ship", "--json").output
        require(report.exists() and len(json.loads(ranked)["codes"]) == 2, "a result is missing")
        return "wrote a report, and ranked the codes"

    def saved_model(self) -> str:
        saved, exact = self._work / "saved_model", {"NVIDIA_TF32_OVERRIDE": "0"}
        self._command("export", "--model", self._reference(), "--output", saved)
        here, on_cpu = (self._run("-c", USE_SAVED_MODEL, saved, env=env).output for env in (exact, ON_CPU))
        require(here == on_cpu, f"it writes {here!r} here and {on_cpu!r} on the CPU")
        return "it writes the same text here and on the CPU"


def outcome(scenario: Callable[[], str]) -> list[str]:
    began = time.monotonic()
    try:
        result, found = "ok", scenario()
    except Skipped as reason:
        result, found = "skipped", str(reason)
    except Failed as problem:
        result, found = "FAILED", str(problem)
    console.say(f"{scenario.__name__}: {result}, {found}")
    return [scenario.__name__, result, f"{time.monotonic() - began:.0f}", found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenarios", nargs="*", default=[name for name in vars(Checks) if not name.startswith("_")])
    parser.add_argument("--ctrl")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="scenarios at once")
    arguments, began = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as work, concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool:
        checks = Checks(Path(work), arguments.ctrl)
        rows = list(pool.map(outcome, [getattr(checks, name) for name in arguments.scenarios]))
    console.table(["scenario", "result", "seconds", "found"], rows)
    cards = ", ".join(gpu.name for gpu in gpus.visible())
    print(f"{time.monotonic() - began:.0f} s on {cards or 'the CPU'}.")
    sys.exit(any(result == "FAILED" for _, result, *_ in rows))


if __name__ == "__main__":
    main()
