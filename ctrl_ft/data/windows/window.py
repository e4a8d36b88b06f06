"""One window, in which texts that begin alike share one copy of their codes and of their prompts' first tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Batch(NamedTuple):
    """The model's inputs and targets for some windows.

    Each field is `[rows, length]`, but `seeds`, which is `[rows]`. Without the first axis it is one row.
    """

    ids: np.ndarray
    positions: np.ndarray
    seen_until: np.ndarray  # The place at which the last text that has this token ends.
    targets: np.ndarray
    weights: np.ndarray  # Of each target in the gradient. 0 for codes, prompts and padding, which count in no loss.
    withheld: np.ndarray  # Whether a target is trained only on its shape class.
    seeds: np.ndarray  # For dropout.


def blank_row(length: int) -> Batch:
    """A padding row: one text of zeros, which adds nothing to the loss."""
    return Batch(
        ids=np.zeros(length, np.int32),
        positions=np.arange(length, dtype=np.int32),
        seen_until=np.full(length, length, np.int32),
        targets=np.zeros(length, np.int32),
        weights=np.zeros(length, np.float32),
        withheld=np.zeros(length, bool),
        seeds=np.zeros((), np.uint32),
    )


class Window:
    """One `row`, which is filled text by text.

    A text shares its first tokens with the text before it, up to the first that has to predict something. That token
    has a target in each text, so each has its own copy. Losses and gradients are those of separate texts.
    """

    def __init__(self, length: int, shares: bool = True) -> None:
        self.row = blank_row(length)
        self.used = 0
        self._shares = shares
        self._last: list[int] = []  # The places of the text before.

    def _shared(self, prefix: Sequence[int], text: np.ndarray, scored: np.ndarray) -> int:
        """How many of the first tokens of `prefix` and `text` can be shared with the text before."""
        if not self._shares:
            return 0
        unscored = [*prefix, *text[: scored.argmax()].tolist()]
        shareable = unscored[:-1]  # The last of them predicts the first scored token.
        count = 0
        for token, earlier in zip(shareable, self.row.ids[self._last].tolist(), strict=False):
            if token != earlier:
                break
            count += 1
        return count

    def room(self, prefix: Sequence[int], text: np.ndarray, scored: np.ndarray) -> int:
        """How many tokens of a text would fit after its codes, `prefix`."""
        free = len(self.row.ids) + 1 - self.used  # The last token is only a target, and takes no place.
        return free + self._shared(prefix, text, scored) - len(prefix)

    def add(self, prefix: Sequence[int], text: np.ndarray, scored: np.ndarray) -> np.ndarray:
        """Add `prefix` and as much of `text` as fits. Returns the place at which each added token is predicted."""
        room = self.room(prefix, text, scored)
        if room < 1:
            return np.zeros(0, int)
        shared = self._shared(prefix, text, scored)
        text = text[:room]
        scored = scored[:room]
        own = [*prefix, *text.tolist()][shared:-1]
        start = self.used
        self.used += len(own)
        self._last = [*self._last[:shared], *range(start, self.used)]

        row = self.row
        row.ids[start : self.used] = own
        row.positions[start : self.used] = shared + np.arange(len(own))
        row.seen_until[self._last] = self.used
        places = np.array(self._last[len(prefix) - 1 :], int)
        row.targets[places[scored]] = text[scored]
        row.weights[places[scored]] = 1
        return places
