"""Each whole command, from start to exit, at a small size and at ten times that, beside its peer where it has one.

    python tools/benchmark_commands.py TABLE.csv PAIRS.csv --work FOLDER --peers PYTHON [COMMAND ...]

The table has the columns `text` and `code`, and 1,000 rows or more. The pairs are as for benchmark_rewriting.py.
The base is SmolLM2-135M. It needs llama-server. A run that is already in the work folder is used again.
"""

import argparse
import concurrent.futures
import csv
import functools
import itertools
import json
import shutil
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmark_defaults import completions, gguf_of, read
from control_sets import Rows
from measuring import ctrl_ft, llama_server, measure, serving

MODEL = "HuggingFaceTB/SmolLM2-135M"
TOOLS = Path(__file__).parent
TRAINED = 1000  # The rows of the run that the other commands use.
MAX_TOKENS = 48
CLIENTS = 8
SLOTS = 32
# The small size of each command, and what it counts.
SIZES = {
    "plan": (100, "rows"),
    "build_records": (10_000, "rows"),
    "train": (100, "rows"),
    "evaluate": (100, "training rows"),
    "export": (100, "training rows"),
    "generate": (40, "samples"),
    "serve": (40, "requests"),
    "synthesize": (40, "rows"),
    "attribute": (1000, "rows"),
    "rewrite": (20, "sentences"),
}

Seconds = tuple[float, float | None]  # Ours, and the peer's.


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def ask_in_parallel(url: str, body: dict, count: int) -> None:
    def ask(_: int) -> None:
        request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        urllib.request.urlopen(request).read()

    with concurrent.futures.ThreadPoolExecutor(CLIENTS) as clients:
        list(clients.map(ask, range(count)))


@dataclass(frozen=True)
class Benchmark:
    rows: Rows
    pairs: Rows
    work: Path
    peers: str

    def _fresh(self, name: str) -> Path:
        """A path in an empty folder."""
        folder = self.work / "outputs"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return folder / name

    def _table(self, rows: Rows, count: int, name: str = "rows") -> Path:
        """A table of so many rows. Where they repeat, a number keeps their texts distinct."""
        path = self.work / f"{name}-{count}.csv"
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            for number, row in enumerate(itertools.islice(itertools.cycle(rows), count)):
                writer.writerow(row if number < len(rows) else row | {"text": f"{row['text']} {number // len(rows)}"})
        return path

    def _train(self, count: int) -> float:
        table = self._table(self.rows, count)
        return ctrl_ft("train", "--model", MODEL, "--input", table, "--output", self.work / f"run-{count}").seconds

    def _run(self, count: int = TRAINED) -> Path:
        run = self.work / f"run-{count}"
        if not (run / "model").exists():
            self._train(count)
        return run

    @functools.cached_property
    def _code(self) -> str:
        return self.rows[0]["code"]

    def plan(self, count: int) -> Seconds:
        return ctrl_ft("plan", "--model", MODEL, "--input", self._table(self.rows, count)).seconds, None

    def build_records(self, count: int) -> Seconds:
        table = self._table(self.rows, count)
        return ctrl_ft("build_records", "--model", MODEL, "--input", table, "--output", self._fresh("r")).seconds, None

    def train(self, count: int) -> Seconds:
        """The peer scores as many tokens as our tuning did."""
        run = self.work / f"run-{count}"
        shutil.rmtree(run, ignore_errors=True)
        ours = self._train(count)
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        tokens = sum(line.get("tokens", 0) for line in lines)
        table = self._table(self.rows, count)
        return ours, measure(self.peers, TOOLS / "peer_training.py", MODEL, table, tokens, self._fresh("m")).seconds

    def evaluate(self, count: int) -> Seconds:
        return ctrl_ft("evaluate", "--model", self._run(count)).seconds, None

    def export(self, count: int) -> Seconds:
        flags = "--model", self._run(count), "--format=gguf", "--quantize=int8"
        return ctrl_ft("export", *flags, "--output", self._fresh("gguf")).seconds, None

    def generate(self, count: int) -> Seconds:
        flags = "--model", self._run(), "--control_code", self._code, "--prompt=", f"--max_tokens={MAX_TOKENS}"
        ours = ctrl_ft("generate", *flags, f"--samples={count}").seconds
        file, text_of = gguf_of(self._run())

        def by_the_peer() -> None:
            with llama_server(file, SLOTS) as url:
                completions(url, [text_of[self._code]] * count, n_predict=MAX_TOKENS)

        return ours, timed(by_the_peer)

    def serve(self, count: int) -> Seconds:
        """From starting the server to its last answer."""
        run = self._run()
        file, text_of = gguf_of(run)
        body = {"max_tokens": MAX_TOKENS, "temperature": 0.8}

        def by_us() -> None:
            with serving(str(run)) as (url, _):
                ask_in_parallel(f"{url}/v1/completions", body | {"prompt": "", "control_code": self._code}, count)

        def by_the_peer() -> None:
            with llama_server(file, CLIENTS) as url:
                ask_in_parallel(f"{url}/v1/completions", body | {"prompt": text_of[self._code]}, count)

        return timed(by_us), timed(by_the_peer)

    def synthesize(self, count: int) -> Seconds:
        flags = "--model", self._run(), f"--rows={count}", "--seed=0"
        return ctrl_ft("synthesize", *flags, "--output", self._fresh("rows.csv")).seconds, None

    def attribute(self, count: int) -> Seconds:
        table = self._table(self.rows[TRAINED:], count, "unseen")
        ours = ctrl_ft("attribute", "--model", self._run(), "--input", table, "--output", self._fresh("labelled.csv"))
        peer = self.peers, TOOLS / "peer_labelling.py"
        classifiers = self.work / "classifiers.pickle"
        if not classifiers.exists():
            measure(*peer, "fit", self._table(self.rows, TRAINED), classifiers)
        return ours.seconds, measure(*peer, "label", table, classifiers, self._fresh("labelled.csv")).seconds

    def rewrite(self, count: int) -> Seconds:
        """The model learns from given pairs. The peer writes one greedy candidate, and checks nothing."""
        source, target = self.pairs[0]
        run = self.work / "rewriter"
        if not (run / "model").exists():
            flags = "--model", MODEL, "--prompt_column", source, "--text_column", target, "--rewrite"
            ctrl_ft("train", *flags, "--input", self._table(self.pairs, TRAINED // 2, "pairs"), "--output", run)
        texts = [{"text": pair[source]} for pair in self.pairs[TRAINED:][:count]]
        table = self._table(texts, count, "sources")
        ours = ctrl_ft("rewrite", "--model", run, "--input", table, "--output", self._fresh("rewritten.csv")).seconds
        file, _ = gguf_of(run)

        def rewrite_one(url: str, row: dict[str, str]) -> None:
            body = {"messages": [{"role": "user", "content": row["text"]}], "temperature": 0, "max_tokens": MAX_TOKENS}
            urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()).read()

        def by_the_peer() -> None:
            with llama_server(file, SLOTS) as url, concurrent.futures.ThreadPoolExecutor(SLOTS) as clients:
                list(clients.map(functools.partial(rewrite_one, url), texts))

        return ours, timed(by_the_peer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("commands", nargs="*", default=list(SIZES))
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--peers", required=True, help="A Python that has the packages of tools/peers.txt.")
    given = parser.parse_intermixed_args()
    given.work.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(read(given.table), read(given.pairs), given.work, given.peers)
    for command in given.commands:
        small, unit = SIZES[command]
        for count in (small, 10 * small):
            ours, theirs = getattr(benchmark, command)(count)
            beside = f", the peer {theirs:.1f} s ({ours / theirs:.2f})" if theirs else ""
            print(f"{command}, {count:,} {unit}: {ours:.1f} s{beside}", flush=True)


if __name__ == "__main__":
    main()
