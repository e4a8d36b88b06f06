"""Compare the synthetic rows with real ones, and measure whether they help a classifier."""

import collections
import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import binomtest

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import JOIN, Labelled
from ctrl_ft.synthesis.samples import Samples
from ctrl_ft.text import words
from ctrl_ft.text.classifiers import classifier
from ctrl_ft.text.variety import distinct_pairs

_MOST_ROWS = 20_000  # A larger set is measured on a random subset.
_SIGNIFICANCE = 0.05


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


def _examples(rows: Sequence[Labelled], names: Sequence[str]) -> list[tuple[str, str]]:
    """Return a pair of text and code for each code of each row that is among `names`."""
    return [(row.text, code) for row in rows for code in row.codes if code in names]


def _are_right(examples: Sequence[tuple[str, str]], tested: Sequence[Labelled]) -> np.ndarray:
    """Fit a classifier to pairs of text and code, and return whether it labels each of the `tested` rows rightly."""
    texts, labels = zip(*examples, strict=True)
    guesses = classifier(texts, labels).predict([row.text for row in tested])
    return np.array([guess in row.codes for guess, row in zip(guesses, tested, strict=True)])


def _usefulness(
    names: Sequence[str], synthetic: Sequence[Labelled], real: Sequence[Labelled], held_out: Sequence[Labelled]
) -> dict[str, Any] | None:
    """Return the held-out accuracy of a classifier of these codes, fitted without and with the synthetic rows.

    It is None if no held-out row has one of the codes, or if the real rows have fewer than two of them.
    """
    tested = [row for row in held_out if any(code in names for code in row.codes)]
    real_examples = _examples(real, names)
    real_codes = {code for _, code in real_examples}
    if not tested or len(real_codes) < 2:
        return None
    synthetic_examples = _examples(_subset(synthetic, _MOST_ROWS), names)
    before = _are_right(real_examples, tested)
    after = _are_right(real_examples + synthetic_examples, tested)
    return {
        "rows": len(tested),
        "real": before.mean().item(),
        "real_and_made": after.mean().item(),
        "is_clear": differ_clearly(before, after),
    }


def summarize(samples: Samples, codes: Codes, real: Sequence[Labelled], held_out: Sequence[Labelled]) -> dict[str, Any]:
    """Return the counts of kept and rejected samples, the variety of the rows, and their effect on a classifier."""
    rejected = collections.Counter[str]()
    for (_, rejection), count in samples.rejected.items():
        rejected[rejection] += count
    usefulness = {
        column or "code": _usefulness(names, samples.rows, real, held_out) for column, names in codes.competing.items()
    }
    return {
        "rows": len(samples.rows),
        "labelled_by": "model",
        "seed": samples.seed,
        "rows_by_code": {JOIN.join(condition): count for condition, count in sorted(samples.kept.items())},
        "drawn": samples.sampled.total(),
        "rejected": dict(rejected.most_common()),
        "variety": _variety({"made": samples.rows, "real": real}),
        "classifier": {column: figures for column, figures in usefulness.items() if figures},
    }


def _verdict(scores: Mapping[str, Any]) -> str:
    if not scores["is_clear"]:
        return "That is within chance."
    return "They help." if scores["real_and_made"] > scores["real"] else "They do harm."


def sentences(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield the lines in which the command reports a summary of `synthesize`."""
    yield f"{summary['output']} has {summary['rows']:,} rows. Their text and labels are model-made, so read some first."
    rejected = ", ".join(f"{count:,} {rejection}" for rejection, count in summary["rejected"].items())
    yield f"Of {summary['drawn']:,} samples, rejected: {rejected or 'none'}."
    spare = summary["drawn"] - summary["rows"] - sum(summary["rejected"].values())
    if spare:
        yield f"{spare:,} more passed and were not needed."
    for name, counts in summary["variety"].items():
        kind = "synthetic" if name == "made" else name
        yield (
            f"{counts['rows']:,} {kind} rows have {counts['words']:.0f} words each, "
            f"and {counts['distinct_pairs'] or 0:.0%} of their word pairs are distinct."
        )
    for column, scores in summary["classifier"].items():
        yield (
            f"On {scores['rows']:,} real held-out rows, a classifier of {column} gets {scores['real']:.1%} from the "
            f"real rows, and {scores['real_and_made']:.1%} with these added. {_verdict(scores)}"
        )
    if not summary["classifier"]:
        yield "Whether they help a classifier is not measured: that needs held-out rows, and two codes or more."
