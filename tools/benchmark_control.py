"""Control by codes, from default settings, judged by models and rules that know nothing of ours.

    python tools/benchmark_control.py --reviews FOLDER --work FOLDER [--model NAME] [PART ...]

The reviews are the Sentiment Labelled Sentences of Kotzias, Denil, de Freitas and Smyth. It needs
transformers, jsonschema, and llama-server for the figures of llama.cpp. A run that
is already in the work folder is used again.
"""

import argparse
import functools
import itertools
import json
import re
import shutil
import subprocess
import sys
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import control_sets as sets
import numpy as np
import psutil
from control_sets import LEANING, NEUTRAL, SENTIMENTS, Rows, sentiments_of
from measuring import llama_server
from scipy.stats import spearmanr
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from ctrl_ft import api
from ctrl_ft.evaluation.rates import wilson_interval
from ctrl_ft.runtime import process
from ctrl_ft.settings import config
from ctrl_ft.text.variety import distinct_pairs

CELL = 96
PROMPTS = {
    "neutral": dict.fromkeys(SENTIMENTS, NEUTRAL),
    "opposing": dict(zip(SENTIMENTS, map(LEANING.get, SENTIMENTS[::-1]), strict=True)),
}
Writer = Callable[[Sequence[str], str, int], list[str]]  # Prompts, a code and a seed, to a continuation of each.


def column(rows: Rows, name: str) -> list[str]:
    return [row[name] for row in rows]


def share(rights: Sequence[bool] | np.ndarray) -> str:
    low, high = wilson_interval(int(sum(rights)), len(rights))
    return f"{np.mean(rights):.1%} ({low:.0%} to {high:.0%}, of {len(rights)})"


def tfidf_is_right(trained: Rows, tested: Rows, name: str) -> np.ndarray:
    fitted = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(column(trained, "text"), column(trained, name))
    return fitted.predict(column(tested, "text")) == column(tested, name)


@dataclass(frozen=True)
class Benchmark:
    parts: ClassVar[tuple[str, ...]] = ("sentiment", "combinations", "facts", "feedback", "numbers", "constraints")
    reviews: Path
    work: Path
    model: str
    seed: int

    def table(self, name: str, rows: Rows) -> Path:
        path = self.work / f"{name}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def fresh(self, name: str) -> Path:
        for path in self.work.glob(f"{name}*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        return self.work / name

    def train(self, name: str, rows: Rows, *flags: str, base: str | None = None) -> Path:
        """Distilling is timed in CPU-seconds, which other work on the machine changes least."""
        if ((run := self.work / name) / "model").exists():
            return run
        command = [sys.executable, "-m", "ctrl_ft.train", f"--input={self.table(name, rows)}", f"--output={run}"]
        command += [base or f"--model={self.model}", f"--seed={self.seed}", "--noshow_samples", *flags]
        with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as training:
            log = [(line, sum(training.cpu_times()[:2])) for line in training.stderr]
        if training.returncode:
            raise RuntimeError("".join(line for line, _ in log))
        for seconds in (seconds for line, seconds in log if line.startswith("Distilling guidance")):
            print(f"distilling adds {log[-1][1] / seconds - 1:.0%} to {seconds:.0f} CPU-seconds", flush=True)
        return run

    @functools.cached_property
    def films(self) -> Rows:
        return sets.reviews(self.reviews, "imdb")

    def _writers(self, run: Path) -> Iterator[tuple[str, Writer]]:
        """Each writes 20 tokens at top-p 0.9."""
        import torch

        def ours(model: api.Model, guidance: float | None, prompts: Sequence[str], code: str, seed: int) -> list[str]:
            settings = {"max_tokens": 20, "top_k": 0, "top_p": 0.9, "guidance": guidance, "seed": seed}
            return [sample.text for sample in model.generate(prompts, code, **settings)]

        loaded = api.load(run)
        for title, guidance in {
            "no guidance": 1,
            "guided": loaded._source.codes.default_guidance,
            "distilled": None,
        }.items():
            yield title, functools.partial(ours, loaded, guidance)

        folder = api.export(model=run, format="huggingface", output=self.fresh("exported"))
        (tokenizer, model), texts = (
            sets.pretrained("ForCausalLM", folder),
            json.loads((folder / "control_codes.json").read_text()),
        )
        tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.eos_token

        def in_transformers(prompts: Sequence[str], code: str, seed: int) -> list[str]:
            torch.manual_seed(seed)
            given = tokenizer([texts[code] + prompt for prompt in prompts], padding=True, return_tensors="pt")
            ids = model.generate(**given, do_sample=True, max_new_tokens=20, top_k=0, top_p=0.9)
            return tokenizer.batch_decode(ids[:, given.input_ids.shape[1] :], skip_special_tokens=True)

        yield "in transformers", in_transformers
        if model.config.model_type == "gpt2":
            return
        file = api.export(model=run, format="gguf", quantize="int8", output=self.fresh("gguf")) / "model.gguf"
        with llama_server(file) as url:

            def in_llama_cpp(prompts: Sequence[str], code: str, seed: int) -> list[str]:
                body = {"prompt": [texts[code] + prompt for prompt in prompts], "n_predict": 20, "top_p": 0.9}
                body |= {"top_k": 0, "seed": -1}  # One seed would make repeats equal.
                with urllib.request.urlopen(f"{url}/completion", json.dumps(body).encode()) as answer:
                    return [each["content"] for each in sorted(json.load(answer), key=lambda each: each["index"])]

            yield "in llama.cpp, Q8_0", in_llama_cpp

    def sentiment(self) -> None:
        for title, write in self._writers(self.train("sentiment", self.films, "--code_column=sentiment")):
            for kind, by_code in PROMPTS.items():
                asked = {code: prompts * (CELL // len(prompts)) for code, prompts in by_code.items()}
                texts = [t for at, code in enumerate(asked) for t in write(asked[code], code, 2 * self.seed + at)]
                prompts, codes = zip(*((prompt, code) for code in asked for prompt in asked[code]), strict=True)
                rights = sentiments_of(list(map(str.__add__, prompts, texts))) == codes
                figures = (
                    f"perplexity {sets.perplexity(prompts, texts):.1f}, distinct pairs {distinct_pairs(texts):.2f}"
                )
                print(f"{title}, {kind}: {share(rights)}, {figures}", flush=True)

    def _written(self, model: api.Model, codes: Sequence[str], samples: int, max_tokens: int) -> list[list[str]]:
        """Each code has a seed of its own. With one seed, the samples of all codes would share their draws."""
        return [
            [sample.text for sample in model.generate("", code, samples=samples, max_tokens=max_tokens, seed=seed)]
            for seed, code in enumerate(codes, len(codes) * self.seed)
        ]

    def facts(self) -> None:
        rows = [{key: row[key] for key in ("messages", "code")} for row in sets.restaurants(200, self.seed)]
        run, asked = self.train("restaurants", rows, f"--model={self.model}-Instruct"), sets.restaurants(120, 1000)
        model = api.load(run)
        for title, guidance in (("no guidance", 1), ("default", None)):
            prompts = [row["messages"][:1] for row in asked]
            samples = [
                s.text
                for s in model.generate(prompts, column(asked, "code"), chat=True, guidance=guidance, seed=self.seed)
            ]
            kept = [
                fact.lower() in text.lower() for row, text in zip(asked, samples, strict=True) for fact in row["facts"]
            ]
            short, long = (np.mean([len(text.split()) for text in samples[at::2]]) for at in (0, 1))
            print(f"{title}: facts kept {share(kept)}, long against short {long / short:.2f}", *samples[:6], sep="\n  ")
        print(*map(" ".join, api.evaluate(model=run)["answers"].items()), sep="\n", flush=True)

    def combinations(self) -> None:
        rows, seen, unseen = sets.lodgings(588, self.seed)
        model = api.load(self.train("lodgings", rows, *(f"--code_column={name}" for name in sets.WORDINGS)))
        for title, cells in {"seen": seen, "unseen": unseen}.items():
            texts = self._written(model, list(map("+".join, cells)), 108 // len(cells), 64)
            rights = [sets.stated(text) == set(cell) for cell, some in zip(cells, texts, strict=True) for text in some]
            print(f"{title}: {share(rights)}", flush=True)

    def small_run(self) -> Path:
        """Constraints need no distilled codes."""
        return self.train("few-films", self.films[:300], "--code_column=sentiment", "--distill_steps=0")

    def feedback(self) -> None:
        bad, good = ([row["text"] for row in self.films if row["sentiment"] == code] for code in SENTIMENTS)
        questions = [f"{opening} the film?\n" for opening in ("How was", "Did you like", "What about", "Tell me of")]
        pairs = zip(itertools.cycle(questions), good[:150], bad)
        model = api.load(self.train("feedback", [{"prompt": q, "chosen": g, "rejected": b} for q, g, b in pairs]))
        samples = model.generate(questions, samples=CELL // 2, max_tokens=32, seed=self.seed)
        texts = [sample.text for sample in samples]
        print(f"{share(sentiments_of(texts) == 'positive')}, distinct pairs {distinct_pairs(texts):.2f}", flush=True)

    def numbers(self) -> None:
        rows = [{"text": row["text"], "words": len(row["text"].split())} for row in self.films]
        model = api.load(self.train("lengths", rows, "--number_column=words", "--distill_steps=0"))
        low, high = np.quantile(column(rows, "words"), [0.025, 0.975]).astype(int)
        values = np.linspace(low, high - 1, 16).round() + 0.5
        texts = self._written(model, [f"words={value}" for value in values], 12, 80)
        asked, written = np.repeat(values, 12), np.array([len(text.split()) for some in texts for text in some])
        thirds = np.array_split(np.argsort(asked), 3)
        means = (f"{np.take(asked, third).mean():.0f} asked, {written[third].mean():.0f} written" for third in thirds)
        print(f"Spearman {spearmanr(asked, written).statistic:.2f}", *means, sep="; ", flush=True)

    def constraints(self) -> None:
        import jsonschema

        model, words = api.load(self.small_run()), ["soundtrack", "Tuesday"]
        fields = {
            "review": {"type": "string", "maxLength": 80},
            "stars": {"type": "integer", "minimum": 1, "maximum": 5},
        }
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        samples = model.generate("", "positive", samples=200, json_schema=schema, seed=self.seed)
        validator = jsonschema.Draft202012Validator(schema)
        print("schema:", share([s.finish_reason == "stop" and validator.is_valid(json.loads(s.text)) for s in samples]))
        samples = model.generate("", "positive", samples=200, must_include=words, seed=self.seed)
        print("words:", share([all(re.search(rf"\b{word}\b", s.text) for word in words) for s in samples]))
        print(*(repr(sample.text) for sample in samples[:2]), sep="\n", flush=True)


def main(kind: type[Benchmark], description: str | None) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=kind.parts, help=", ".join(kind.parts))
    for name in ("reviews", "work"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--model", default=config.DEFAULT_MODEL)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_intermixed_args()
    work = given.work / f"{Path(given.model).name}-{given.seed}"
    work.mkdir(parents=True, exist_ok=True)
    process.own()
    for part in given.parts:
        print(f"\n{part}: {given.model}, seed {given.seed}", flush=True)
        getattr(kind(given.reviews, work, given.model, given.seed), part)()


if __name__ == "__main__":
    main(Benchmark, __doc__)
