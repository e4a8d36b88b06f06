"""What the labeller decides about a text. There is one question for each column, and one for each separate label."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctrl_ft.control.conditions import Labelled
from ctrl_ft.weights.pretrained import Pretrained

ABSENT = ""  # The option that a text does not have a label.


@dataclass(frozen=True)
class Question:
    """Which of these options a text has. If they have `values`, they are the codes of a column of numbers."""

    column: str | None
    options: tuple[str, ...]
    values: tuple[float, ...] = ()  # Ascending.

    @property
    def is_a_label(self) -> bool:
        """Whether it asks only if a text has one label, whichever others it has."""
        return ABSENT in self.options

    @property
    def title(self) -> str:
        """What it is called in a message: its label, or its column, or "code"."""
        return self.options[-1] if self.is_a_label else self.column or "code"

    @property
    def outputs(self) -> int:
        """The number of scores that answer it: one for a number, and otherwise one for each option."""
        return 1 if self.values else len(self.options)

    def answers(self, rows: Sequence[Labelled]) -> np.ndarray:
        """The index of each row's option, or -1 where a row has none."""
        index_of = {code: index for index, code in enumerate(self.options)}
        default = index_of.get(ABSENT, -1)
        return np.array([next((index_of[code] for code in row.codes if code in index_of), default) for row in rows])


def _separate_labels(model: Pretrained) -> set[str]:
    """The codes of which a text can have several or none."""
    label_columns = model.history.get("settings", {}).get("label_columns") or ""
    named = {name.strip() for name in label_columns.split(",")}
    return named.union(*(column.codes for column in model.codes.columns.values() if column.most > 1))


def questions_of(model: Pretrained, names: Sequence[str] | None = None) -> list[Question]:
    """The questions that a model's codes pose, or only those codes that have these `names`."""
    codes = model.codes
    included = set(codes.prefixes if names is None else names)
    labels = _separate_labels(model)
    choices = []
    yes_or_no = []
    for column, competing in codes.competing.items():
        if column in codes.numbers:
            by_value = codes.numbers[column]
            choices.append(Question(column, tuple(by_value.values()), tuple(by_value)))
            continue
        options = [name for name in competing if name in included and name not in labels]
        if options:
            choices.append(Question(column, tuple(options)))
        yes_or_no += [Question(column, (ABSENT, name)) for name in competing if name in included and name in labels]
    return choices + yes_or_no
