"""Label a table: the likeliest code of each column for each row, with its probability."""

import collections
import functools
import heapq
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ctrl_ft.control.conditions import value_of
from ctrl_ft.data.records.store import TRAIN, VALIDATION, Records
from ctrl_ft.inference import attribution
from ctrl_ft.inference.labeller import ROW_TOKENS, Belief, Labeller, independent_labels, real_rows
from ctrl_ft.recovery import lineage
from ctrl_ft.settings import config
from ctrl_ft.tables.novelty import Novelty, untuned_base
from ctrl_ft.tables.output import Cells
from ctrl_ft.tables.reading import Line
from ctrl_ft.tables.task import Done, Load, Task
from ctrl_ft.weights.pretrained import Pretrained

_SUSPECTS = 20  # As many doubtful labels as a person checks at a sitting.
_HELD_OUT_ROWS = 256  # Enough to calibrate a few weights.
_LEAST_ABSENCE = 1e-3  # Keeps the odds finite for a label that every training row has.


class _Check(NamedTuple):
    """A row's own label, beside the prediction."""

    given: str
    predicted: str
    probability: float  # Of the given one.


def _training_odds(training: Mapping[str, Records], labels: Sequence[str]) -> dict[str, float]:
    """Return the odds of each code in training: against the others of its column, or for a label, its absence."""
    odds = {}
    for name, records in training.items():
        counts = records.codes[name]
        if name in labels:
            share = counts.tokens_in(TRAIN) / records.manifest["train_tokens"]
            odds[name] = share / max(1 - share, _LEAST_ABSENCE)
        else:
            odds[name] = max(counts.documents, counts.tokens / ROW_TOKENS)
    return odds


def _check_of(label: str, is_given: bool, probability: float) -> _Check:
    """Compare a row with the prediction for a label that it has or lacks."""
    absent = f"not {label}"
    predicted = label if probability >= 0.5 else absent
    return _Check(label, predicted, probability) if is_given else _Check(absent, predicted, 1 - probability)


class Labelling(Task):
    title = "Labelling"

    def __init__(self, model: Pretrained, settings: config.Attribute, load: Load) -> None:
        self._model = model
        self._settings = settings
        self._load = load
        codes = model.codes
        self._given_odds = attribution.prior_odds(codes, settings.prior)
        self._labels = independent_labels(model)
        classes = {key: [name for name in names if name not in self._labels] for key, names in codes.competing.items()}
        self._classes = {column: names for column, names in classes.items() if names}
        has_one_column = len(self._classes) == 1 and not codes.numbers and not self._labels
        self._titles = {
            column: "predicted_code" if has_one_column or column is None else f"predicted_{column}"
            for column in self._classes
        }
        self.added: dict[str, type] = {
            title: float if column in codes.numbers else str for column, title in self._titles.items()
        }
        for label in self._labels:
            self.added |= {f"predicted_{label}": int, f"probability_{label}": float}
        self.added |= {"probability": float}

    @functools.cached_property
    def _judges(self) -> tuple[Labeller, Novelty | None]:
        """The calibrated labeller, and what finds the rows that fit no code. Both are built on first use."""
        model = self._model
        training = lineage.trace(model).by_code
        has_all_the_text = training.keys() >= model.codes.prefixes.keys()
        odds = self._given_odds
        if has_all_the_text and not self._settings.prior:
            odds = _training_odds(training, self._labels)
        labeller = Labeller(model, real_rows(model, training, TRAIN, ROW_TOKENS), self._load(model).score, odds)
        held_out = real_rows(model, training, VALIDATION, ROW_TOKENS)
        held_out = random.Random(0).sample(held_out, min(len(held_out), _HELD_OUT_ROWS))
        losses = labeller.calibrate(held_out) if held_out else []
        base = None if self._settings.label_all else untuned_base(model, self._settings.base_model)
        if base is None:
            return labeller, None
        return labeller, Novelty(self._load(base), [row.text for row in held_out], losses)

    def _predicted(self, line: Line, belief: Belief) -> Cells:
        """Return a row's new cells. A number is its codes' mean, and `probability` is that of all the rest together."""
        probabilities = belief.probabilities
        numbers = self._model.codes.numbers
        cells = Cells()
        certainties = []
        checks = []
        for column, names in self._classes.items():
            if column in numbers:
                mean = sum(value * probabilities[code] for value, code in numbers[column].items())
                cells[self._titles[column]] = float(f"{mean:.4g}")
                continue
            best = max(names, key=probabilities.__getitem__)
            cells[self._titles[column]] = value_of(column, best) if column else best
            certainties.append(probabilities[best])
            checks += [_Check(code, best, probabilities[code]) for code in line.codes if code in names]
        for label in self._labels:
            probability = probabilities[label]
            cells[f"predicted_{label}"] = int(probability >= 0.5)
            cells[f"probability_{label}"] = round(probability, 4)
            certainties.append(max(probability, 1 - probability))
            if line.has_codes:
                checks.append(_check_of(label, label in line.codes, probability))
        cells["probability"] = round(math.prod(certainties), 4) if certainties else None
        return cells | {"checks": checks}

    def __call__(self, lines: Sequence[Line], first: int, seed: int) -> list[Cells]:
        indices = [index for index, line in enumerate(lines) if line.document.text.strip()]
        texts = [lines[index].document.text.strip() for index in indices]
        labeller, novelty = self._judges
        beliefs = labeller.beliefs(texts)
        unlike = novelty.finds(texts, [belief.loss for belief in beliefs]) if novelty else [False] * len(texts)
        results = [Cells() for _ in lines]
        for index, belief, is_unlike in zip(indices, beliefs, unlike, strict=True):
            results[index] = {"is_unlike": True} if is_unlike else self._predicted(lines[index], belief)
        return results

    def summarize(self, done: Done) -> dict[str, Any]:
        counts = collections.Counter(without_text=0, unlike=0, labels=0)
        suspects: list[dict[str, Any]] = []
        wrong = 0
        for line, cells in done:
            checks = [_Check(*check) for check in cells.get("checks", ())]
            counts["without_text"] += not cells
            counts["unlike"] += "is_unlike" in cells
            counts["labels"] += len(checks)
            if found := list(_disagreements(line, checks)):
                wrong += len(found)
                suspects = heapq.nsmallest(_SUSPECTS, suspects + found, key=lambda suspect: suspect["probability"])
        agreement = 1 - wrong / counts["labels"] if counts["labels"] else None
        return {**counts, "agreement": agreement, "suspects": suspects}


def _disagreements(line: Line, checks: Sequence[_Check]) -> Iterator[dict[str, Any]]:
    """Describe each of a row's own labels that differs from the prediction."""
    where = {"sheet": line.row.sheet, "line": line.row.line, "text": line.document.text}
    for check in checks:
        if check.given != check.predicted:
            yield where | {"label": check.given, "predicted": check.predicted, "probability": check.probability}
