"""Rank a model's codes by how well each explains a text."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ctrl_ft.control.codes import Blend
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers.base import Ids
from ctrl_ft.weights.pretrained import Pretrained


@dataclass(frozen=True)
class Attribution:
    control_code: str
    perplexity: float
    probability: float


def _odds(model: Pretrained, prior: Blend) -> Mapping[str, float]:
    odds = dict.fromkeys(model.codes.prefixes, 1.0) | model.codes.weights(prior)
    if min(odds.values()) < 0 or not any(odds.values()):
        raise InputError("A prior gives odds, such as Moby:3,Austen:1. None can be negative, and not all can be 0.")
    return odds


def _ranked(odds: Mapping[str, float], scores: np.ndarray, tokens: int) -> list[Attribution]:
    posterior = scores + [math.log(value) if value else -math.inf for value in odds.values()]
    probabilities = np.exp(posterior - np.logaddexp.reduce(posterior))
    names = list(odds)
    return [
        Attribution(names[index], math.exp(min(-scores[index] / tokens, 700)), float(probabilities[index]))
        for index in np.argsort(-posterior, kind="stable")
    ]


def attribute(
    model: Pretrained, texts: Sequence[str], prior: Blend, score: Callable[[Sequence[tuple[str, Ids]]], np.ndarray]
) -> list[list[Attribution]]:
    if not model.codes.prefixes:
        raise InputError(f"{model.name} has no control codes to attribute a text to. Pass a tuned model.")
    odds, encoded = _odds(model, prior), list(map(model.tokenizer.encode, texts))
    if not all(map(str.strip, texts)) or not all(map(len, encoded)):
        raise InputError("The text to attribute is empty. Pass a sentence or more.")
    scores = score([(name, ids) for ids in encoded for name in odds]).reshape(-1, len(odds))
    return [_ranked(odds, own, len(ids)) for own, ids in zip(scores, encoded, strict=True)]
