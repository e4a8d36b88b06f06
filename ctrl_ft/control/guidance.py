"""Classifier-free guidance: which conditions the model reads for one sample, and the weight of each one's logits."""

from collections.abc import Mapping
from typing import NamedTuple

from ctrl_ft.control.conditions import Condition


class Weights(NamedTuple):
    guided: float  # In the logits that are drawn from.
    plain: float  # In those without guidance.


def mixture(blend: Mapping[Condition, float], guidance: float) -> dict[Condition, Weights]:
    """For the logits `none + guidance * sum(weight * (condition - none))`, and for the same at guidance 1."""
    total = sum(blend.values())
    weights = {condition: Weights(guidance * weight, weight) for condition, weight in blend.items()}
    weights[()] = Weights(1 - guidance * total, 1 - total)
    return {c: w for c, w in weights.items() if abs(w.guided) > 1e-9 or abs(w.plain) > 1e-9}
