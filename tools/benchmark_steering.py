"""Do the codes steer? Tune a model briefly on some corpora, and have independent judges read the samples.

    python tools/benchmark_steering.py FOLDER --output runs/steering [--usual] [--set method='"lora"']

Each .txt file in FOLDER is a code. The judge is TF-IDF on words with logistic regression, trained on real text.
"""

import argparse
import contextlib
import json
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from ctrl_ft import api
from ctrl_ft.data.records.store import TRAIN, VALIDATION, Records
from ctrl_ft.runtime import placement, process
from ctrl_ft.settings import config
from ctrl_ft.text import variety
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.training import new_codes
from ctrl_ft.weights.opening import open_model
from ctrl_ft.weights.pretrained import Pretrained

PROMPTS = ["It was a", "The", "And then", "There is", "In the", "But", "This is not", "When the"]
SAMPLES_PER_CODE, LENGTH = 48, 48
TRAINING = {"model": "distilbert/distilgpt2", "steps": 120, "batch_size": 16, "sequence_len": 64}
TRAINING |= {"show_samples": False, "validate_every": 10_000}


@contextlib.contextmanager
def usual_recipe(options: dict[str, Any]) -> Iterator[None]:
    """One new token at position 0, set to the mean embedding, and learning at the rate of the rest."""

    def mean_rows(
        base: Pretrained, records: object, frequencies: object, codes: object, names: list[str | None], count: int
    ) -> np.ndarray:
        return np.tile(base.weights["embedding"].mean(axis=0), (len(names), 1))

    options |= {"code_tokens": 1, "code_learning_rate": 2e-4, "crossover": 0}
    with mock.patch.object(Tokenizer, "start", ()), mock.patch.object(new_codes, "starting_rows", mean_rows):
        yield


def judge(run: Path, guidances: list[float], with_int8: bool, with_attribution: bool) -> dict[str, Any]:
    precision = placement.place(config.Hardware()).precision
    from word_judge import WordJudge

    from ctrl_ft.evaluation import perplexities, trial
    from ctrl_ft.evaluation.judge import TextsByCode
    from ctrl_ft.inference.engine import Engine

    model, records = open_model(str(run)), Records(run / "records")
    names, by_code = list(records.codes), dict.fromkeys(records.codes, records)
    tuned, reference = Engine(model, precision), Engine(open_model("openai-community/gpt2"), precision)
    classifier = WordJudge(trial.real_passages(model, by_code, TRAIN, names, 4000, LENGTH))

    def read(texts: TextsByCode) -> dict[str, Any]:
        flat, verdict = [text for own in texts.values() for text in own], classifier.verdict(texts)
        assert verdict
        return {
            "accuracy": verdict.accuracy,
            "by_code": [verdict.of_code(index).share for index in range(len(names))],
            "distinct_pairs": variety.within_each(flat),
            "gpt2_perplexity": perplexities.perplexity(reference, list(map(reference.source.tokenizer.encode, flat))),
        }

    results = {
        "codes": names,
        "real": read(trial.real_passages(model, by_code, VALIDATION, names, SAMPLES_PER_CODE, LENGTH)),
    }
    for guidance in guidances or [1.0, model.codes.default_guidance]:
        sampling = config.Sampling(max_tokens=LENGTH, top_k=40, guidance=guidance, seed=0)
        prompts = PROMPTS * (SAMPLES_PER_CODE // len(PROMPTS))
        results[f"guidance {guidance:g}"] = read(trial.write_samples(tuned, dict.fromkeys(names, prompts), sampling))

    held = [(name, p.tokens) for name in names for p in records.sample(VALIDATION, name, SAMPLES_PER_CODE, LENGTH)]
    if with_attribution:
        scores = np.array([tuned.score([(code, ids) for _, ids in held]) for code in names])
        results["attribution"] = np.mean(scores.argmax(0) == [names.index(name) for name, _ in held])
    engines = {
        "perplexity": tuned,
        **({"int8_perplexity": Engine(model, in_litert=True)} if with_int8 else {}),
    }
    size = sum(len(model.tokenizer.decode(ids).encode()) for _, ids in held)
    results["perplexity_per_byte"] = np.exp(-tuned.score(held).sum() / size)
    return results | {
        key: np.exp(-e.score(held).sum() / sum(len(ids) for _, ids in held)) for key, e in engines.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--usual", action="store_true", help="add the codes in the usual way, for comparison")
    parser.add_argument("--set", action="append", default=[], help="an option of train, as a line of TOML")
    parser.add_argument("--guidance", action="append", type=float, default=[])
    parser.add_argument("--int8", action="store_true", help="also measure held-out perplexity with 8-bit weights")
    parser.add_argument("--attribute", action="store_true", help="also attribute held-out passages")
    arguments = parser.parse_args()

    process.own()
    options = TRAINING | tomllib.loads("\n".join(arguments.set))
    corpora = {path.stem.title(): path for path in sorted(arguments.corpora.glob("*.txt"))}
    with usual_recipe(options) if arguments.usual else contextlib.nullcontext():
        run = api.train(input=corpora, output=arguments.output, **options)
    process.keep_freed_memory(True)
    for key, value in judge(run, arguments.guidance, arguments.int8, arguments.attribute).items():
        print(f"{key}: {json.loads(json.dumps(value), parse_float=lambda number: round(float(number), 3))}")


if __name__ == "__main__":
    main()
