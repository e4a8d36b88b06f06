"""Rank a model's codes by how well each explains a text, within each column."""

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

Score = Callable[[Sequence[tuple[Condition, Ids]]], np.ndarray]
_FEWEST_TOKENS, _BATCH = 10, 32
_Text = TypeVar("_Text")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Attribution:
    control_code: str
    perplexity: float
    probability: float  # Among the codes of its column.
    column: str | None = None
    is_short: bool = False  # Whether the text has under ten tokens, which are too few to rely on.


def in_batches(
    title: str, function: Callable[[Sequence[_Text]], list[_Result]], texts: Sequence[_Text]
) -> list[_Result]:
    """`function` of all the texts, with a progress bar."""
    results: list[_Result] = []
    with console.progress(title, len(texts)) as progress:
        while len(results) < len(texts):
            progress(len(results), f"{len(results):,} of {len(texts):,} texts")
            results += function(texts[len(results) : len(results) + _BATCH])
    return results


def prior_odds(codes: Codes, prior: Blend) -> Mapping[str, float]:
    if not codes.prefixes:
        raise InputError("This model has no control codes to attribute a text to. Pass a tuned model.")
    odds = dict.fromkeys(codes.prefixes, 1.0)
    for (name, *others), weight in codes.weights(prior).items():
        if others:
            raise InputError("A prior gives odds to single codes, such as yelp:3,negative:2.")
        odds[name] = weight
    if min(odds.values()) < 0 or not all(any(map(odds.get, names)) for names in codes.rivals.values()):
        raise InputError("A prior gives odds, such as Moby:3,Austen:1. None can be negative, and not all can be 0.")
    return odds


def _ranked(column: str | None, odds: Mapping[str, float], scores: np.ndarray, tokens: int) -> list[Attribution]:
    posterior = scores + [math.log(value) if value else -math.inf for value in odds.values()]
    probabilities = np.exp(posterior - np.logaddexp.reduce(posterior))
    names = list(odds)
    perplexities, is_short = np.exp(np.minimum(-scores / tokens, 700)).tolist(), tokens < _FEWEST_TOKENS
    return [
        Attribution(names[index], perplexities[index], float(probabilities[index]), column, is_short)
        for index in np.argsort(-posterior, kind="stable")
    ]


def winners(ranked: Sequence[Attribution]) -> dict[str | None, str]:
    """The first code of each column."""
    return {code.column: code.control_code for code in reversed(ranked)}


def rank(model: Pretrained, texts: Sequence[str], prior: Blend, score: Score) -> list[list[Attribution]]:
    """With several columns, each code is scored alone, and then again beside the winners of the other columns.

    Alone, a code would get the credit for whatever it mostly came with in training.
    """
    codes = model.codes
    odds, encoded = prior_odds(codes, prior), list(map(model.tokenizer.encode, texts))
    if not all(map(str.strip, texts)) or not all(map(len, encoded)):
        raise InputError("The text to attribute is empty. Pass a sentence or more.")

    def in_column(column: str | None, best: Sequence[Mapping[str | None, str]]) -> list[list[Attribution]]:
        column_odds = {name: odds[name] for name in codes.rivals[column]}
        others = [[code for at, code in each.items() if column and at not in (column, None)] for each in best]
        pairs = zip(others, encoded, strict=True)
        asked = [(codes.ordered([name, *beside]), ids) for beside, ids in pairs for name in column_odds]
        scores = score(asked).reshape(len(texts), -1)
        return [_ranked(column, column_odds, row, len(ids)) for row, ids in zip(scores, encoded, strict=True)]

    ranked: list[list[Attribution]] = [[] for _ in texts]
    for _ in range(2 if len(codes.columns) > 1 else 1):
        best = list(map(winners, ranked))
        by_column = [in_column(column, best) for column in codes.rivals]
        ranked = [[code for part in parts for code in part] for parts in zip(*by_column, strict=True)]
    return ranked
