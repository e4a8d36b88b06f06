"""Which codes a text has, by the model and by a classifier of its training rows together.

Alone, a model agrees with nearly all that it has written, and tells codes that share their words apart less well than
the classifier does. The classifier has no sense of what words mean. So their evidence is added.
"""

import random
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy.special import softmax

from ctrl_ft.control.codes import Blend
from ctrl_ft.control.conditions import Condition, neighbours
from ctrl_ft.data.records.store import Records
from ctrl_ft.evaluation.judge import classifier, regressor
from ctrl_ft.inference import attribution
from ctrl_ft.synthesis.journal import Row
from ctrl_ft.weights.pretrained import Pretrained

_REAL_TOKENS, _ROWS_FOR_A_CLASSIFIER = 1_000_000, 10_000
_TRUST = 0.5  # The model's evidence counts for this much, since it is far too sure of itself.
_SHORTLIST = 3  # The model reads a text once for each code, so it gets only the classifier's likeliest of a column.
_SUPPORT = 0.5  # Of the probability that the classifier gives to the label of a typical real row.
Beliefs = dict[str | None, dict[str, float]]  # For each column, the probability of each code.


def real_rows(model: Pretrained, training: Mapping[str, Records], split: str, length: int) -> list[Row]:
    count = 1 + _REAL_TOKENS // length // max(1, len(training))
    pieces = (piece for name, records in training.items() for piece in records.sample(split, name, count, length))
    return list(dict.fromkeys(Row(piece.codes, model.tokenizer.decode(piece.tokens).strip()) for piece in pieces))


class Labeller:
    def __init__(self, model: Pretrained, real: Sequence[Row], score: attribution.Score, prior: Blend = None) -> None:
        """A column has a classifier if `real` has rows of all its codes. Numbers go by a regression alone."""
        self._model, self._score, self._odds = model, score, attribution.prior_odds(model.codes, prior)
        rows = random.Random(0).sample(list(real), min(len(real), _ROWS_FOR_A_CLASSIFIER))
        self._classifiers, self._regressors, self._least_support = {}, {}, {}
        for column, names in model.codes.rivals.items():
            pairs = [(row.text, code) for row in rows for code in row.codes if code in names and row.text]
            texts, labels = [text for text, _ in pairs], [code for _, code in pairs]
            if column in model.codes.numbers and texts:
                values = {code: value for value, code in model.codes.numbers[column].items()}
                self._regressors[column] = regressor(texts, [values[code] for code in labels])
            elif len(set(labels)) == len(names) > 1:
                self._classifiers[column] = fitted = classifier(texts, labels)
                of_labels = fitted.predict_proba(texts)[fitted.classes_ == np.array(labels)[:, None]]
                self._least_support[column] = _SUPPORT * np.median(of_labels)

    def supports(self, conditions: Sequence[Condition], texts: Sequence[str]) -> np.ndarray:
        """Whether the classifiers, with no help from the model, find that each text has the codes of its condition."""
        agreed = np.ones(len(texts), bool)
        for column, fitted in self._classifiers.items():
            is_asked = np.array([np.isin(fitted.classes_, condition) for condition in conditions])
            support = fitted.predict_proba(texts).sum(axis=1, where=is_asked)
            agreed &= ~is_asked.any(axis=1) | (support >= self._least_support[column])
        return agreed

    def _shortlists(self, texts: Sequence[str]) -> list[set[str]]:
        shortlists = [set(self._model.codes.prefixes) for _ in texts]
        for fitted in self._classifiers.values():
            odds = fitted.predict_proba(texts) * [self._odds[name] for name in fitted.classes_]
            for shortlist, order in zip(shortlists, np.argsort(-odds), strict=True):
                shortlist.difference_update(fitted.classes_[order[_SHORTLIST:]])
        return shortlists

    def _of_column(
        self, column: str | None, texts: Sequence[str], ranked: Sequence[Sequence[attribution.Attribution]]
    ) -> Iterator[dict[str, float]]:
        if column in self._regressors:
            codes = self._model.codes.numbers[column]
            shares = (neighbours(list(codes), estimate) for estimate in self._regressors[column].predict(texts))
            return ({code: float(near.get(value, 0)) for value, code in codes.items()} for near in shares)
        names = sorted(self._model.codes.rivals[column])  # As a classifier orders them.
        found = ({code.control_code: code.probability for code in codes} for codes in ranked)
        evidence = np.log(np.maximum([[each[name] for name in names] for each in found], 1e-300))
        if column in self._classifiers:
            evidence = _TRUST * evidence + self._classifiers[column].predict_log_proba(texts)
        with np.errstate(divide="ignore"):
            evidence += np.log([self._odds[name] for name in names])
        return (dict(zip(names, row, strict=True)) for row in softmax(evidence, axis=1).tolist())

    def beliefs(self, texts: Sequence[str]) -> list[Beliefs]:
        ranked = attribution.rank(self._model, texts, None, self._score, self._shortlists(texts))
        columns = list(self._model.codes.rivals)
        by_column = [self._of_column(column, texts, ranked) for column in columns]
        return [dict(zip(columns, each, strict=True)) for each in zip(*by_column, strict=True)]
