"""Rewriting between two styles, learned from 1,000 unpaired rows, as a sheet for a blind reader.

    python tools/benchmark_rewriting.py PAIRS.csv --work FOLDER [--one_way] [TRAIN FLAG ...]

The table has two columns, whose titles are the codes, and each row has a sentence and a person's rewrite of it.
Training gets one side of each of 1,000 rows. 50 other rows are rewritten: by the command, in one greedy pass as an
export does it, and by the prompted teacher. sheet.jsonl has those, and the person's.
"""

import argparse
import json
import time
from pathlib import Path

from benchmark_defaults import READ, read, train

from ctrl_ft import api
from ctrl_ft.control.conditions import Labelled
from ctrl_ft.inference.loading import load_for_short_texts
from ctrl_ft.recovery.run import Run
from ctrl_ft.rewriting.sentences import Task
from ctrl_ft.rewriting.teacher import Teacher
from ctrl_ft.settings import config
from ctrl_ft.weights.opening import open_model

ROWS = 1000


def by_the_teacher(run: Path, rows: list[Labelled], tasks: list[Task]) -> list[str]:
    model = open_model(Run(run).read()["settings"]["teacher"])
    engine = load_for_short_texts(model, config.Hardware())
    teacher = Teacher(model, engine.finish, open_model(str(run)).codes, rows)
    by_code = sorted(tasks, key=lambda task: task.new)  # Those of one code share the start of their prompt.
    drafts_of = dict(zip(by_code, teacher.drafts(by_code), strict=True))
    return ["".join(drafts_of[task]) for task in tasks]


def by_the_model(run: Path, tasks: list[Task]) -> dict[str, list[str]]:
    texts = [task.sentence for task in tasks]
    codes = [task.new[0] for task in tasks]
    model = api.load(run)
    one_pass = model.generate(texts, codes, chat=True, temperature=0)
    began = time.perf_counter()
    chosen = model.rewrite(texts, codes)
    print(f"{len(tasks) / (time.perf_counter() - began):.2f} sentences a second")
    print(*(f"marked as failed: {each.text} ({each.fault})" for each in chosen if each.fault), sep="\n", flush=True)
    return {"command": [each.text for each in chosen], "one pass": [each.text for each in one_pass]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--one_way", action="store_true", help="Rewrite only from the first column to the second.")
    given, flags = parser.parse_known_args()
    given.work.mkdir(parents=True, exist_ok=True)
    pairs = read(given.pairs)
    codes = list(pairs[0])
    rows = [Labelled((codes[at % 2],), pair[codes[at % 2]]) for at, pair in enumerate(pairs[:ROWS])]
    run = given.work / "run"
    train([{"text": row.text, "code": row.codes[0]} for row in rows], run, "--rewrite", *flags)

    tasks = []
    people = []
    for at, pair in enumerate(pairs[ROWS : ROWS + READ]):
        old, new = codes if given.one_way or at % 2 else reversed(codes)
        tasks.append(Task(pair[old], (old,), (new,)))
        people.append(pair[new])
    systems = {**by_the_model(run, tasks), "teacher": by_the_teacher(run, rows, tasks), "people": people}
    items = [
        {"system": system, "shown": f"[to {task.new[0]}] {task.sentence} => {text}"}
        for system, texts in systems.items()
        for task, text in zip(tasks, texts, strict=True)
    ]
    (given.work / "sheet.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))


if __name__ == "__main__":
    main()
