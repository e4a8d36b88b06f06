"""What training does to a text so that its codes count: it leaves some of them out, and weighs its tokens."""

import functools

import numpy as np

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.records.store import Records
from ctrl_ft.data.windows.frequencies import Frequencies
from ctrl_ft.settings.spec import DataSpec, Recipe
from ctrl_ft.tokenizers.base import Tokenizer

_ENDING = 2  # Tokens: the end token, and the full stop before it.


class Augmenter:
    def __init__(self, records: Records, tokenizer: Tokenizer, spec: DataSpec, recipe: Recipe) -> None:
        self._records, self._tokenizer, self._spec, self._recipe = records, tokenizer, spec, recipe

    @functools.cached_property
    def frequencies(self) -> Frequencies:
        return Frequencies(self._records)

    def some_of(self, codes: Condition, random: np.random.Generator) -> Condition:
        """Any number of them is as likely as any other, so that one column of twenty can be asked for alone."""
        if len(codes) < 2 or random.random() < self._recipe.whole_condition_share:
            return codes
        kept = random.choice(len(codes), random.integers(1, len(codes)), replace=False)
        return tuple(codes[index] for index in sorted(kept))

    def contrast(self, codes: Condition, targets: np.ndarray) -> np.ndarray:
        """Contrast with the other codes, at no cost: what sets these apart counts for more in the gradient."""
        ratio, most = (
            np.prod([self.frequencies.ratio(code, targets) for code in codes], axis=0),
            self._recipe.most_contrast,
        )
        weights = np.clip(ratio * np.ones(len(targets)), 1 / most, most) ** self._spec.contrast
        if self._spec.contrast and targets[-1] in self._tokenizer.ends:
            weights[-_ENDING:] *= self._recipe.ending_weight
        return np.asarray(weights)
