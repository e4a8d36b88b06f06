"""Whether a text is unlike all the training text, by its distance to the nearest centroid of a code."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ctrl_ft.control.conditions import Condition

_FEWEST_ROWS = 30  # With fewer, the limit would be a guess.
_FEWEST_IN_A_GROUP = 4  # The centroid of fewer rows would be nearly the embedding of one, which can be inverted.
_MOST_MEASURED = 2000  # Rows.
_SPARED = 0.985  # The share of the training rows that is within the limit, each measured as if it were left out.


def _groups(conditions: Sequence[Condition]) -> np.ndarray:
    """The number of each row's group, or -1 if it has none. Rows whose first codes are rare share one group."""
    firsts = [condition[:1] for condition in conditions]
    counts = collections.Counter(firsts)
    pooled = [first if counts[first] >= _FEWEST_IN_A_GROUP else None for first in firsts]
    large = [group for group, count in collections.Counter(pooled).items() if count >= _FEWEST_IN_A_GROUP]
    numbers = {group: number for number, group in enumerate(large)}
    return np.array([numbers.get(group, -1) for group in pooled])


def _distances(points: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """The `[points, centroids]` Euclidean distances."""
    squares = (points**2).sum(axis=1)[:, None] + (centroids**2).sum(axis=1) - 2 * points @ centroids.T
    return np.asarray(np.sqrt(np.maximum(squares, 0)))


@dataclass(frozen=True)
class Novelty:
    """The centroids of the training rows in one view, and the farthest that a text may lie from the nearest."""

    centroids: np.ndarray  # [groups, width]
    limit: np.ndarray  # A scalar.

    @classmethod
    def fitted(cls, points: np.ndarray, conditions: Sequence[Condition], slack: float) -> Self | None:
        """Fit to the `[rows, width]` points of the training rows. Return None if they are too few."""
        if len(points) < _FEWEST_ROWS:
            return None
        groups = _groups(conditions)
        sizes = np.bincount(groups[groups >= 0])
        centroids = np.stack([points[groups == group].mean(axis=0) for group in range(len(sizes))])

        distances = _distances(points[:_MOST_MEASURED], centroids)
        members = np.flatnonzero(groups[:_MOST_MEASURED] >= 0)
        own = groups[members]
        distances[members, own] *= sizes[own] / (sizes[own] - 1)  # To the centroid of the group's other rows.
        limit = slack * np.quantile(distances.min(axis=1), _SPARED, method="higher")
        return cls(centroids, np.asarray(limit))

    def finds(self, points: np.ndarray) -> np.ndarray:
        """Whether each of the `[texts, width]` points is past the limit."""
        return np.asarray(_distances(points, self.centroids).min(axis=1) > self.limit)
