"""Choose, among the samples that pass the filters, those that become rows: likely ones that add the most variety.

Sampling hotter would give variety too, but a reader drops most of what it gives.
"""

import collections
import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ctrl_ft.control.conditions import Condition, Labelled
from ctrl_ft.synthesis.overuse import Overuse
from ctrl_ft.synthesis.quotas import Quotas
from ctrl_ft.text import words

_CHOSEN_SHARE = 1 / 3  # Of a condition's candidates.
_COMPLETING_SHARE = 1 / 2  # So many are chosen if that completes the condition's rows, and so saves a round.
_LOSS_WEIGHT = 0.4  # Of the logarithm of a text's loss, against the share of its word pairs that are new.
_LENGTH_PULL = 3.0  # How hard the choice pulls the rows' mean length towards that of real rows.
_OVERUSE_WEIGHT = 4.0  # A word that is in a third of the rows too many then outweighs all of a text's new pairs.


class Candidate(NamedTuple):
    condition: Condition
    text: str
    # The model's, summed over the text. One slip spoils a row, so the sum predicts a reader better than the mean does.
    loss: float


def _pairs(text: str) -> list[tuple[str, str]]:
    """A text's pairs of neighbouring words. Its start and its end count as words, so that stock openings show."""
    return list(itertools.pairwise(["", *words.split(words.folded(text)), ""]))


class Chooser:
    """Holds the words, the word pairs and the lengths of the rows so far, and chooses the next rows against them."""

    def __init__(self, kept: Sequence[Labelled], real: Sequence[Labelled]) -> None:
        self._pairs: set[tuple[str, str]] = set()
        self._rows = 0
        self._pair_count = 0
        self._real_length = statistics.fmean(len(_pairs(row.text)) for row in real) if real else None
        self._overuse = Overuse(real)
        for row in kept:
            self._add(row.codes, row.text)

    def _add(self, condition: Condition, text: str) -> None:
        pairs = _pairs(text)
        self._overuse.add(condition, text)
        self._pairs.update(pairs)
        self._rows += 1
        self._pair_count += len(pairs)

    def _length_penalty(self, length: int) -> float:
        """How far a text of so many pairs would take the rows' mean length the wrong way."""
        if not self._real_length or not self._rows:
            return 0.0
        excess_so_far = math.log(self._pair_count / self._rows / self._real_length)
        own_excess = math.log(length / self._real_length)
        return max(0.0, excess_so_far * own_excess)

    def _merit(self, candidate: Candidate, pairs: Sequence[tuple[str, str]]) -> float:
        """The share of a text's pairs that are new, less penalties for its loss, its length and overused words."""
        novelty = len(set(pairs) - self._pairs) / len(pairs)
        penalties = (
            _LOSS_WEIGHT * math.log1p(candidate.loss),
            _LENGTH_PULL * self._length_penalty(len(pairs)),
            _OVERUSE_WEIGHT * self._overuse.of(candidate.condition, candidate.text),
        )
        return novelty - sum(penalties)

    def choose(self, candidates: Sequence[Candidate], missing: Quotas) -> set[int]:
        """Return the indices of the candidates that become rows. The conditions take turns to choose one."""
        by_condition = collections.defaultdict[Condition, list[int]](list)
        for index, candidate in enumerate(candidates):
            by_condition[candidate.condition].append(index)

        turns = []
        for condition, indices in by_condition.items():
            can_complete = missing[condition] <= math.ceil(_COMPLETING_SHARE * len(indices))
            count = missing[condition] if can_complete else math.ceil(_CHOSEN_SHARE * len(indices))
            turns += [(turn, condition) for turn in range(count)]

        pairs = [_pairs(candidate.text) for candidate in candidates]
        chosen = set()
        for _, condition in sorted(turns):
            best = max(by_condition[condition], key=lambda index: self._merit(candidates[index], pairs[index]))
            by_condition[condition].remove(best)
            self._add(condition, candidates[best].text)
            chosen.add(best)
        return chosen
