"""CTRL's source attribution: how likely the language model finds a text under each code."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ctrl_ft.control.conditions import Condition
from ctrl_ft.labelling.labeller import EVEN, Labeller, posterior
from ctrl_ft.labelling.questions import ABSENT, Question, questions_of
from ctrl_ft.tokenizers.base import Ids
from ctrl_ft.weights.pretrained import Pretrained

# Gives the log-probability of each text's ids under its condition.
Score = Callable[[Sequence[tuple[Condition, Ids]]], np.ndarray]
Likelihoods = Sequence[Mapping[str, np.ndarray]]  # For each question, the texts' log-probabilities under each option.


def _winners(question: Question, by_option: Mapping[str, np.ndarray]) -> list[str]:
    """For each text, the option under which it is likeliest."""
    best = np.argmax([by_option[option] for option in question.options], axis=0)
    return [question.options[index] for index in best]


def likelihoods(model: Pretrained, questions: Sequence[Question], texts: Sequence[Ids], score: Score) -> Likelihoods:
    """Score tokenized texts under each option of each question.

    With several columns, each code is scored alone, and then again beside the winners of the other columns. Alone, a
    code would get the credit for whatever it mostly came with in training.
    """

    def of_question(question: Question, winners: Mapping[Question, Sequence[str]]) -> dict[str, np.ndarray]:
        joinable = [other for other in winners if question.column and other.column not in (question.column, None)]
        asked = []
        for option in question.options:
            for index, ids in enumerate(texts):
                names = [option, *(winners[other][index] for other in joinable)]
                asked.append((model.codes.ordered([name for name in names if name != ABSENT]), ids))
        return dict(zip(question.options, score(asked).reshape(-1, len(texts)), strict=True))

    alone = [of_question(question, {}) for question in questions]
    if len(model.codes.columns) < 2:
        return alone
    winners = {question: _winners(question, found) for question, found in zip(questions, alone, strict=True)}
    return [of_question(question, winners) for question in questions]


class PerplexityLabeller(Labeller):
    """Labels by Bayes' rule over the language model's likelihoods, for a model that has no training text to fit to.

    Its probabilities are not calibrated, and it finds no text unlike the training text.
    """

    def __init__(self, model: Pretrained, score: Score) -> None:
        self.questions = questions_of(model)
        self.training_odds = EVEN
        self.typical = {}
        self._model = model
        self._score = score

    def scores_from(self, found: Likelihoods) -> np.ndarray:
        """The `[texts, outputs]` scores: the likelihoods themselves, or for a number its posterior mean."""
        scores = []
        for question, by_option in zip(self.questions, found, strict=True):
            logits = np.stack([by_option[option] for option in question.options], axis=1)
            if question.values:
                logits = posterior(logits, question.options, EVEN) @ np.array(question.values)[:, None]
            scores.append(logits)
        return np.hstack(scores)

    def scores(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        ids = list(map(self._model.tokenizer.encode, texts))
        found = likelihoods(self._model, self.questions, ids, self._score)
        return self.scores_from(found), np.zeros(len(texts), bool)
