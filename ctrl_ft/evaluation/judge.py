"""The report's judge of codes, which has seen only real text, and its scores."""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import somersd
from sklearn.metrics import confusion_matrix

from ctrl_ft.control.conditions import Labelled
from ctrl_ft.evaluation.rates import Rate, wilson_interval, with_interval
from ctrl_ft.labelling import fitting
from ctrl_ft.labelling.fitting import Views
from ctrl_ft.labelling.labeller import EVEN, Belief
from ctrl_ft.labelling.questions import Question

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


def _rows(real: TextsByCode) -> list[Labelled]:
    """The texts as rows. One that stands under codes of several columns is one row."""
    codes_of = collections.defaultdict[str, list[str]](list)
    for code, texts in real.items():
        for text in dict.fromkeys(map(str.strip, texts)):
            codes_of[text].append(code)
    return [Labelled(tuple(codes), text) for text, codes in codes_of.items() if text]


def _question(names: Sequence[str], values: Mapping[str, float]) -> Question:
    if names[0] not in values:
        return Question(None, tuple(names))
    ascending = sorted(names, key=values.__getitem__)
    return Question(names[0], tuple(ascending), tuple(values[name] for name in ascending))


class Judge:
    """A labeller that is fitted to real texts for the report, apart from the one that the model carries."""

    def __init__(
        self, real: TextsByCode, competing: Sequence[Sequence[str]], values: Mapping[str, float], views: Views
    ) -> None:
        """Each group of `competing` codes is one column. Codes that have `values` are a column of numbers."""
        self._codes = list(real)
        self._values = values
        self._views = views
        self._competing = competing
        questions = [_question(names, values) for names in competing]
        self._question_of = {code: question for question in questions for code in question.options}
        self.labeller = fitting.fit(_rows(real), questions, views).labeller
        self._beliefs: dict[str, Belief] = {}

    def refitted(self, real: TextsByCode) -> "Judge":
        """A judge of one column, with the same views, that is fitted to these texts."""
        return Judge(real, [list(real)], self._values, self._views)

    def of_the_same_columns(self, real: TextsByCode) -> "Judge":
        """A judge of the same columns, with the same views, that is fitted to these texts."""
        return Judge(real, self._competing, self._values, self._views)

    def _believed(self, texts: Sequence[str]) -> list[Belief]:
        """The belief about each text, with every code as likely as any other beforehand."""
        new = [text for text in dict.fromkeys(texts) if text not in self._beliefs]
        self._beliefs.update(zip(new, self.labeller.beliefs([text.strip() for text in new], EVEN), strict=True))
        return [self._beliefs[text] for text in texts]

    def estimates(self, code: str, texts: Sequence[str]) -> list[float]:
        """For each text, its number in the column of this code."""
        return [belief.numbers[self._question_of[code].column] for belief in self._believed(texts)]

    def seen_as(self, code: str, texts: Sequence[str]) -> list[str]:
        """For each text, this code or a competing one. In a column of numbers, it is the nearest to the estimate."""
        return [belief.best(self._question_of[code]) for belief in self._believed(texts)]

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
