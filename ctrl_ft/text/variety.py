"""How much texts repeat themselves and each other."""

import itertools
import statistics
from collections.abc import Sequence

from ctrl_ft.text import words


def distinct_pairs(texts: Sequence[str]) -> float | None:
    """The share of all the word pairs that are distinct. It falls as texts are added, so compare equal numbers."""
    pairs = [pair for text in texts for pair in itertools.pairwise(words.split(words.folded(text)))]
    return len(set(pairs)) / len(pairs) if pairs else None


def within_each(texts: Sequence[str]) -> float | None:
    """The mean of that share over single texts."""
    shares = [share for text in texts if (share := distinct_pairs([text])) is not None]
    return statistics.fmean(shares) if shares else None
