"""The labeller, which gives each text a calibrated probability for each code."""

import abc
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctrl_ft.control.conditions import Condition, neighbours
from ctrl_ft.labelling.encoder import Encoder
from ctrl_ft.labelling.entailment import Entailment
from ctrl_ft.labelling.features import FeatureMap, lengths_of
from ctrl_ft.labelling.middle_layer import MiddleLayer
from ctrl_ft.labelling.novelty import Novelty
from ctrl_ft.labelling.questions import ABSENT, Question

View = Encoder | MiddleLayer
Odds = Mapping[str, float]  # Of each code against the others of its column, or of a label against its absence.
EVEN: Odds = {}  # A code that is not listed has odds of 1.


class Belief(NamedTuple):
    """What a labeller concludes about one text."""

    probabilities: dict[str, float]  # Of each code.
    numbers: dict[str | None, float]  # The estimate for each column of numbers.
    is_unlike: bool  # Whether the text is unlike all the training text.

    def best(self, question: Question) -> str:
        """The likeliest code of a column."""
        return max(question.options, key=self.probabilities.__getitem__)


def posterior(logits: np.ndarray, options: Sequence[str], odds: Odds) -> np.ndarray:
    """The `[texts, options]` probabilities, from logits that hold under an even prior."""
    log_prior = [math.log(odds.get(code, 1)) if odds.get(code, 1) else -math.inf for code in options]
    log_posterior = logits + log_prior
    weights = np.exp(log_posterior - log_posterior.max(axis=1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def outputs_of(questions: Sequence[Question]) -> Iterator[tuple[Question, slice]]:
    """Yield each question with the place of its scores among those of all the questions."""
    start = 0
    for question in questions:
        yield question, slice(start, start + question.outputs)
        start += question.outputs


def beliefs_from(scores: np.ndarray, questions: Sequence[Question], odds: Odds, unlike: np.ndarray) -> list[Belief]:
    """Turn `[texts, outputs]` scores into beliefs. A number is shared between the two codes around it."""
    beliefs = [Belief({}, {}, is_unlike) for is_unlike in unlike.tolist()]
    for question, outputs in outputs_of(questions):
        if question.values:
            for belief, (estimate,) in zip(beliefs, scores[:, outputs].tolist(), strict=True):
                near = neighbours(question.values, estimate)
                shares = [near.get(value, 0.0) for value in question.values]
                belief.probabilities.update(zip(question.options, shares, strict=True))
                belief.numbers[question.column] = estimate
            continue
        for belief, row in zip(beliefs, posterior(scores[:, outputs], question.options, odds).tolist(), strict=True):
            belief.probabilities.update(zip(question.options, row, strict=True))
            belief.probabilities.pop(ABSENT, None)
    return beliefs


class Labeller(abc.ABC):
    """Says which codes a text has. `LinearLabeller` does so wherever training text was there to fit one."""

    questions: Sequence[Question]
    training_odds: Odds
    typical: Mapping[str, float]  # For each code, the probability that a usual real row gets, under an even prior.
    entailment: Entailment | None = None  # It travels with the labeller of a model that rewrites, to check the meaning.

    @property
    def encoder(self) -> Encoder | None:
        """The sentence encoder that it reads texts with, if it has one."""
        return None

    @abc.abstractmethod
    def scores(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the `[texts, outputs]` logits or numbers, and whether each text is unlike the training text."""

    def beliefs(self, texts: Sequence[str], odds: Odds | None = None) -> list[Belief]:
        """Return a belief about each text, under these prior odds or else those that the codes had in training."""
        if not texts:
            return []
        scores, unlike = self.scores(texts)
        return beliefs_from(scores, self.questions, self.training_odds if odds is None else odds, unlike)

    @functools.cached_property
    def _chosen_codes(self) -> set[str]:
        return {code for question in self.questions if not question.values for code in question.options}

    def probability(self, belief: Belief, condition: Condition) -> float:
        """The probability of a condition's least likely code. A number is left out, since it lies between its codes."""
        return min((belief.probabilities[code] for code in condition if code in self._chosen_codes), default=1.0)

    def support(self, belief: Belief, condition: Condition) -> float:
        """The probability of a condition's least supported code, as a share of what a usual real row gets.

        The belief must be under an even prior. Where codes are hard to tell apart, no text gets a high probability.
        """
        chosen = [code for code in condition if code in self._chosen_codes]
        return min((belief.probabilities[code] / max(self.typical.get(code, 1), 1e-9) for code in chosen), default=1.0)


@dataclass(frozen=True)
class Probe:
    """The part of a linear labeller that reads one view."""

    view: View
    features: FeatureMap
    weights: np.ndarray  # [features, outputs]


@dataclass
class LinearLabeller(Labeller):
    """A linear classifier on one view of a text or on two. It holds weights and centroids, and nothing of one row."""

    questions: Sequence[Question]
    training_odds: Odds
    typical: Mapping[str, float]
    probes: Sequence[Probe]
    bias: np.ndarray  # [outputs]
    novelty: Novelty | None  # In the view of the first probe.
    entailment: Entailment | None = None

    @property
    def encoder(self) -> Encoder | None:
        return next((probe.view for probe in self.probes if isinstance(probe.view, Encoder)), None)

    def scores(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        lengths = lengths_of(texts)
        scores = np.tile(self.bias, (len(texts), 1))
        unlike = np.zeros(len(texts), bool)
        for probe in self.probes:
            embeddings = probe.view(texts)
            scores += probe.features(embeddings, lengths) @ probe.weights
            if self.novelty and probe is self.probes[0]:
                unlike = self.novelty.finds(probe.features.standardized(embeddings))
        return scores, unlike
