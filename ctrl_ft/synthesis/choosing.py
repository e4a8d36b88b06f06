"""Choose, among the samples that pass the filters, those that become rows: fluent ones that add the most variety.

Sampling hotter would give variety too, but a reader drops most of what it gives.
"""

import collections
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrl_ft.control.conditions import Condition
from ctrl_ft.synthesis.quotas import Quotas
from ctrl_ft.text import words

_DISFLUENT_SHARE = 0.15  # Of a condition's candidates, those with the highest loss are passed over.
_CHOSEN_SHARE = 0.5  # Of a condition's candidates, unless the fluent ones can complete its rows.
_LENGTH_PULL = 3.0  # How hard the choice pulls the rows' mean length towards that of real rows.


class Candidate(NamedTuple):
    condition: Condition
    text: str
    loss: float  # The model's, for a token of the text.


def _pairs(text: str) -> list[tuple[str, str]]:
    """A text's pairs of neighbouring words. Its start and its end count as words, so that stock openings show."""
    return list(itertools.pairwise(["", *words.split(words.folded(text)), ""]))


class Chooser:
    """Holds the word pairs and the lengths of the rows so far, and chooses the next rows against them."""

    def __init__(self, kept: Sequence[str], real: Sequence[str]) -> None:
        self._pairs: set[tuple[str, str]] = set()
        self._rows = 0
        self._pair_count = 0
        self._real_length = statistics.fmean(len(_pairs(text)) for text in real) if real else None
        for text in kept:
            self._add(_pairs(text))

    def _add(self, pairs: Sequence[tuple[str, str]]) -> None:
        self._pairs.update(pairs)
        self._rows += 1
        self._pair_count += len(pairs)

    def _merit(self, pairs: Sequence[tuple[str, str]]) -> float:
        """The share of a text's pairs that are new, less a penalty if it takes the mean length the wrong way."""
        novelty = len(set(pairs) - self._pairs) / len(pairs)
        if not self._real_length or not self._rows:
            return novelty
        excess_so_far = math.log(self._pair_count / self._rows / self._real_length)
        own_excess = math.log(len(pairs) / self._real_length)
        return novelty - _LENGTH_PULL * max(0.0, excess_so_far * own_excess)

    def choose(self, candidates: Sequence[Candidate], missing: Quotas) -> set[int]:
        """Return the indices of the candidates that become rows. The conditions take turns to choose one."""
        by_condition = collections.defaultdict[Condition, list[int]](list)
        for index in np.argsort([candidate.loss for candidate in candidates], kind="stable").tolist():
            by_condition[candidates[index].condition].append(index)

        turns = []
        for condition, indices in by_condition.items():
            share = math.ceil(_CHOSEN_SHARE * len(indices))
            del indices[math.ceil((1 - _DISFLUENT_SHARE) * len(indices)) :]
            count = missing[condition] if missing[condition] <= len(indices) else share
            turns += [(turn, condition) for turn in range(count)]

        pairs = [_pairs(candidate.text) for candidate in candidates]
        chosen = set()
        for _, condition in sorted(turns):
            best = max(by_condition[condition], key=lambda index: self._merit(pairs[index]))
            by_condition[condition].remove(best)
            self._add(pairs[best])
            chosen.add(best)
        return chosen
