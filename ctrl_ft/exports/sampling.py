"""The sampling settings that an export gives its runtime as defaults."""

from typing import NamedTuple

from ctrl_ft.settings import config
from ctrl_ft.weights.pretrained import Pretrained


class Defaults(NamedTuple):
    temperature: float  # 0 is greedy.
    min_p: float


def defaults(model: Pretrained) -> Defaults:
    """Return the defaults of `rewrite` for a model that has learned to rewrite, and otherwise those of `generate`."""
    options = config.Rewording if model.taught.rewrites else config.Sampling
    return Defaults(options.temperature, model.codes.distilled_min_p)
