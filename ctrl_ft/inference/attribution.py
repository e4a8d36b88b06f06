"""Rank a model's codes by how well each explains a text, within each column."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ctrl_ft.control.codes import Blend, Codes
from ctrl_ft.control.conditions import Condition
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers.base import Ids
from ctrl_ft.weights.pretrained import Pretrained

# Gives the log-probability of each text's ids under its condition.
Score = Callable[[Sequence[tuple[Condition, Ids]]], np.ndarray]

_MIN_RELIABLE_TOKENS = 10
_BATCH_SIZE = 32  # Texts between two updates of the progress bar.
_MAX_LOSS = 700  # The perplexity of a much higher loss would overflow float64.
_Text = TypeVar("_Text")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Attribution:
    """How well one control code explains a text."""

    control_code: str
    perplexity: float
    probability: float  # Among the codes of its column.
    column: str | None = None
    is_short: bool = False  # Whether the text has under ten tokens, which are too few to rely on.


def in_batches(
    title: str, function: Callable[[Sequence[_Text]], list[_Result]], texts: Sequence[_Text]
) -> list[_Result]:
    """Apply `function` to the texts a batch at a time, under a progress bar, and return all its results."""
    results: list[_Result] = []
    with console.progress(title, len(texts)) as progress:
        for start in range(0, len(texts), _BATCH_SIZE):
            progress(start, f"{start:,} of {len(texts):,} texts")
            results += function(texts[start : start + _BATCH_SIZE])
    return results


def prior_odds(codes: Codes, prior: Blend) -> Mapping[str, float]:
    """Return the prior odds of every code of the model: those that `prior` gives it, or else 1."""
    if not codes.prefixes:
        raise InputError("This model has no control codes to attribute a text to. Pass a tuned model.")
    odds = dict.fromkeys(codes.prefixes, 1.0)
    for (name, *others), weight in codes.weights(prior).items():
        if others:
            raise InputError("A prior gives odds to single codes, such as yelp:3,negative:2.")
        odds[name] = weight
    has_an_impossible_column = any(not any(map(odds.get, names)) for names in codes.competing.values())
    if min(odds.values()) < 0 or has_an_impossible_column:
        raise InputError("A prior gives odds, such as Moby:3,Austen:1. None can be negative, and not all can be 0.")
    return odds


def _ranked(column: str | None, odds: Mapping[str, float], scores: np.ndarray, tokens: int) -> list[Attribution]:
    """Sort a column's codes by posterior probability. `scores` holds one text's log-probability under each code."""
    log_prior = [math.log(value) if value else -math.inf for value in odds.values()]
    log_posterior = scores + log_prior
    probabilities = np.exp(log_posterior - np.logaddexp.reduce(log_posterior))
    perplexities = np.exp(np.minimum(-scores / tokens, _MAX_LOSS)).tolist()
    is_short = tokens < _MIN_RELIABLE_TOKENS
    names = list(odds)
    return [
        Attribution(names[index], perplexities[index], float(probabilities[index]), column, is_short)
        for index in np.argsort(-log_posterior, kind="stable")
    ]


def winners(ranked: Sequence[Attribution]) -> dict[str | None, str]:
    """Map each column to its top-ranked code."""
    return {code.column: code.control_code for code in reversed(ranked)}


def _other_winners(column: str | None, ranked: Sequence[Attribution]) -> list[str]:
    """Return the top-ranked codes of the columns other than `column`. Codes without a column join no others."""
    if not column:
        return []
    return [code for other, code in winners(ranked).items() if other not in (column, None)]


def rank(model: Pretrained, texts: Sequence[str], prior: Blend, score: Score) -> list[list[Attribution]]:
    """Return, for each text, the model's codes, likeliest first within each column.

    With several columns, each code is scored alone, and then again beside the winners of the other columns. Alone, a
    code would get the credit for whatever it mostly came with in training.
    """
    codes = model.codes
    odds = prior_odds(codes, prior)
    encoded = [model.tokenizer.encode(text) for text in texts]
    if not all(map(str.strip, texts)) or not all(map(len, encoded)):
        raise InputError("The text to attribute is empty. Pass a sentence or more.")

    def rank_column(column: str | None, last_pass: Sequence[Sequence[Attribution]]) -> list[list[Attribution]]:
        column_odds = {name: odds[name] for name in codes.competing[column]}
        pairs = []
        for ranking, ids in zip(last_pass, encoded, strict=True):
            others = _other_winners(column, ranking)
            pairs += [(codes.ordered([name, *others]), ids) for name in column_odds]
        scores = score(pairs).reshape(len(texts), -1)
        return [_ranked(column, column_odds, row, len(ids)) for row, ids in zip(scores, encoded, strict=True)]

    ranked: list[list[Attribution]] = [[] for _ in texts]
    passes = 2 if len(codes.columns) > 1 else 1
    for _ in range(passes):
        by_column = [rank_column(column, ranked) for column in codes.competing]
        ranked = [list(itertools.chain(*columns)) for columns in zip(*by_column, strict=True)]
    return ranked
