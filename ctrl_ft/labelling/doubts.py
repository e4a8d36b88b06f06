"""Compare rows' own labels with a labeller's predictions, to find the labels that are probably wrong."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ctrl_ft.control.conditions import Labelled
from ctrl_ft.labelling.labeller import Belief
from ctrl_ft.labelling.questions import Question
from ctrl_ft.storage import files

FILE = "doubtful_labels.jsonl"  # In the run folder. The model folder holds no training text.


class Check(NamedTuple):
    """A row's own label, beside the prediction."""

    label: str
    predicted: str
    probability: float  # Of the row's own label.


def _of_a_separate_label(label: str, is_given: bool, probability: float) -> Check:
    absent = f"not {label}"
    predicted = label if probability >= 0.5 else absent
    return Check(label, predicted, probability) if is_given else Check(absent, predicted, 1 - probability)


def checks(questions: Sequence[Question], codes: Collection[str], belief: Belief, has_all: bool) -> Iterator[Check]:
    """Compare each of a row's codes with a belief. If it `has_all` its labels, one that it lacks is checked too."""
    probabilities = belief.probabilities
    for question in questions:
        if question.is_a_label:
            label = question.options[-1]
            if has_all:
                yield _of_a_separate_label(label, label in codes, probabilities[label])
        elif not question.values:
            for code in codes:
                if code in question.options:
                    yield Check(code, belief.best(question), probabilities[code])


def write(run: Path, questions: Sequence[Question], left_out: Iterable[tuple[Labelled, Belief]]) -> int:
    """List the training rows whose labels differ from their left-out predictions, and return how many there are."""
    doubts = [
        {**check._asdict(), "text": row.text}
        for row, belief in left_out
        for check in checks(questions, row.codes, belief, has_all=True)
        if check.label != check.predicted
    ]
    doubts.sort(key=lambda doubt: doubt["probability"])
    files.write_text(run / FILE, "".join(json.dumps(doubt, ensure_ascii=False) + "\n" for doubt in doubts))
    return len(doubts)


def read(run: Path) -> dict[tuple[str, str], Check]:
    """A run's doubtful labels, by text and label."""
    path = run / FILE
    found = {}
    for line in path.read_bytes().splitlines() if path.is_file() else ():
        doubt = json.loads(line)
        found[doubt["text"], doubt["label"]] = Check(doubt["label"], doubt["predicted"], doubt["probability"])
    return found
