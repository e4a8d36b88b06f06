"""Which codes a text has, by the model and by a classifier of its training rows together.

Alone, a model agrees with nearly all that it has generated, and tells codes that share their words apart less well than
the classifier does. The classifier has no sense of what words mean. So their evidence is added.
"""

import dataclasses
import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from ctrl_ft.control.conditions import Condition, Labelled, neighbours
from ctrl_ft.data.records.store import TRAIN, UNLABELLED, Records
from ctrl_ft.inference.attribution import Score
from ctrl_ft.recovery import lineage
from ctrl_ft.text.classifiers import classifier, regressor
from ctrl_ft.weights.pretrained import Pretrained

ROW_TOKENS = 256  # A longer document counts as several rows.
_REAL_TOKENS = 1_000_000  # Read from the training text, over all codes.
_ROWS_FOR_A_CLASSIFIER = 10_000
_TRUST = (0.5, 1.0)  # The weights of the model's evidence, which is far too sure of itself, and of the classifier's.
# Prior standard deviation of the log weights, from one table to another. A few held-out rows cannot move them far.
_TRUST_SPREAD = 0.35
_SHORTLIST = 3  # The model reads a text once for each code, so it gets only the classifier's likeliest of a column.
_SUPPORT = 0.5  # Of the probability that the classifier gives to the label of a typical real row.


class Belief(NamedTuple):
    """What the labeller concludes about one text."""

    probabilities: dict[str, float]  # Of each code.
    loss: float  # The model's, for each token, under the codes that explain the text best.


def real_rows(model: Pretrained, training: Mapping[str, Records], split: str, length: int) -> list[Labelled]:
    """Sample distinct rows of up to `length` tokens from a split of the records, evenly over the codes."""
    streams = [*training.items(), *{(UNLABELLED, each) for each in training.values() if UNLABELLED in each.streams}]
    count = 1 + _REAL_TOKENS // length // max(1, len(streams))
    pieces = (piece for name, records in streams for piece in records.sample(split, name, count, length))
    rows = (Labelled(piece.codes, model.tokenizer.decode(piece.tokens[piece.scored()]).strip()) for piece in pieces)
    return [row for row in dict.fromkeys(rows) if row.text]


def independent_labels(model: Pretrained) -> list[str]:
    """Return the codes of which a text can have several or none. Each is a question of yes or no."""
    named = {name.strip() for name in (model.history.get("settings", {}).get("label_columns") or "").split(",")}
    several = {code for column in model.codes.columns.values() if column.most > 1 for code in column.codes}
    return [name for name in model.codes.prefixes if name in named | several]


@dataclass(frozen=True)
class _Choice:
    """One classification problem: among the codes of a column, or between one label and `UNLABELLED`."""

    options: tuple[str, ...]  # Sorted, as a classifier has them.
    odds: np.ndarray  # Before the text is seen.
    classifier: Any = None  # If the real rows have every option.
    least_support: float = 0.0
    trust: tuple[float, ...] = _TRUST

    def answers(self, row: Labelled) -> list[str]:
        """Return the options that are right for a row."""
        codes = [code for code in row.codes if code in self.options]
        if not codes and UNLABELLED in self.options:
            return [UNLABELLED]
        return codes

    def fitted(self, rows: Sequence[Labelled]) -> "_Choice":
        """Return a copy with a classifier fitted to `rows`, if they have every one of two or more options."""
        pairs = [(row.text, code) for row in rows for code in self.answers(row)]
        if not len({code for _, code in pairs}) == len(self.options) > 1:
            return self
        texts, labels = zip(*pairs, strict=True)
        fitted = classifier(texts, labels)
        of_labels = fitted.predict_proba(texts)[fitted.classes_ == np.array(labels)[:, None]]
        return dataclasses.replace(self, classifier=fitted, least_support=_SUPPORT * np.median(of_labels))

    def by_the_classifier(self, texts: Sequence[str]) -> np.ndarray:
        """Return the classifier's `[texts, options]` log-probabilities, or zeros if there is no classifier."""
        if not self.classifier:
            return np.zeros((len(texts), len(self.options)))
        return np.asarray(self.classifier.predict_log_proba(texts))

    def calibrated(self, evidence: np.ndarray, rows: Sequence[Labelled]) -> "_Choice":
        """Return a copy with the weights of evidence that best predict the labels of held-out rows."""
        is_right = np.array([np.isin(self.options, self.answers(row)) for row in rows])
        prior = np.log(is_right.sum(axis=0) + 1)

        def loss(change: np.ndarray) -> float:
            found = log_softmax(evidence @ (np.exp(change) * _TRUST) + prior, axis=1)
            return float(change @ change / (2 * _TRUST_SPREAD**2) - found[is_right].sum())

        return dataclasses.replace(self, trust=tuple(np.exp(minimize(loss, np.zeros(2)).x) * _TRUST))


class Labeller:
    """Estimates which codes a text has, by adding the evidence of the model and of classifiers of real rows."""

    def __init__(
        self, model: Pretrained, real: Sequence[Labelled], score: Score, odds: Mapping[str, float] | None = None
    ) -> None:
        """Fit the classifiers to the `real` rows.

        `odds` are the prior odds of each code against the others of its column, or of a label against its absence.
        """
        self._model = model
        self._score = score
        codes = model.codes
        labels = independent_labels(model)
        rows = random.Random(0).sample(list(real), min(len(real), _ROWS_FOR_A_CLASSIFIER))
        self._regressors = {}
        for column, by_value in codes.numbers.items():
            pairs = [(row.text, value) for row in rows for value, code in by_value.items() if code in row.codes]
            if pairs:
                self._regressors[column] = regressor(*zip(*pairs, strict=True))
        groups = [
            sorted(set(names).difference(labels))
            for column, names in codes.competing.items()
            if column not in self._regressors
        ]
        self._choices = [
            _Choice(tuple(names), np.array([(odds or {}).get(name, 1.0) for name in names])).fitted(rows)
            for names in [*filter(None, groups), *([UNLABELLED, label] for label in labels)]
        ]

    @classmethod
    def of(cls, model: Pretrained, score: Score) -> "Labeller":
        """Build a labeller whose classifiers are fitted to the model's training text, if that is still there."""
        return cls(model, real_rows(model, lineage.trace(model).by_code, TRAIN, ROW_TOKENS), score)

    def calibrate(self, held_out: Sequence[Labelled]) -> list[float]:
        """Fit the probabilities to these rows, and return the loss of each."""
        evidence, losses = self._evidence([row.text for row in held_out])
        self._choices = [
            choice.calibrated(each, held_out) for choice, each in zip(self._choices, evidence, strict=True)
        ]
        return list(map(float, losses))

    def supports(self, conditions: Sequence[Condition], texts: Sequence[str]) -> np.ndarray:
        """Whether the classifiers, with no help from the model, find that each text has the codes of its condition."""
        agreed = np.ones(len(texts), bool)
        for choice in self._choices:
            is_asked = np.array([np.isin(choice.options, condition) for condition in conditions])
            support = np.exp(choice.by_the_classifier(texts)).sum(axis=1, where=is_asked)
            agreed &= ~is_asked.any(axis=1) | (support >= choice.least_support)
        return agreed

    def _evidence(self, texts: Sequence[str]) -> tuple[list[np.ndarray], np.ndarray]:
        """Return each choice's `[texts, options, 2]` log-probabilities, by model and classifier, and each text's loss.

        The model reads a code beside the classifiers' favourites of the other columns. Alone, it would get the credit
        for whatever it mostly came with in training.
        """
        codes = self._model.codes
        ids = list(map(self._model.tokenizer.encode, texts))
        found = [choice.by_the_classifier(texts) for choice in self._choices]
        ranked = [np.argsort(-np.exp(each) * choice.odds) for choice, each in zip(self._choices, found, strict=True)]
        asked: dict[tuple[int, int, int], tuple[Condition, int]] = {}
        for text in range(len(texts)):
            pairs = zip(self._choices, ranked, strict=True)
            favourites = [
                choice.options[order[text, 0]] if choice.classifier else UNLABELLED for choice, order in pairs
            ]
            for at, choice in enumerate(self._choices):
                for option in ranked[at][text, : _SHORTLIST if choice.classifier else None].tolist():
                    name = choice.options[option]
                    others = favourites[:at] + favourites[at + 1 :]
                    joined = [code for code in others if code in codes.column_of and name in ("", *codes.column_of)]
                    condition = codes.ordered([name, *joined] if name else joined)
                    asked[at, text, option] = condition, text
        distinct = list(dict.fromkeys(asked.values()))
        scores = dict(zip(distinct, self._score([(condition, ids[text]) for condition, text in distinct]), strict=True))
        by_the_model = [np.full(each.shape, np.inf) for each in found]
        best = np.full(len(texts), -np.inf)
        for (at, text, option), key in asked.items():
            by_the_model[at][text, option] = scores[key]
            best[text] = max(best[text], scores[key])
        if not self._choices:  # It has only numbers.
            best = self._score([((), each) for each in ids])
        # An option that was not read ties with the worst that was.
        filled = (np.where(np.isinf(each), each.min(axis=1, keepdims=True), each) for each in by_the_model)
        losses = -best / [max(1, len(each)) for each in ids]
        return [np.stack(pair, 2) for pair in zip(filled, found, strict=True)], losses

    def beliefs(self, texts: Sequence[str]) -> list[Belief]:
        """Return, for each text, the probability of every code and the model's loss.

        A number is estimated by a regression alone, and is shared between the two codes around it.
        """
        if not texts:
            return []
        evidence, losses = self._evidence(texts)
        beliefs = [Belief({}, loss) for loss in losses.tolist()]
        for choice, each in zip(self._choices, evidence, strict=True):
            prior = [math.log(odds) if odds else -math.inf for odds in choice.odds]
            for belief, row in zip(beliefs, softmax(each @ choice.trust + prior, axis=1).tolist(), strict=True):
                belief.probabilities.update(pair for pair in zip(choice.options, row, strict=True) if pair[0])
        for column, fitted in self._regressors.items():
            by_value = self._model.codes.numbers[column]
            for belief, estimate in zip(beliefs, fitted.predict(texts), strict=True):
                near = neighbours(list(by_value), estimate)
                belief.probabilities.update({code: float(near.get(value, 0)) for value, code in by_value.items()})
        return beliefs

    def probability(self, belief: Belief, condition: Condition) -> float:
        """Return the probability that `belief` gives to the least likely code of a condition.

        A number is left out, since it lies between its codes.
        """
        codes = self._model.codes
        return min(
            (belief.probabilities[c] for c in condition if codes.column_of.get(c) not in codes.numbers), default=1
        )
