"""Classifier-free guidance: which conditions the model reads for one sample, and the weight of each one's logits."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ctrl_ft.control.conditions import Condition


class RowWeights(NamedTuple):
    guided: float  # In the logits that are drawn from.
    plain: float  # In those without guidance.


def mixture(
    blend: Mapping[Condition, float], guidance: float, baseline: Callable[[Condition], Condition]
) -> dict[Condition, RowWeights]:
    """For the logits `none + sum(weight * (condition - none))`, and those plus the guided part.

    That part is `(guidance - 1) * sum(weight * (condition - baseline))`, where the baseline is usually `none`.
    """
    plain = {**blend, (): 1 - sum(blend.values())}
    guided = {condition: guidance * weight for condition, weight in blend.items()} | {(): plain[()]}
    for condition, weight in blend.items():
        guided[baseline(condition)] = guided.get(baseline(condition), 0.0) - (guidance - 1) * weight
    weights = {condition: RowWeights(weight, plain.get(condition, 0.0)) for condition, weight in guided.items()}
    return {c: w for c, w in weights.items() if abs(w.guided) > 1e-9 or abs(w.plain) > 1e-9}
