"""Classifier-free guidance: which conditions the model reads for one sample, and the weight of each one's logits."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ctrl_ft.control.conditions import Condition

_NEGLIGIBLE = 1e-9  # A condition whose weights are both this small needs no row in the batch.


class RowWeights(NamedTuple):
    """The weight of one condition's logits in a sample's mixture, with guidance and without."""

    guided: float  # In the logits that are sampled from.
    plain: float  # In those without guidance.


def mixture(
    blend: Mapping[Condition, float], guidance: float, baseline: Callable[[Condition], Condition]
) -> dict[Condition, RowWeights]:
    """The conditions to run the model under for one sample, each with the weights of its logits.

    The plain logits are `none + sum(weight * (condition - none))`, where `none` is the logits under "no code". The
    guided ones add `(guidance - 1) * sum(weight * (condition - baseline))`, where the baseline is usually `none`.
    """
    plain = {**blend, (): 1 - sum(blend.values())}
    guided = {condition: guidance * weight for condition, weight in blend.items()}
    guided[()] = plain[()]
    for condition, weight in blend.items():
        negative = baseline(condition)
        guided[negative] = guided.get(negative, 0.0) - (guidance - 1) * weight
    rows = {}
    for condition, weight in guided.items():
        row = RowWeights(guided=weight, plain=plain.get(condition, 0.0))
        if abs(row.guided) > _NEGLIGIBLE or abs(row.plain) > _NEGLIGIBLE:
            rows[condition] = row
    return rows
