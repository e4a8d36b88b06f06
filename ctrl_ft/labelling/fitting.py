"""Fit a linear labeller to labelled rows, and calibrate it by leaving one row out at a time."""

import bisect
import collections
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse

from ctrl_ft.control.conditions import Condition, Labelled
from ctrl_ft.labelling import calibration
from ctrl_ft.labelling.calibration import Calibration
from ctrl_ft.labelling.encoder import Encoder
from ctrl_ft.labelling.features import FeatureMap, lengths_of
from ctrl_ft.labelling.labeller import EVEN, Belief, LinearLabeller, Odds, Probe, View, beliefs_from, outputs_of
from ctrl_ft.labelling.middle_layer import MiddleLayer
from ctrl_ft.labelling.novelty import Novelty
from ctrl_ft.labelling.questions import Question
from ctrl_ft.labelling.ridge import Ridge
from ctrl_ft.messages import console

MOST_ROWS = 16_000
_CALIBRATION_ROWS = 2000  # Ample for a few weights. Their scores are all in memory at once.
_PENALTIES = 0.1, 1.0, 10.0  # There is a regression for each, and calibration weighs them.
_WORTH_A_VIEW = 0.01  # The gain in left-out accuracy for which the language model is run.
_BATCH_ROWS = 512


class Views(NamedTuple):
    """The views that a labeller may use. At least one is there."""

    encoder: Encoder | None
    middle_layer: MiddleLayer | None
    middle_layer_tokens: int = 30_000  # It is far slower than the encoder, so it is fitted on rows up to so many.


def _capped(rows: Sequence[Labelled]) -> list[Labelled]:
    """Up to `MOST_ROWS` distinct rows, in a fixed random order. Rows of the commonest conditions are left out first."""
    shuffler = random.Random(0)
    distinct = list(dict.fromkeys(rows))
    shuffler.shuffle(distinct)
    turns = collections.defaultdict[Condition, Iterator[int]](itertools.count)
    kept = sorted(distinct, key=lambda row: next(turns[row.codes]))[:MOST_ROWS]
    shuffler.shuffle(kept)
    return kept


def _targets(question: Question, answers: np.ndarray) -> scipy.sparse.csr_array:
    """The `[rows, outputs]` targets of a question: one-hot options, or centred numbers. A row without has zeros."""
    rows = np.flatnonzero(answers >= 0)
    shape = len(answers), question.outputs
    if not question.values:
        return scipy.sparse.csr_array((np.ones(len(rows), "f"), (rows, answers[rows])), shape)
    values = np.take(question.values, answers[rows])
    return scipy.sparse.csr_array(((values - values.mean()).astype("f"), (rows, np.zeros_like(rows))), shape)


class _Regressions:
    """The ridge regressions on one view of some rows, one for each penalty."""

    def __init__(self, view: View, rows: Sequence[Labelled], targets: scipy.sparse.csr_array) -> None:
        self.view = view
        self.rows = len(rows)
        texts = [row.text for row in rows]
        self.embeddings = np.stack(console.in_batches("Fitting the labeller", view, texts, _BATCH_ROWS))
        lengths = lengths_of(texts)
        self.feature_map = FeatureMap.fitted(self.embeddings, lengths, view.is_standardized)
        features = self.feature_map(self.embeddings, lengths)
        gram = (features.T @ features).astype(np.float64)
        self.ridges = [Ridge(features, gram, targets[: self.rows], penalty) for penalty in _PENALTIES]


@dataclass(frozen=True)
class Fit:
    """A labeller, with what was found in fitting it."""

    labeller: LinearLabeller
    qualities: list[float]  # For each question: the left-out accuracy, or the share of a number's variance.
    _rows: Sequence[Labelled]  # Those that every view has read.
    _ridges: Sequence[Ridge]
    _mixtures: np.ndarray  # [ridges, outputs]

    def left_out(self) -> Iterator[tuple[Labelled, Belief]]:
        """Yield training rows, each with the belief of a labeller that was fitted without it."""
        labeller = self.labeller
        for start in range(0, len(self._rows), _BATCH_ROWS):
            rows = self._rows[start : start + _BATCH_ROWS]
            each = np.stack([ridge.left_out(slice(start, start + len(rows))) for ridge in self._ridges])
            scores = np.einsum("kro,ko->ro", each, self._mixtures) + labeller.bias
            unlike = np.zeros(len(rows), bool)
            yield from zip(rows, beliefs_from(scores, labeller.questions, labeller.training_odds, unlike), strict=True)


def _calibrated(question: Question, scores: np.ndarray, answers: np.ndarray) -> Calibration:
    """Calibrate the `[rows, outputs, ridges]` left-out scores of the first rows. `answers` are those of all rows."""
    first = answers[: len(scores)]
    answered = first >= 0
    if not answered.any():
        return Calibration(np.ones(scores.shape[2]), np.zeros(question.outputs), quality=0.0)
    if question.values:
        return calibration.for_a_number(scores[answered, 0], np.take(question.values, first[answered]))
    counts = np.bincount(answers[answers >= 0], minlength=question.outputs) + 0.5
    return calibration.for_a_choice(scores[answered], first[answered], counts / counts.sum())


class _Fitter:
    """Holds the rows and the questions, for fits on one set of views and then on another."""

    def __init__(self, rows: Sequence[Labelled], questions: Sequence[Question], odds: Odds) -> None:
        self.rows = rows
        self._questions = questions
        self._odds = odds
        self._answers = [question.answers(rows) for question in questions]
        self._targets = scipy.sparse.hstack(list(map(_targets, questions, self._answers)), format="csr")

    def regressions(self, view: View, count: int) -> _Regressions:
        """Fit the regressions on a view of the first `count` rows."""
        return _Regressions(view, self.rows[:count], self._targets)

    def fit(self, of_views: Sequence[_Regressions], count: int) -> Fit:
        """Join the regressions on some views into a labeller, which is calibrated on the first `count` rows."""
        ridges = [ridge for regressions in of_views for ridge in regressions.ridges]
        scores = np.stack([ridge.left_out(slice(min(count, _CALIBRATION_ROWS))) for ridge in ridges], axis=2)
        mixtures = np.zeros((len(ridges), scores.shape[1]), np.float32)
        bias = np.zeros(scores.shape[1])
        typical: dict[str, float] = {}
        qualities = []
        for (question, outputs), answers in zip(outputs_of(self._questions), self._answers, strict=True):
            found = _calibrated(question, scores[:, outputs], answers)
            mixtures[:, outputs] = found.mixture[:, None]
            bias[outputs] = found.bias
            typical.update(zip(question.options, found.typical, strict=False))  # A number has none.
            qualities.append(found.quality)

        probes = []
        for regressions, of_view in zip(of_views, np.split(mixtures, len(of_views)), strict=True):
            weights = sum(ridge.weights * mixture for ridge, mixture in zip(regressions.ridges, of_view, strict=True))
            probes.append(Probe(regressions.view, regressions.feature_map, np.asarray(weights)))
        labeller = LinearLabeller(self._questions, self._odds, typical, probes, bias, self._novelty(of_views[0]))
        return Fit(labeller, qualities, self.rows[:count], ridges, mixtures)

    def _novelty(self, regressions: _Regressions) -> Novelty | None:
        points = regressions.feature_map.standardized(regressions.embeddings)
        conditions = [row.codes for row in self.rows[: regressions.rows]]
        return Novelty.fitted(points, conditions, regressions.view.novelty_slack)


def _rows_within(tokens: int, view: MiddleLayer, rows: Sequence[Labelled]) -> int:
    """How many of the first rows the view can read in so many tokens."""
    totals = list(itertools.accumulate(len(view.ids(row.text)) for row in rows))
    return max(1, bisect.bisect_right(totals, tokens))


def fit(rows: Sequence[Labelled], questions: Sequence[Question], views: Views, odds: Odds = EVEN) -> Fit:
    """Fit a labeller. It uses the middle layer only if there is no encoder, or if that gains a point of accuracy."""
    fitter = _Fitter(_capped(rows), questions, odds)
    every = len(fitter.rows)
    encoder, middle_layer, tokens = views
    if encoder and middle_layer and not encoder.can_read([row.text for row in fitter.rows[:_BATCH_ROWS]]):
        encoder = None

    of_views = [fitter.regressions(encoder, every)] if encoder else []
    alone = fitter.fit(of_views, every) if encoder else None
    if alone and (not middle_layer or np.mean(alone.qualities) > 1 - _WORTH_A_VIEW):
        return alone

    assert middle_layer
    count = _rows_within(tokens, middle_layer, fitter.rows)
    both = fitter.fit([*of_views, fitter.regressions(middle_layer, count)], count)
    if alone is None:
        return both
    on_the_same_rows = fitter.fit(of_views, count)
    gain = np.mean(both.qualities) - np.mean(on_the_same_rows.qualities)
    return both if gain >= _WORTH_A_VIEW else alone
