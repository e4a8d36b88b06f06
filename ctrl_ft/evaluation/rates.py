"""Shares of a count, with their uncertainty."""

import math
from typing import NamedTuple

from scipy.stats import fisher_exact

_Z = 1.959963984540054  # The normal quantile of a two-sided 95% interval.


def wilson_interval(count: float, total: float) -> tuple[float, float]:
    """The 95% confidence interval of a share, which holds near 0 and 1 too. Of no trials, it is 0 to 1."""
    padded = total + _Z**2
    centre = (count + _Z**2 / 2) / padded
    variance = count * (total - count) / total if total else 0.0
    radius = _Z * math.sqrt(variance + _Z**2 / 4) / padded
    low = centre - radius if count > 0 else 0.0
    high = centre + radius if count < total else 1.0
    return low, high


def with_interval(share: float, low: float, high: float) -> str:
    return f"{share:.0%} ({low:.0%} to {high:.0%})"


class Rate(NamedTuple):
    """So many hits in so many trials."""

    hits: int
    trials: int

    def __str__(self) -> str:
        return f"{self.hits:,} of {self.trials:,}"

    @property
    def share(self) -> float:
        return self.hits / self.trials if self.trials else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.hits, self.trials)

    def least_excess(self, other: "Rate") -> float:
        """The lower end of Newcombe's 95% interval for this share less the other."""
        own_error = self.share - self.interval[0]
        other_error = other.interval[1] - other.share
        return self.share - other.share - math.hypot(own_error, other_error)

    def p_value(self, other: "Rate") -> float:
        """The probability of exceeding the other share by so much if both have one source, by Fisher's exact test."""
        table = [[rate.hits, rate.trials - rate.hits] for rate in (self, other)]
        return float(fisher_exact(table, alternative="greater").pvalue)
