"""What the made rows are like beside real ones, and whether they help a classifier."""

import collections
import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import binomtest

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import JOIN, Labelled
from ctrl_ft.evaluation.variety import distinct_pairs
from ctrl_ft.synthesis.draws import Draws
from ctrl_ft.text import words
from ctrl_ft.text.classifiers import classifier

_MOST_ROWS = 20_000


def _some(rows: Sequence[Labelled], count: int) -> list[Labelled]:
    return random.Random(0).sample(list(rows), min(count, len(rows)))


def _variety(sets: Mapping[str, Sequence[Labelled]]) -> dict[str, Any]:
    count = min(_MOST_ROWS, *(len(rows) for rows in sets.values() if rows))
    texts = {name: [row.text for row in _some(rows, count)] for name, rows in sets.items() if rows}
    return {
        name: {
            "rows": count,
            "distinct_pairs": distinct_pairs(of_kind),
            "words": statistics.fmean(len(words.split(text)) for text in of_kind),
        }
        for name, of_kind in texts.items()
    }


def differ_clearly(before: np.ndarray, after: np.ndarray) -> bool:
    """McNemar's test at 5%, on which rows were right. It is the exact one, since a small table holds out few rows."""
    changed = after[before != after]
    return len(changed) > 0 and bool(binomtest(int(changed.sum()), len(changed)).pvalue < 0.05)


def _usefulness(
    names: Sequence[str], made: Sequence[Labelled], real: Sequence[Labelled], held: Sequence[Labelled]
) -> dict[str, Any] | None:
    def labelled(rows: Sequence[Labelled]) -> list[tuple[str, str]]:
        return [(row.text, code) for row in rows for code in row.codes if code in names]

    tested = [row for row in held if labelled([row])]
    if not tested or len({code for _, code in labelled(real)}) < 2:
        return None
    rights = []
    for rows in (real, [*real, *_some(made, _MOST_ROWS)]):
        texts, labels = zip(*labelled(rows), strict=True)
        guesses = classifier(texts, labels).predict([row.text for row in tested])
        rights.append(np.array([guess in row.codes for guess, row in zip(guesses, tested, strict=True)]))
    before, after = rights
    return {
        "rows": len(tested),
        "real": before.mean().item(),
        "real_and_made": after.mean().item(),
        "is_clear": differ_clearly(before, after),
    }


def summarize(draws: Draws, codes: Codes, real: Sequence[Labelled], held: Sequence[Labelled]) -> dict[str, Any]:
    rejected = collections.Counter[str]()
    for (_, rejection), count in draws.rejected.items():
        rejected[rejection] += count
    tried = {column or "code": _usefulness(names, draws.rows, real, held) for column, names in codes.rivals.items()}
    return {
        "rows": len(draws.rows),
        "labelled_by": "model",
        "seed": draws.seed,
        "rows_by_code": {JOIN.join(condition): count for condition, count in sorted(draws.kept.items())},
        "drawn": draws.drawn.total(),
        "rejected": dict(rejected.most_common()),
        "variety": _variety({"made": draws.rows, "real": real}),
        "classifier": {column: figures for column, figures in tried.items() if figures},
    }


def sentences(summary: Mapping[str, Any]) -> Iterator[str]:
    yield f"{summary['output']} has {summary['rows']:,} rows. Their text and labels are model-made, so read some first."
    rejected = ", ".join(f"{count:,} {rejection}" for rejection, count in summary["rejected"].items())
    yield f"Of {summary['drawn']:,} drawn, rejected: {rejected or 'none'}."
    if spare := summary["drawn"] - summary["rows"] - sum(summary["rejected"].values()):
        yield f"{spare:,} more passed and were not needed."
    for name, counts in summary["variety"].items():
        yield (
            f"{counts['rows']:,} {name} rows have {counts['words']:.0f} words each, "
            f"and {counts['distinct_pairs'] or 0:.0%} of their word pairs are distinct."
        )
    for column, scores in summary["classifier"].items():
        verdict = "They help." if scores["real_and_made"] > scores["real"] else "They do harm."
        yield (
            f"On {scores['rows']:,} real held-out rows, a classifier of {column} gets {scores['real']:.1%} from the "
            f"real rows, and {scores['real_and_made']:.1%} with these added. "
            + (verdict if scores["is_clear"] else "That is within chance.")
        )
    if not summary["classifier"]:
        yield "Whether they help a classifier is not measured: that needs held-out rows, and two codes or more."
