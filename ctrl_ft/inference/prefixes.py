"""Prefix caching: keep the keys and values of a few recent prompts, for later ones that start alike."""

from collections.abc import Sequence
from typing import Any

from ctrl_ft.inference.pool import Pool

LEAST_SHARED = 32  # Tokens. Fewer are prefilled sooner in a batch with other prompts.
_MOST_PROMPTS = 4

Ids = tuple[int, ...]


def shared_length(first: Ids, second: Ids) -> int:
    """Return the number of tokens that two texts start with alike."""
    differences = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


class Prefixes:
    """Copies of rows of the pool, of `most_tokens` in all. The one that was used least recently is dropped first."""

    def __init__(self, pool: Pool, most_tokens: int) -> None:
        self._pool = pool
        self._most_tokens = most_tokens
        self._kept: dict[Ids, Sequence[Any]] = {}  # The most recently used is the last.

    def _closest(self, text: Ids) -> Ids:
        return max(self._kept, key=lambda kept: shared_length(kept, text), default=())

    def known_length(self, text: Ids) -> int:
        """Return how many tokens at the start of a text need no prefill."""
        length = shared_length(self._closest(text), text)
        return length if length >= LEAST_SHARED else 0

    def is_worth_keeping(self, start: Ids, known_length: int) -> bool:
        """Whether keeping `start`, of which so many tokens are kept already, would spare a later prefill enough."""
        return min(len(start), self._most_tokens) >= known_length + LEAST_SHARED

    def restore(self, text: Ids, row: int) -> None:
        """Fill a row of the pool with the known start of a text."""
        closest = self._closest(text)
        self._kept[closest] = self._kept.pop(closest)
        self._pool.write(row, self._kept[closest], shared_length(closest, text))

    def keep(self, text: Ids, row: int) -> None:
        """Keep a copy of the row that a text has been prefilled into, unless little of it is new."""
        if not self.is_worth_keeping(text, self.known_length(text)):
            return
        text = text[: self._most_tokens]
        self._kept = {kept: states for kept, states in self._kept.items() if kept != text[: len(kept)]}
        while len(self._kept) == _MOST_PROMPTS or len(text) + sum(map(len, self._kept)) > self._most_tokens:
            del self._kept[next(iter(self._kept))]
        self._kept[text] = self._pool.read(row, len(text))
