"""What default settings make of 400 rows: the run's time and size, and its synthetic rows.

    python tools/benchmark_defaults.py TABLE.csv --work FOLDER [--plant] [PART ...]

The table has the columns `text` and `code`. Its first 400 rows are trained on, the next 400 are the real rows to
compare with, and the rest test a classifier. The parts are:

    train       the run's time, memory and disk, beside its plan
    synthesize  400 synthetic rows, and sheet.jsonl with 100 of them and 100 real ones for a blind reader
    race        samples a second, against llama-server
    lengths     a run of its own with the rows' lengths as a column of numbers, and how well it follows them
    sentiment   for reviews whose codes are `negative` and `positive`. It needs transformers and llama-server
    rewrite     for the same reviews: add rewriting to the run, and turn 100 others round. It also needs sacrebleu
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
from scipy.stats import spearmanr

from ctrl_ft import api
from ctrl_ft.text.variety import distinct_pairs

ROWS = 400
READ = 100
RACED = 96
TURNED = 100
CELL = 48  # Samples for each sentiment and kind of prompt.


def read(path: Path) -> Rows:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def train(rows: Rows, run: Path, *flags: str) -> None:
    """Train on the rows, and print the run's time, memory and disk beside its plan."""
    table = run.with_suffix(".jsonl")
    table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    plan = json.loads(ctrl_ft("plan", "--input", table, *flags, "--json").output)
    used = ctrl_ft("train", "--input", table, *flags, "--output", run)
    print(plan["settings"], plan["seconds_by_phase"], sep="\n")
    print(f"{used.seconds:.0f} s, estimated {plan['seconds']:.0f}")
    print(f"{used.peak_bytes / 1e9:.1f} GB of memory, planned {plan['peak_bytes'] / 1e9:.1f}")
    print(f"{size_of(run) / 1e9:.2f} GB on disk, of which the model {size_of(run / 'model') / 1e9:.2f}", flush=True)


def gguf_of(run: Path) -> tuple[Path, dict[str, str]]:
    """A run's export in Q8_0, which is made if it is missing, and the text of each code in it."""
    export = run.with_name(f"{run.name}-gguf")
    if not export.exists():
        ctrl_ft("export", "--model", run, "--format=gguf", "--quantize=int8", "--output", export)
    return export / "model.gguf", json.loads((export / "control_codes.json").read_text())


def completions(url: str, prompts: list[str], **settings: float) -> Rows:
    """What llama-server answers to each prompt."""
    body = json.dumps({"prompt": prompts, "seed": -1, **settings}).encode()
    with urllib.request.urlopen(f"{url}/completion", body) as answer:
        return sorted(json.load(answer), key=lambda each: each["index"])


def tell_speed(title: str, lengths: list[int], began: float) -> None:
    seconds = time.perf_counter() - began
    print(f"{title}: {len(lengths) / seconds:.2f} samples and {sum(lengths) / seconds:.0f} tokens a second", flush=True)


@dataclass(frozen=True)
class Benchmark:
    rows: Rows
    details: set[str]  # Those that were planted in the training rows.
    work: Path
    trained: int  # How many of the rows are trained on.

    @property
    def run(self) -> Path:
        return self.work / "run"

    def train(self) -> None:
        train(self.rows[: self.trained], self.run)

    def race(self) -> None:
        """Each runtime generates whole rows from nothing, once its model is loaded."""
        file, text_of = gguf_of(self.run)
        codes = (sorted(set(column(self.rows, "code"))) * RACED)[:RACED]
        model = api.load(self.run)
        model.generate("", codes[0], max_tokens=1)
        began = time.perf_counter()
        samples = model.generate([""] * RACED, codes, max_tokens=64, temperature=0.9, seed=0)
        tell_speed("ctrl-ft", [len(sample.token_ids) for sample in samples], began)
        del model
        for slots in (16, 32):
            with llama_server(file, slots) as url:
                began = time.perf_counter()
                answers = completions(url, [text_of[code] for code in codes], n_predict=64, temperature=0.9)
                tell_speed(f"llama.cpp, {slots} slots", column(answers, "tokens_predicted"), began)

    def lengths(self) -> None:
        rows = [{"text": row["text"], "words": len(row["text"].split())} for row in self.rows[: self.trained]]
        train(rows, self.work / "lengths", "--number_column=words")
        low, high = np.quantile(column(rows, "words"), [0.025, 0.975]).astype(int)
        asked = np.repeat(np.linspace(low, high - 1, 16).round() + 0.5, 6)
        codes = [f"words={value}" for value in asked]
        samples = api.load(self.work / "lengths").generate([""] * len(codes), codes, max_tokens=80, seed=0)
        written = [len(sample.text.split()) for sample in samples]
        print(
            f"Spearman {spearmanr(asked, written).statistic:.2f}",
            *zip(asked.tolist(), written, strict=True),
            flush=True,
        )

    def rewrite(self) -> None:
        import sacrebleu

        train(self.rows[: self.trained], self.run, "--rewrite")
        rows = self.rows[self.trained :][:TURNED]
        texts = column(rows, "text")
        codes = [SENTIMENTS[1 - SENTIMENTS.index(row["code"])] for row in rows]
        model = api.load(self.run)
        samples = model.rewrite(texts, codes)
        kinds = {"the command": samples, "one greedy pass": model.generate(texts, codes, chat=True, temperature=0)}
        for kind, rewrites in kinds.items():
            written = [each.text for each in rewrites]
            bleu = sacrebleu.corpus_bleu(written, [texts]).score
            print(f"{kind}: {share(sentiments_of(written) == codes)}, BLEU {bleu:.1f}", flush=True)
        print(f"marked as failed: {share([not each.is_valid for each in samples])}")
        print(*(f"{each.prompt}\n  {each.text} [{each.fault}]" for each in samples), sep="\n")

    def synthesize(self) -> None:
        table = self.work / "synthetic.jsonl"  # A CSV file would guard a leading @ against spreadsheets.
        used = ctrl_ft("synthesize", "--model", self.run, f"--rows={ROWS}", "--seed=0", "--output", table)
        print(used.output, f"{used.seconds:.0f} s, {used.peak_bytes / 1e9:.1f} GB")
        synthetic = list(map(json.loads, table.read_bytes().splitlines()))
        kinds = {"synthetic": synthetic, "real": self.rows[ROWS : 2 * ROWS]}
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

        file, text_of = gguf_of(self.run)
        coded = [text_of[code] + prompt for code, prompt in zip(codes, prompts, strict=True)]
        with llama_server(file, slots=16) as url:
            began = time.perf_counter()
            answers = completions(url, coded, n_predict=20, top_p=0.9, top_k=0)
            judge("llama.cpp, Q8_0, 16 slots", [each["content"] for each in answers], began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("parts", nargs="*", default=["train", "synthesize"])
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--plant", action="store_true", help="Plant made-up names in a quarter of the first 800 rows.")
    parser.add_argument("--rows", type=int, default=ROWS, help="Rows to train on, for the parts but synthesize.")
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
        getattr(Benchmark(rows, details, given.work, given.rows), part)()


if __name__ == "__main__":
    main()
