"""Does adding a code harm the old ones? Tune on all corpora but the last, add that one, and compare with a joint run.

    python tools/benchmark_replay.py FOLDER --work FOLDER

Each .txt file in FOLDER is a code. The judge is TF-IDF on words with logistic regression, trained on real text.
"""

import argparse
import shutil
from pathlib import Path

from ctrl_ft import api
from ctrl_ft.data.records.store import TRAIN, VALIDATION, Records
from ctrl_ft.messages import console
from ctrl_ft.runtime import process
from ctrl_ft.settings import config
from ctrl_ft.weights.opening import open_model

PROMPTS = ["It was a", "The", "And then", "There is", "In the", "But", "This is not", "When the"]
SAMPLES, LENGTH = 64, 48
TRAINING = {"batch_size": 8, "sequence_len": 64, "show_samples": False, "validate_every": 10_000}


def measure(run: Path, records: Records) -> tuple[dict[str, float], str]:
    """The held-out loss of each of the model's codes, and how well the last code steers, if the model has it."""
    from word_judge import WordJudge

    from ctrl_ft.evaluation import perplexities, trial
    from ctrl_ft.inference.engine import Engine

    model, names = open_model(str(run)), list(records.codes)
    engine, losses = Engine(model), {}
    for name in model.tuned_codes:
        passages = records.sample(VALIDATION, name, 48, LENGTH)
        losses[name] = -perplexities.log_probability(engine, [name], passages) / sum(len(p.tokens) for p in passages)
    if names[-1] not in losses:
        return losses, ""
    judge = WordJudge(trial.real_passages(model, dict.fromkeys(names, records), TRAIN, names, 4000, LENGTH))
    prompts, sampling = {names[-1]: PROMPTS * (SAMPLES // len(PROMPTS))}, config.Sampling(max_tokens=LENGTH, seed=0)
    verdict = judge.verdict(trial.write_samples(engine, prompts, sampling))
    return losses, f"{verdict.accuracy:.0%} ({verdict.low:.0%} to {verdict.high:.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpora", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=60)
    arguments = parser.parse_args()
    process.own()
    corpora, work = {p.stem.title(): p for p in sorted(arguments.corpora.glob("*.txt"))}, arguments.work
    *old, new = corpora

    def train(name: str, model: str | Path, codes: list[str], steps: int = arguments.steps, **options: float) -> Path:
        input = {code: corpora[code] for code in codes}
        return api.train(model=model, input=input, steps=steps, output=work / name, **TRAINING, **options)

    first = train("first", arguments.model, old)
    runs = {
        "before": first,
        "added, by default": train("replay", first, [new]),
        "added, the records gone": train(
            "recall", shutil.copytree(first / "model", work / "alone", dirs_exist_ok=True), [new]
        ),
        "added, --replay 0": train("none", first, [new], replay=0),
        "joint, as many steps as both": train("joint", arguments.model, list(corpora), 2 * arguments.steps),
    }
    found = {title: measure(run, Records(work / "joint/records")) for title, run in runs.items()}
    before, rows = found["before"][0], []
    for title, (losses, steering) in found.items():
        changes = [f"{losses[name]:.3f} ({losses[name] / before[name] - 1:+.1%})" for name in old]
        rows.append([title, *changes, f"{losses[new]:.3f}" if new in losses else "", steering])
    console.table(["run", *old, new, f"{new} steers"], rows)


if __name__ == "__main__":
    main()
