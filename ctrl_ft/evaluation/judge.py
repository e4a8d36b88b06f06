"""A classifier that has seen only real text, and knows nothing of the model that it judges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import somersd
from sklearn.metrics import confusion_matrix

from ctrl_ft.evaluation.rates import Rate, wilson_interval, with_interval
from ctrl_ft.text.classifiers import classifier, regressor

TextsByCode = Mapping[str, Sequence[str]]

_TEXT_AS_TRIALS = 0.75  # The share of pairs in order, among n texts, varies by chance as a share of 0.75 n trials does.


@dataclass(frozen=True)
class Control:
    """How many texts the judge gave to their own code."""

    accuracy: float
    low: float
    high: float
    confusion: list[list[int]]  # Rows are the codes asked for, and columns those that the judge saw.

    def of_code(self, index: int) -> Rate:
        row = self.confusion[index]
        return Rate(row[index], sum(row))


@dataclass(frozen=True)
class Score:
    """Of one column: the share of texts with the right code, or for numbers the share of pairs in the right order."""

    share: float
    low: float
    high: float
    chance: float
    texts: int

    def __str__(self) -> str:
        return with_interval(self.share, self.low, self.high)

    @classmethod
    def of(cls, share: float, chance: float, texts: int, is_of_pairs: bool = False) -> "Score":
        trials = texts * _TEXT_AS_TRIALS if is_of_pairs else texts
        return cls(share, *wilson_interval(share * trials, trials), chance, texts)


def _labelled(texts: TextsByCode) -> tuple[list[str], list[str]]:
    """All the texts, and the code of each."""
    flat = [text for of_code in texts.values() for text in of_code]
    codes = [code for code, of_code in texts.items() for _ in of_code]
    return flat, codes


def _share_in_order(asked: Sequence[float], estimated: Sequence[float]) -> float:
    """Among the pairs whose asked numbers differ, the share whose estimates are in that order. A tie counts half."""
    if len(set(asked)) < 2 or len(set(estimated)) < 2:
        return 0.5
    return float(1 + somersd(asked, estimated).statistic) / 2


class Judge:
    def __init__(
        self,
        real: TextsByCode,
        rivals: Sequence[Sequence[str]] = (),
        values: Mapping[str, float] | None = None,
        words_only: bool = False,
    ) -> None:
        """Fit a model for each group of `rivals`, or one for all. Codes that have `values` get a regression."""
        self._codes = list(real)
        self._values = values or {}
        self._rivals = {name: names for names in rivals for name in names}
        self._models: dict[str, Any] = {}
        for names in rivals or [self._codes]:
            texts, labels = _labelled({name: real[name] for name in names})
            if names[0] in self._values:
                model = regressor(texts, [self._values[label] for label in labels])
            else:
                model = classifier(texts, labels, words_only)
            self._models |= dict.fromkeys(names, model)

    def estimates(self, code: str, texts: Sequence[str]) -> list[float]:
        """For each text, its number in the column of this code."""
        return list(map(float, self._models[code].predict(texts)))

    def seen_as(self, code: str, texts: Sequence[str]) -> list[str]:
        """For each text, this code or a competing one. In a column of numbers, it is the nearest to the estimate."""
        if not texts:
            return []
        if code not in self._values:
            return list(map(str, self._models[code].predict(texts)))
        names = self._rivals[code]
        values = np.array([self._values[name] for name in names])
        return [names[np.abs(values - estimate).argmin()] for estimate in self.estimates(code, texts)]

    def verdict(self, texts: TextsByCode) -> Control | None:
        """The accuracy over all codes, or None if there are no texts."""
        _, asked = _labelled(texts)
        if not asked:
            return None
        seen = [name for code, of_code in texts.items() for name in self.seen_as(code, of_code)]
        confusion = confusion_matrix(asked, seen, labels=self._codes)
        right = Rate(int(confusion.trace()), len(asked))
        return Control(right.share, *right.interval, confusion.tolist())

    def score(self, texts: TextsByCode) -> Score:
        """The score of the texts of one column. Each code weighs the same, so naming the largest earns only chance."""
        flat, asked = _labelled(texts)
        if not flat:
            return Score.of(0.0, 1 / len(texts), 0)
        if asked[0] in self._values:
            in_order = _share_in_order([self._values[code] for code in asked], self.estimates(asked[0], flat))
            return Score.of(in_order, 0.5, len(flat), is_of_pairs=True)
        shares = [self.seen_as(code, of_code).count(code) / len(of_code) for code, of_code in texts.items() if of_code]
        return Score.of(float(np.mean(shares)), 1 / len(texts), len(flat))
