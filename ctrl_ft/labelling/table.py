"""Label a table: the likeliest code of each column for each row, with its probability."""

import collections
import functools
import hashlib
import heapq
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ctrl_ft.control.conditions import value_of
from ctrl_ft.labelling import attribution, doubts, opening
from ctrl_ft.labelling.doubts import Check
from ctrl_ft.labelling.labeller import Belief, Labeller
from ctrl_ft.labelling.questions import Question, questions_of
from ctrl_ft.settings import config
from ctrl_ft.tables.output import Cells
from ctrl_ft.tables.reading import Line
from ctrl_ft.tables.task import Done, Load, Task
from ctrl_ft.weights.opening import run_folder_of
from ctrl_ft.weights.pretrained import Pretrained

_SUSPECTS = 20  # As many doubtful labels as a person checks at a sitting.


class Labelling(Task):
    title = "Labelling"

    def __init__(self, model: Pretrained, settings: config.Attribute, load: Load) -> None:
        self._model = model
        self._settings = settings
        self._engine = functools.cache(lambda: load(model))
        self._odds = attribution.prior_odds(model.codes, settings.prior)
        questions = questions_of(model)
        self._has_one_question = len(questions) == 1
        self.added: dict[str, type] = {}
        for question in questions:
            if question.is_a_label:
                self.added |= {self._title(question): int, f"probability_{question.options[-1]}": float}
            else:
                self.added[self._title(question)] = float if question.values else str
        self.added["probability"] = float

    def _title(self, question: Question) -> str:
        """The title of the column that holds the answers to a question."""
        if question.is_a_label:
            return f"predicted_{question.options[-1]}"
        if question.column is None or (self._has_one_question and not question.values):
            return "predicted_code"
        return f"predicted_{question.column}"

    def fingerprint(self, model: Pretrained) -> str:
        """A hash of the stored labeller, if there is one. The language model's weights may never need to be read."""
        content = model.open_labeller()
        return hashlib.sha256(content).hexdigest() if content else model.fingerprint

    @functools.cached_property
    def _labeller(self) -> Labeller:
        return opening.labeller_of(self._model, self._settings, lambda asked: self._engine().score(asked))

    @functools.cached_property
    def _left_out(self) -> dict[tuple[str, str], Check]:
        """The checks of training rows by a labeller that had not seen them. The stored one has learned their labels."""
        run = run_folder_of(self._model)
        return doubts.read(run) if run and self._odds is None else {}

    def _predicted(self, belief: Belief) -> Cells:
        """Return a row's new cells. `probability` is that of all its predicted codes together."""
        cells = Cells()
        certainties = []
        for question in self._labeller.questions:
            title = self._title(question)
            if question.values:
                within_range = min(max(belief.numbers[question.column], question.values[0]), question.values[-1])
                cells[title] = float(f"{within_range:.4g}")
            elif question.is_a_label:
                label = question.options[-1]
                probability = belief.probabilities[label]
                cells[title] = int(probability >= 0.5)
                cells[f"probability_{label}"] = round(probability, 4)
                certainties.append(max(probability, 1 - probability))
            else:
                best = belief.best(question)
                cells[title] = value_of(question.column, best) if question.column else best
                certainties.append(belief.probabilities[best])
        cells["probability"] = round(math.prod(certainties), 4) if certainties else None
        return cells

    def _checks(self, line: Line, belief: Belief) -> list[Check]:
        text = line.document.text.strip()
        found = doubts.checks(self._labeller.questions, line.codes, belief, line.has_codes)
        return [self._left_out.get((text, check.label), check) for check in found]

    def __call__(self, lines: Sequence[Line], first: int, seed: int) -> list[Cells]:
        indices = [index for index, line in enumerate(lines) if line.document.text.strip()]
        texts = [lines[index].document.text.strip() for index in indices]
        results = [Cells() for _ in lines]
        for index, belief in zip(indices, self._labeller.beliefs(texts, self._odds), strict=True):
            if belief.is_unlike and not self._settings.label_all:
                results[index] = {"is_unlike": True}
            else:
                results[index] = self._predicted(belief) | {"checks": self._checks(lines[index], belief)}
        return results

    def summarize(self, done: Done) -> dict[str, Any]:
        counts = collections.Counter(without_text=0, unlike=0, labels=0)
        suspects: list[dict[str, Any]] = []
        wrong = 0
        for line, cells in done:
            checks = [Check(*check) for check in cells.get("checks", ())]
            counts["without_text"] += not cells
            counts["unlike"] += "is_unlike" in cells
            counts["labels"] += len(checks)
            if found := list(_disagreements(line, checks)):
                wrong += len(found)
                suspects = heapq.nsmallest(_SUSPECTS, suspects + found, key=lambda suspect: suspect["probability"])
        agreement = 1 - wrong / counts["labels"] if counts["labels"] else None
        return {**counts, "agreement": agreement, "suspects": suspects}


def _disagreements(line: Line, checks: Sequence[Check]) -> Iterator[dict[str, Any]]:
    """Describe each of a row's own labels that differs from the prediction."""
    for check in checks:
        if check.label != check.predicted:
            yield {"sheet": line.row.sheet, "line": line.row.line, "text": line.document.text, **check._asdict()}
