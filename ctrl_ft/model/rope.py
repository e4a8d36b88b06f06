"""Rotary positions (RoPE), and the ways in which they are stretched to a longer context."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True, kw_only=True)
class Rope:
    width: int  # How many of a head's features are rotated.
    theta: float = 10000.0
    scaling: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = "default"
    factor: float = 1.0  # How many times the context is stretched.
    original_context: int = 0
    # For llama3 and yarn, in turns within the original context. A slower feature is stretched, and a faster one is not.
    turns: tuple[float, ...] = ()
    attention_factor: float = 1.0  # It multiplies the rotated features of queries and keys.
    short_factors: tuple[float, ...] = ()  # For longrope, the stretch of each pair within the original context,
    long_factors: tuple[float, ...] = ()  # and in a longer text.
    turning_pairs: int = 0  # For proportional, the first so many. The others stand still.
    query_growth: float = 0.0  # Queries grow by this times the logarithm of the original contexts that have passed.

    def rates(self, is_long: bool = False) -> np.ndarray:
        """Radians for each position, for each pair of features."""
        rates = self.theta ** (-np.arange(0, self.width, 2) / self.width)
        if self.scaling == "linear":
            rates /= self.factor
        elif self.scaling == "llama3":
            rates *= np.interp(rates * self.original_context / math.tau, self.turns, [1 / self.factor, 1])
        elif self.scaling == "yarn":
            slow, fast = (
                self.width * math.log(self.original_context / turns / math.tau, self.theta) / 2 for turns in self.turns
            )
            first, last = max(math.floor(fast), 0), min(math.ceil(slow), self.width - 1)
            rates *= np.interp(np.arange(len(rates)), [first, last + 1e-3 * (first == last)], [1, 1 / self.factor])
        elif self.scaling == "longrope":
            rates /= self.long_factors if is_long else self.short_factors
        elif self.scaling == "proportional":
            rates[self.turning_pairs :] = 0
        return rates.astype(np.float32)
