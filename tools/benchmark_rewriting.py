"""Rewriting between two styles, learned from 1,000 unpaired rows.

    python tools/benchmark_rewriting.py PAIRS.csv --work FOLDER [--one_way] [--parts PART,PART] [TRAIN FLAG ...]

The table has two columns, whose titles are the codes, and each row has a sentence and a person's rewrite of it.
Training gets one side of each of 1,000 rows, and other rows are rewritten. The parts are:

    train   the run's time, memory and disk, beside its plan
    sheet   sheet.jsonl for a blind reader, with 50 rewrites by each of: the command, one greedy pass as an export does
            it, the prompted teacher, and the person
    race    sentences a second, against llama-server with as many candidates
"""

import argparse
import concurrent.futures
import functools
import json
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from benchmark_defaults import gguf_of, read, train
from control_sets import Rows
from measuring import llama_server

from ctrl_ft import api
from ctrl_ft.control.conditions import Labelled
from ctrl_ft.inference.loading import load_for_short_texts
from ctrl_ft.recovery.run import Run
from ctrl_ft.rewriting import rewriter
from ctrl_ft.rewriting.sentences import Task
from ctrl_ft.rewriting.teacher import Teacher
from ctrl_ft.settings import config
from ctrl_ft.weights.opening import open_model

ROWS = 1000
READ = 50
SLOTS = 32
MAX_TOKENS = 64


def by_llama_cpp(url: str, asked: rewriter.Asked) -> None:
    """Have llama-server write one candidate."""
    sentence, (code,) = asked
    body = {
        "messages": [{"role": "user", "content": sentence}],
        "chat_template_kwargs": {"control_code": code},
        "temperature": rewriter.RETRY_TEMPERATURE,
        "max_tokens": MAX_TOKENS,
    }
    urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()).read()


@dataclass(frozen=True)
class Benchmark:
    pairs: Rows
    work: Path
    is_one_way: bool
    raced: int
    flags: list[str]

    @property
    def run(self) -> Path:
        return self.work / "run"

    @functools.cached_property
    def _trained(self) -> list[Labelled]:
        codes = list(self.pairs[0])
        return [Labelled((codes[at % 2],), pair[codes[at % 2]]) for at, pair in enumerate(self.pairs[:ROWS])]

    def _unseen(self, count: int) -> dict[Task, str]:
        """Tasks from rows that training did not have, each with the person's rewrite."""
        codes = list(self.pairs[0])
        people = {}
        for at, pair in enumerate(self.pairs[ROWS : ROWS + count]):
            old, new = codes if self.is_one_way or at % 2 else reversed(codes)
            people[Task(pair[old], (old,), (new,))] = pair[new]
        return people

    def train(self) -> None:
        train([{"text": row.text, "code": row.codes[0]} for row in self._trained], self.run, "--rewrite", *self.flags)

    def _by_the_teacher(self, tasks: list[Task]) -> list[tuple[str, str]]:
        model = open_model(Run(self.run).read()["settings"]["teacher"])
        engine = load_for_short_texts(model, config.Hardware())
        teacher = Teacher(model, engine.finish, open_model(str(self.run)).codes, self._trained)
        by_code = sorted(tasks, key=lambda task: task.new)  # Those of one code share the start of their prompt.
        drafts_of = dict(zip(by_code, teacher.drafts(by_code), strict=True))
        return [("teacher", "".join(drafts_of[task])) for task in tasks]

    def _by_the_model(self, tasks: list[Task]) -> list[list[tuple[str, str]]]:
        texts = [task.sentence for task in tasks]
        codes = [task.new[0] for task in tasks]
        model = api.load(self.run)
        chosen = model.rewrite(texts, codes)
        return [
            [("command, marked as failed" if each.fault else "command", each.text) for each in chosen],
            [("one pass", each.text) for each in model.generate(texts, codes, chat=True, temperature=0)],
        ]

    def sheet(self) -> None:
        people = self._unseen(READ)
        tasks = list(people)
        of_people = [("people", text) for text in people.values()]
        items = [
            {"system": system, "shown": f"[to {task.new[0]}] {task.sentence} => {text}"}
            for rewrites in (*self._by_the_model(tasks), self._by_the_teacher(tasks), of_people)
            for task, (system, text) in zip(tasks, rewrites, strict=True)
        ]
        (self.work / "sheet.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))

    def race(self) -> None:
        """Each runtime has its model loaded. llama.cpp writes the candidates that we asked for, and judges none."""
        tasks = list(self._unseen(self.raced))
        texts = [task.sentence for task in tasks]
        codes = [task.new[0] for task in tasks]
        model = api.load(self.run)
        model.rewrite(texts[0], codes[0])
        with mock.patch.object(rewriter, "generate_rewrites", wraps=rewriter.generate_rewrites) as watched:
            began = time.perf_counter()
            model.rewrite(texts, codes)
            print(f"ctrl-ft: {len(tasks) / (time.perf_counter() - began):.2f} sentences a second", flush=True)
        candidates = [asked for call in watched.call_args_list for asked in call.args[2]]
        del model, watched

        file, _ = gguf_of(self.run)
        with llama_server(file, SLOTS) as url, concurrent.futures.ThreadPoolExecutor(SLOTS) as clients:
            began = time.perf_counter()
            list(clients.map(functools.partial(by_llama_cpp, url), candidates))
            rate = len(tasks) / (time.perf_counter() - began)
        print(f"llama.cpp: {rate:.2f} sentences a second, for {len(candidates):,} candidates", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--parts", default="train,sheet")
    parser.add_argument("--one_way", action="store_true", help="Rewrite only from the first column to the second.")
    parser.add_argument("--raced", type=int, default=1000, help="The sentences of the race.")
    given, flags = parser.parse_known_args()
    given.work.mkdir(parents=True, exist_ok=True)
    benchmark = Benchmark(read(given.pairs), given.work, given.one_way, given.raced, flags)
    for part in given.parts.split(","):
        getattr(benchmark, part)()


if __name__ == "__main__":
    main()
