"""Compare the synthetic rows with real ones, and measure whether they help a classifier."""

import collections
import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import binomtest

from ctrl_ft.control.conditions import JOIN, Labelled
from ctrl_ft.labelling import fitting
from ctrl_ft.labelling.encoder import Encoder
from ctrl_ft.labelling.fitting import Views
from ctrl_ft.labelling.labeller import View, outputs_of
from ctrl_ft.labelling.questions import Question, questions_of
from ctrl_ft.messages import console
from ctrl_ft.settings import config
from ctrl_ft.synthesis.samples import Samples
from ctrl_ft.text import words
from ctrl_ft.text.variety import distinct_pairs
from ctrl_ft.weights.pretrained import Pretrained

_MOST_ROWS = 20_000  # A larger set is measured on a random subset.
_SIGNIFICANCE = 0.05
_EXAMPLES = 5
_LARGE = 10**9  # Parameters. No default base is much larger.
_HARD_TEXT = 2.5  # Nats for a held-out token. Past this, readers drop many rows of a smaller model.


def _subset(rows: Sequence[Labelled], count: int) -> list[Labelled]:
    """Return up to `count` of the rows, chosen at random with a fixed seed."""
    return random.Random(0).sample(list(rows), min(count, len(rows)))


def _variety(sets: Mapping[str, Sequence[Labelled]]) -> dict[str, Any]:
    """Return each set's share of distinct word pairs and its mean length in words, on equally many rows of each."""
    filled = {name: rows for name, rows in sets.items() if rows}
    count = min(_MOST_ROWS, *map(len, filled.values()))
    variety = {}
    for name, rows in filled.items():
        texts = [row.text for row in _subset(rows, count)]
        variety[name] = {
            "rows": count,
            "distinct_pairs": distinct_pairs(texts),
            "words": statistics.fmean(len(words.split(text)) for text in texts),
        }
    return variety


def differ_clearly(before: np.ndarray, after: np.ndarray) -> bool:
    """Return whether two classifiers differ in accuracy at the 5% level, given which rows each of them got right.

    This is McNemar's test in its exact form, since a small table holds out few rows.
    """
    changed = after[before != after]
    if len(changed) == 0:
        return False
    return bool(binomtest(int(changed.sum()), len(changed)).pvalue < _SIGNIFICANCE)


def _are_right(
    rows: Sequence[Labelled], questions: Sequence[Question], view: View, tested: Sequence[Labelled]
) -> list[np.ndarray]:
    """Fit a labeller to `rows`. For each question, return whether it is right about each tested row with an answer."""
    views = Views(view, None) if isinstance(view, Encoder) else Views(None, view)
    scores, _ = fitting.fit(rows, questions, views).labeller.scores([row.text for row in tested])
    are_right = []
    for question, outputs in outputs_of(questions):
        answers = question.answers(tested)
        are_right.append((scores[:, outputs].argmax(axis=1) == answers)[answers >= 0])
    return are_right


def _usefulness(
    questions: Sequence[Question],
    view: View,
    synthetic: Sequence[Labelled],
    real: Sequence[Labelled],
    held_out: Sequence[Labelled],
) -> dict[str, dict[str, Any]]:
    """For each column of classes, the held-out accuracy of a labeller that is fitted without and with synthetic rows.

    A column is left out if no held-out row has one of its codes, or if the real rows have fewer than two of them.
    """
    choices = [
        question
        for question in questions
        if not question.values and len(set(question.answers(real)) - {-1}) > 1 and any(question.answers(held_out) >= 0)
    ]
    if not choices:
        return {}
    before = _are_right(real, choices, view, held_out)
    after = _are_right([*real, *_subset(synthetic, _MOST_ROWS)], choices, view, held_out)
    return {
        question.title: {
            "rows": len(without),
            "real": without.mean().item(),
            "real_and_made": with_synthetic.mean().item(),
            "is_clear": differ_clearly(without, with_synthetic),
        }
        for question, without, with_synthetic in zip(choices, before, after, strict=True)
    }


def _is_too_small(model: Pretrained) -> bool:
    """Whether a model is so small, and finds its held-out text so hard, that many of its rows will make no sense."""
    if model.architecture.parameters >= _LARGE:
        return False
    losses = model.history.get("validation_loss_by_code", {}).values()
    return model.history.get("base") == config.SCRATCH or (bool(losses) and statistics.fmean(losses) > _HARD_TEXT)


def summarize(
    samples: Samples, model: Pretrained, view: View, real: Sequence[Labelled], held_out: Sequence[Labelled]
) -> dict[str, Any]:
    """Return the counts of kept and rejected samples, the variety of the rows, and their effect on a classifier."""
    rejected = collections.Counter[str]()
    for (_, rejection), count in samples.rejected.items():
        rejected[rejection] += count
    return {
        "rows": len(samples.rows),
        "labelled_by": "model",
        "seed": samples.seed,
        "rows_by_code": {JOIN.join(condition): count for condition, count in sorted(samples.kept.items())},
        "drawn": samples.sampled.total(),
        "rejected": dict(rejected.most_common()),
        "variety": _variety({"made": samples.rows, "real": real}),
        "examples": [{"code": JOIN.join(row.codes), "text": row.text} for row in _subset(samples.rows, _EXAMPLES)],
        "base_is_too_small": _is_too_small(model),
        "classifier": _usefulness(questions_of(model), view, samples.rows, real, held_out),
    }


def _verdict(scores: Mapping[str, Any]) -> str:
    if not scores["is_clear"]:
        return "That is within chance."
    return "They help." if scores["real_and_made"] > scores["real"] else "They do harm."


def sentences(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines in which the command reports a summary of `synthesize`."""
    yield f"{summary['output']} has {summary['rows']:,} rows. Their text and labels are model-made. Some, at random:"
    for example in summary["examples"]:
        yield f"  [{example['code']}] {console.excerpt(example['text'], 200)}"
    if summary["base_is_too_small"]:
        yield (
            "The base model is too small for this text, so expect many rows that make no sense. Train a larger one, "
            "with a higher --time_budget or with --model HuggingFaceTB/SmolLM2-1.7B --method lora."
        )
    yield "No filter checks that a row makes sense, so read fifty before you use them."
    rejected = ", ".join(f"{count:,} {rejection}" for rejection, count in summary["rejected"].items())
    yield f"Of {summary['drawn']:,} samples, rejected: {rejected or 'none'}."
    spare = summary["drawn"] - summary["rows"] - sum(summary["rejected"].values())
    if spare:
        yield f"{spare:,} more passed, and lost to rows that were likelier or more varied."
    for name, counts in summary["variety"].items():
        kind = "synthetic" if name == "made" else name
        yield (
            f"{counts['rows']:,} {kind} rows have {counts['words']:.0f} words on average, "
            f"and {counts['distinct_pairs'] or 0:.0%} of their word pairs are distinct."
        )
    for column, scores in summary["classifier"].items():
        yield (
            f"On {scores['rows']:,} real held-out rows, a classifier of {column} gets {scores['real']:.1%} from the "
            f"real rows, and {scores['real_and_made']:.1%} with these added. {_verdict(scores)}"
        )
    if not summary["classifier"]:
        yield "Whether they help a classifier is not measured: that needs held-out rows, and two codes or more."
