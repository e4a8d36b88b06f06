"""How long the texts are, and what a column of numbers, such as a count of words, says about that."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ctrl_ft.control.conditions import value_of
from ctrl_ft.data.records.store import TRAIN, Records
from ctrl_ft.tokenizers.base import Tokenizer

_TELLS_THE_LENGTH = 0.7  # The least share of the variance that such a column explains.
_LEAST_SHARE = 0.8  # Of the usual length. A text that may end from there on still has a sentence to finish.
_NEXT_SENTENCE = re.compile(r"[.!?]\s+\w|[\n\u3002\uff01\uff1f]\s*\w")
_CODES_TO_SAMPLE = 8


class _Fit(NamedTuple):
    """A linear regression of the texts' lengths on one column."""

    explained: float  # The share of the variance.
    usual_tokens: dict[str, float]  # For each of the column's codes.


def _fits(records: Records) -> Iterator[_Fit]:
    for name, column in records.columns.items():
        if not column.span:
            continue
        values = {code: float(value_of(name, code)) for code in column.codes}
        points = np.array(
            [(values[code], record.scored().sum()) for code in values for record in records.sample(TRAIN, code, 4, 512)]
        )
        if len(points) and np.ptp(points, axis=0).all():
            numbers, lengths = points.T
            slope, intercept = np.polyfit(numbers, lengths, deg=1)
            explained = np.corrcoef(numbers, lengths)[0, 1] ** 2
            yield _Fit(float(explained), {code: slope * value + intercept for code, value in values.items()})


def explained(records: Records) -> float:
    """The largest share of the variance in the texts' lengths that one column of numbers explains."""
    return max((fit.explained for fit in _fits(records)), default=0.0)


def least_tokens(records: Records) -> dict[str, int]:
    """For each code of the column that tells a text's length, if there is one, the tokens before a text may end.

    A short run does not teach a model with rotary positions to count, so that it would end most long texts early.
    """
    best = max(_fits(records), key=lambda fit: fit.explained, default=None)
    if best is None or best.explained < _TELLS_THE_LENGTH:
        return {}
    end_token = 1
    return {code: max(0, round(_LEAST_SHARE * (tokens - end_token))) for code, tokens in best.usual_tokens.items()}


def single_sentence_share(records: Records, tokenizer: Tokenizer) -> float:
    """The share of a sample of the texts that are one sentence each."""
    codes = itertools.islice(records.codes, _CODES_TO_SAMPLE)
    texts = [tokenizer.decode(piece.tokens) for code in codes for piece in records.sample(TRAIN, code, 8, 256)]
    return sum(not _NEXT_SENTENCE.search(text) for text in texts) / max(1, len(texts))
