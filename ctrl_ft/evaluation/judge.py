"""A classifier that has seen only real text, and knows nothing of the model that it judges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix

from ctrl_ft.control.conditions import neighbours
from ctrl_ft.text.classifiers import classifier, regressor

TextsByCode = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Verdict:
    accuracy: float
    low: float
    high: float
    confusion: list[list[int]]  # Rows are the codes asked for, and columns those that the judge saw.

    def of_code(self, index: int) -> float | None:
        row = self.confusion[index]
        return row[index] / sum(row) if sum(row) else None


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The 95% confidence interval of a share, which holds near 0 and 1 too."""
    low, high = binomtest(right, total).proportion_ci(method="wilson")
    return float(low), float(high)


def _labelled(texts: TextsByCode) -> tuple[list[str], list[str]]:
    return [text for of_code in texts.values() for text in of_code], [
        code for code, of_code in texts.items() for _ in of_code
    ]


class Judge:
    def __init__(
        self,
        real: TextsByCode,
        rivals: Sequence[Sequence[str]] = (),
        values: Mapping[str, float] | None = None,
        words_only: bool = False,
    ) -> None:
        """It has a model for each group of `rivals`, or one for all. Codes that have `values` get a regression."""
        self._codes, self._values = list(real), values or {}
        self._rivals, self._models = {name: names for names in rivals for name in names}, dict[str, Any]()
        for names in rivals or [self._codes]:
            texts, labels = _labelled({name: real[name] for name in names})
            if names[0] in self._values:
                self._models |= dict.fromkeys(names, regressor(texts, [self._values[label] for label in labels]))
            else:
                self._models |= dict.fromkeys(names, classifier(texts, labels, words_only))

    def estimates(self, code: str, texts: Sequence[str]) -> list[float]:
        """For each text, its number in the column of this code."""
        return list(map(float, self._models[code].predict(texts)))

    def seen_as(self, code: str, texts: Sequence[str]) -> list[str]:
        """For each text, this code or one of its rivals. As in training, a number counts for both its neighbours."""
        if not texts or code not in self._values:
            return list(map(str, self._models[code].predict(texts))) if texts else []
        names = {self._values[name]: name for name in self._rivals[code]}
        around = (neighbours(sorted(names), estimate) for estimate in self.estimates(code, texts))
        return [code if self._values[code] in near else names[max(near, key=near.__getitem__)] for near in around]

    def verdict(self, texts: TextsByCode) -> Verdict | None:
        _, asked = _labelled(texts)
        if not asked:
            return None
        seen = [name for code, of_code in texts.items() for name in self.seen_as(code, of_code)]
        confusion = confusion_matrix(asked, seen, labels=self._codes)
        right = int(confusion.trace())
        return Verdict(right / len(asked), *wilson_interval(right, len(asked)), confusion.tolist())
