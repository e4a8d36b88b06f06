"""Whether a text is unlike all that a model was tuned on.

Tuning lowers the loss of its own kind of text, and raises that of any other. So a text's loss is divided by the untuned
base's, which cancels how hard the text is in itself.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.weights.opening import open_base
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

_HIGHEST_LIMIT, _DEVIATIONS, _LOST_GAIN, _SPARED = 1.1, 3, 0.75, 0.98


def untuned_base(model: Pretrained, moved_to: str | None) -> Pretrained | None:
    try:
        base = open_base(model.history, moved_to) if model.history else None
        while base and base.history:
            base = open_base(base.history)
    except InputError as error:
        console.warn(f"Every row gets a code, since only the base model can show that a row fits none. {error}")
        return None
    if model.tuned_codes and not model.history:
        console.warn(f"Every row gets a code, since {model.name} does not name its base, which shows what fits none.")
    return base


class Novelty:
    def __init__(self, base: "Engine", held_out: Sequence[str], losses: Sequence[float]) -> None:
        """The limit lies well past the held-out rows, where most of what they gained is lost."""
        self._base, self._limit = base, _HIGHEST_LIMIT
        if len(ratios := self._ratios(held_out, losses)):
            mean = ratios.mean()
            far = max(mean + _DEVIATIONS * ratios.std(), mean + _LOST_GAIN * (1 - mean))
            self._limit = max(min(far, _HIGHEST_LIMIT), np.quantile(ratios, _SPARED, method="higher"))

    def _ratios(self, texts: Sequence[str], losses: Sequence[float]) -> np.ndarray:
        ids = list(map(self._base.source.tokenizer.encode, texts))
        totals = np.multiply(losses, list(map(len, ids)))
        return np.asarray(totals / np.maximum(-self._base.score([(None, each) for each in ids]), 1e-6))

    def finds(self, texts: Sequence[str], losses: Sequence[float]) -> list[bool]:
        """`losses` are the tuned model's, for each token."""
        return list(map(bool, self._ratios(texts, losses) > self._limit))
