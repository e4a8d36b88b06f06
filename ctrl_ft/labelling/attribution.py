"""Rank a model's codes for a text, by the labeller's probabilities, and give the text's perplexity under each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ctrl_ft.control.codes import Blend, Codes
from ctrl_ft.labelling import perplexity
from ctrl_ft.labelling.labeller import Belief, Labeller, Odds, beliefs_from
from ctrl_ft.labelling.perplexity import PerplexityLabeller, Score
from ctrl_ft.labelling.questions import questions_of
from ctrl_ft.messages.errors import InputError
from ctrl_ft.weights.pretrained import Pretrained

_MIN_RELIABLE_TOKENS = 10
_MAX_LOSS = 700  # The perplexity of a much higher loss would overflow float64.


@dataclass(frozen=True)
class Attribution:
    """How likely a text is to have one control code."""

    control_code: str
    perplexity: float  # The language model's, of the text under this code.
    probability: float  # The labeller's: among the codes of the column, or for a separate label, that it applies.
    column: str | None = None
    is_short: bool = False  # Whether the text has under ten tokens, which are too few to rely on.
    is_unlike: bool = False  # Whether the text is unlike all the training text, so that it may fit no code.


def prior_odds(codes: Codes, prior: Blend) -> Odds | None:
    """Return the prior odds of every code of the model: those that `prior` gives it, or else 1. None without one."""
    if not codes.prefixes:
        raise InputError("This model has no control codes to attribute a text to. Pass a tuned model.")
    if prior is None or prior == "":
        return None
    odds = dict.fromkeys(codes.prefixes, 1.0)
    for (name, *others), weight in codes.weights(prior).items():
        if others:
            raise InputError("A prior gives odds to single codes, such as yelp:3,negative:2.")
        odds[name] = weight
    has_an_impossible_column = any(not any(map(odds.get, names)) for names in codes.competing.values())
    if min(odds.values()) < 0 or has_an_impossible_column:
        raise InputError("A prior gives odds, such as Moby:3,Austen:1. None can be negative, and not all can be 0.")
    return odds


def require_text(model: Pretrained, texts: Sequence[str]) -> None:
    """Raise `InputError` if one of the texts has nothing to attribute."""
    if not all(text.strip() and len(model.tokenizer.encode(text)) for text in texts):
        raise InputError("The text to attribute is empty. Pass a sentence or more.")


def _ranked(codes: Codes, belief: Belief, likelihoods: Mapping[str, float], tokens: int) -> list[Attribution]:
    """One text's attributions, column by column, and likeliest first within each."""
    ranked = []
    for column, names in codes.competing.items():
        of_column = [
            Attribution(
                control_code=name,
                perplexity=float(np.exp(min(-likelihoods[name] / tokens, _MAX_LOSS))),
                probability=belief.probabilities.get(name, 0.0),
                column=column,
                is_short=tokens < _MIN_RELIABLE_TOKENS,
                is_unlike=belief.is_unlike,
            )
            for name in names
        ]
        ranked += sorted(of_column, key=lambda each: (-each.probability, each.perplexity))
    return ranked


def rank(
    model: Pretrained, labeller: Labeller, score: Score, odds: Odds | None, texts: Sequence[str]
) -> list[list[Attribution]]:
    """Return, for each text, the model's codes, likeliest first within each column."""
    ids = list(map(model.tokenizer.encode, texts))
    found = perplexity.likelihoods(model, questions_of(model), ids, score)
    if isinstance(labeller, PerplexityLabeller):  # It would score the texts a second time.
        unlike = np.zeros(len(texts), bool)
        beliefs = beliefs_from(labeller.scores_from(found), labeller.questions, odds or labeller.training_odds, unlike)
    else:
        beliefs = labeller.beliefs([text.strip() for text in texts], odds)
    by_code = {code: of_texts for by_option in found for code, of_texts in by_option.items()}
    return [
        _ranked(model.codes, belief, {code: of_texts[index] for code, of_texts in by_code.items()}, len(ids[index]))
        for index, belief in enumerate(beliefs)
    ]
