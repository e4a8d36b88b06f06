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

_HIGHEST_LIMIT = 1.1  # A text that tuning has made this much harder is of another kind.
_DEVIATIONS = 3  # The limit is at least so many standard deviations above the held-out rows' mean.
_LOST_GAIN = 0.75  # At the limit, a text has lost at least this share of what tuning gained on those rows.
_SPARED = 0.98  # The share of the held-out rows that is under the limit in any case.


def untuned_base(model: Pretrained, moved_to: str | None) -> Pretrained | None:
    """Open the model that the first tuning began from. If that cannot be done, warn and return None."""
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
    """Finds the texts whose ratio of losses lies well past those of the held-out rows."""

    def __init__(self, base: "Engine", held_out: Sequence[str], losses: Sequence[float]) -> None:
        self._base = base
        self._limit = _HIGHEST_LIMIT
        ratios = self._ratios(held_out, losses)
        if len(ratios):
            mean = ratios.mean()
            far = max(mean + _DEVIATIONS * ratios.std(), mean + _LOST_GAIN * (1 - mean))
            self._limit = max(min(far, _HIGHEST_LIMIT), np.quantile(ratios, _SPARED, method="higher"))

    def _ratios(self, texts: Sequence[str], losses: Sequence[float]) -> np.ndarray:
        """Return each text's loss under the tuned model, divided by its loss under the base."""
        ids = list(map(self._base.source.tokenizer.encode, texts))
        tuned = np.multiply(losses, list(map(len, ids)))
        untuned = -self._base.score([(None, each) for each in ids])
        return np.asarray(tuned / np.maximum(untuned, 1e-6))

    def finds(self, texts: Sequence[str], losses: Sequence[float]) -> list[bool]:
        """Return whether each text is unlike the training text. `losses` are the tuned model's, per token."""
        return list(map(bool, self._ratios(texts, losses) > self._limit))
