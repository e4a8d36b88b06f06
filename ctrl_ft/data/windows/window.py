"""One window, in which texts that begin alike share one copy of their codes and of their prompts' first tokens."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Batch(NamedTuple):
    """`[rows, length]` each, but `seeds`, which is `[rows]`. Without the first axis it is one row."""

    ids: np.ndarray
    positions: np.ndarray
    seen_until: np.ndarray  # The place at which the last text that has this token ends.
    targets: np.ndarray
    weights: np.ndarray  # Of each target in the gradient. 0 for codes, prompts and padding, which count in no loss.
    withheld: np.ndarray  # Whether a target is trained only on its shape class.
    seeds: np.ndarray


def blank_row(length: int) -> Batch:
    """One text, of which nothing counts."""
    ids, targets, seen_until = np.array([[0], [0], [length]], np.int32).repeat(length, axis=1)
    positions, weights = np.arange(length, dtype=np.int32), np.zeros(length, np.float32)
    return Batch(ids, positions, seen_until, targets, weights, np.zeros(length, bool), np.zeros((), np.uint32))


class Window:
    """A text shares tokens with the one before it, up to the first that has to predict something.

    That token has a target in each text, so each has its own copy. Losses and gradients are those of separate texts.
    """

    def __init__(self, length: int, shares: bool = True) -> None:
        self.row, self.used, self._shares = blank_row(length), 0, shares
        self._last: list[int] = []  # The places of the text before.

    def _shared(self, prefix: Sequence[int], text: np.ndarray, scored: np.ndarray) -> int:
        unscored = [*prefix, *text[: scored.argmax()].tolist()][:-1] if self._shares else []
        return sum(itertools.takewhile(bool, map(int.__eq__, unscored, self.row.ids[self._last].tolist())))

    def room(self, prefix: Sequence[int], text: np.ndarray, scored: np.ndarray) -> int:
        """How many tokens of a text would fit after its codes."""
        return len(self.row.ids) + 1 - self.used + self._shared(prefix, text, scored) - len(prefix)

    def add(self, prefix: Sequence[int], text: np.ndarray, scored: np.ndarray) -> np.ndarray:
        """Lay out as much as fits, and return the place at which each of those tokens of `text` is predicted."""
        row, shared, room = self.row, self._shared(prefix, text, scored), self.room(prefix, text, scored)
        if room < 1:
            return np.zeros(0, int)
        own = [*prefix, *text[:room].tolist()][shared:-1]
        span = slice(self.used, self.used + len(own))
        self._last, self.used = [*self._last[:shared], *range(span.start, span.stop)], span.stop
        row.ids[span], row.positions[span] = own, shared + np.arange(len(own))
        row.seen_until[self._last] = self.used
        places, counts = np.array(self._last[len(prefix) - 1 :], int), scored[:room]
        row.targets[places[counts]], row.weights[places[counts]] = text[:room][counts], 1
        return places
