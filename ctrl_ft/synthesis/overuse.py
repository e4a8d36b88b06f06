"""Measure how much more often the rows of a condition use a word, or open with it, than its real rows do.

Both sampling below a temperature of 1 and choosing likely samples favour what is already the commonest.
"""

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ctrl_ft.control.conditions import Condition, Labelled
from ctrl_ft.text import words

_PRIOR_ROWS = 10  # Added to the count of rows, so that chance in the first few shows no overuse.
_TOLERATED = 0.1  # Over the share of the real rows.


class Use(NamedTuple):
    """A word in a text, or the word or mark that opens it."""

    word: str
    is_opening: bool


@functools.lru_cache(maxsize=1024)
def _uses(text: str) -> frozenset[Use]:
    folded = words.folded(text)
    opening = [Use(token, is_opening=True) for token in words.tokens(folded)[:1]]
    anywhere = [Use(word, is_opening=False) for word in words.split(folded)]
    return frozenset(opening + anywhere)


@dataclass
class _Tally:
    """A number of rows, and how many of them have each use."""

    rows: int = 0
    uses: collections.Counter[Use] = field(default_factory=collections.Counter)

    def add(self, text: str) -> None:
        self.rows += 1
        self.uses.update(_uses(text))

    def share(self, use: Use) -> float:
        return self.uses[use] / self.rows


class Overuse:
    """Tallies the synthetic rows of each condition, and compares them with the real rows of its codes."""

    def __init__(self, real: Sequence[Labelled]) -> None:
        self._real = collections.defaultdict[str, _Tally](_Tally)
        for row in real:
            for code in row.codes:
                self._real[code].add(row.text)
        self._synthetic = collections.defaultdict[Condition, _Tally](_Tally)

    def add(self, condition: Condition, text: str) -> None:
        self._synthetic[condition].add(text)

    def of(self, condition: Condition, text: str) -> float:
        """The share of rows by which the text's most overused word is so. It is 0 if the codes have no real rows.

        A word may be as common as it is under any one of the codes.
        """
        real = [self._real[code] for code in condition if code in self._real]
        if not real:
            return 0.0
        synthetic = self._synthetic[condition]

        def excess(use: Use) -> float:
            expected = synthetic.rows * max(tally.share(use) for tally in real)
            return (synthetic.uses[use] - expected) / (synthetic.rows + _PRIOR_ROWS)

        return max(0.0, max(map(excess, _uses(text)), default=0.0) - _TOLERATED)
