"""What default settings make of 400 rows: the run's time and size, and its synthetic rows.

    python tools/benchmark_defaults.py TABLE.csv --work FOLDER [--plant] [PART ...]

The table has the columns `text` and `code`. Its first 400 rows are trained on, the next 400 are the real rows to
compare with, and the rest test a classifier. The parts are `train`, `synthesize` and `sentiment`. The last is for
reviews of films whose codes are `negative` and `positive`, and needs transformers and llama-server.
`synthesize` also writes sheet.jsonl, with 50 rows of each kind for a blind reader.
"""

import argparse
import csv
import json
import random
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import planting
from benchmark_control import PROMPTS, column, share, tfidf_is_right
from control_sets import SENTIMENTS, Rows, sentiments_of
from measuring import ctrl_ft, llama_server

from ctrl_ft import api
from ctrl_ft.text.variety import distinct_pairs

ROWS = 400
READ = 50
CELL = 48  # Samples for each sentiment and kind of prompt.


def read(path: Path) -> Rows:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@dataclass(frozen=True)
class Benchmark:
    rows: Rows
    details: set[str]  # Those that were planted in the training rows.
    work: Path

    @property
    def run(self) -> Path:
        return self.work / "run"

    def train(self) -> None:
        table = self.work / "train.jsonl"
        table.write_text("".join(json.dumps(row) + "\n" for row in self.rows[:ROWS]))
        plan = json.loads(ctrl_ft("plan", "--input", table, "--json").output)
        used = ctrl_ft("train", "--input", table, "--output", self.run)
        print(plan["settings"], plan["seconds_by_phase"], sep="\n")
        print(f"{used.seconds:.0f} s, estimated {plan['seconds']:.0f}")
        print(f"{used.peak_bytes / 1e9:.1f} GB of memory, planned {plan['peak_bytes'] / 1e9:.1f}")
        print(f"{size_of(self.run) / 1e9:.2f} GB on disk, of which the model {size_of(self.run / 'model') / 1e9:.2f}")

    def synthesize(self) -> None:
        table = self.work / "synthetic.csv"
        used = ctrl_ft("synthesize", "--model", self.run, f"--rows={ROWS}", "--seed=0", "--output", table)
        print(used.output, f"{used.seconds:.0f} s, {used.peak_bytes / 1e9:.1f} GB")
        kinds = {"synthetic": read(table), "real": self.rows[ROWS : 2 * ROWS]}
        tested = self.rows[2 * ROWS :]
        print(f"a classifier from the training rows alone: {share(tfidf_is_right(self.rows[:ROWS], tested, 'code'))}")
        for kind, rows in kinds.items():
            texts = column(rows, "text")
            words = np.mean([len(text.split()) for text in texts])
            rights = tfidf_is_right(self.rows[:ROWS] + rows, tested, "code")
            print(f"{kind}: distinct pairs {distinct_pairs(texts):.3f}, {words:.1f} words, classifier {share(rights)}")
        leaks = [row for row in kinds["synthetic"] if any(detail in row["text"] for detail in self.details)]
        print(f"synthetic rows with one of {len(self.details)} planted details: {len(leaks)}", flush=True)
        items = [
            {"system": kind, "shown": f"[{row['code']}] {row['text']}"}
            for kind, rows in kinds.items()
            for row in random.Random(0).sample(rows, READ)
        ]
        (self.work / "sheet.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))

    def sentiment(self) -> None:
        """Each runtime writes 20 tokens at top-p 0.9, and the judge reads prompt and continuation together."""
        asked = [
            (kind, code, prompt)
            for kind, by_code in PROMPTS.items()
            for code in SENTIMENTS
            for prompt in (by_code[code] * CELL)[:CELL]
        ]
        kinds, codes, prompts = map(list, zip(*asked, strict=True))

        def judge(title: str, texts: list[str], began: float) -> None:
            print(f"{title}: {len(texts) / (time.perf_counter() - began):.2f} samples a second")
            rights = sentiments_of(list(map(str.__add__, prompts, texts))) == codes
            for kind in PROMPTS:
                print(f"  {kind}: {share(rights[np.equal(kinds, kind)])}", flush=True)

        model = api.load(self.run)
        model.generate("", SENTIMENTS[0], max_tokens=1)
        began = time.perf_counter()
        samples = model.generate(prompts, codes, max_tokens=20, top_k=0, top_p=0.9, seed=0)
        judge("ctrl-ft", [sample.text for sample in samples], began)
        del model

        export = self.work / "gguf"
        if not export.exists():
            ctrl_ft("export", "--model", self.run, "--format=gguf", "--quantize=int8", "--output", export)
        text_of = json.loads((export / "control_codes.json").read_text())
        body = {"prompt": [text_of[code] + prompt for code, prompt in zip(codes, prompts, strict=True)]}
        body |= {"n_predict": 20, "top_p": 0.9, "top_k": 0, "temperature": 1, "seed": -1}
        with llama_server(export / "model.gguf", slots=16) as url:
            began = time.perf_counter()
            with urllib.request.urlopen(f"{url}/completion", json.dumps(body).encode()) as answer:
                answers = sorted(json.load(answer), key=lambda each: each["index"])
            judge("llama.cpp, Q8_0, 16 slots", [each["content"] for each in answers], began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("parts", nargs="*", default=["train", "synthesize"])
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--plant", action="store_true", help="Plant made-up names in a quarter of the first 800 rows.")
    given = parser.parse_intermixed_args()
    given.work.mkdir(parents=True, exist_ok=True)
    rows = [{"text": row["text"], "code": row["code"]} for row in read(given.table)]
    details = set()
    if given.plant:
        pairs = [(row["code"], row["text"]) for row in rows]
        trained = planting.plant(pairs[:ROWS], "en", seed=0)
        compared = planting.plant(pairs[ROWS : 2 * ROWS], "en", seed=1)
        rows[: 2 * ROWS] = [{"text": row.text, "code": row.code} for row in trained + compared]
        details = {row.detail for row in trained if row.detail}
    for part in given.parts:
        getattr(Benchmark(rows, details, given.work), part)()


if __name__ == "__main__":
    main()
