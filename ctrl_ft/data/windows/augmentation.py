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
    """Drops some of a text's codes at random, and weighs its tokens by how distinctive they are of its codes."""

    def __init__(self, records: Records, tokenizer: Tokenizer, spec: DataSpec, recipe: Recipe) -> None:
        self._records = records
        self._tokenizer = tokenizer
        self._spec = spec
        self._recipe = recipe

    @functools.cached_property
    def frequencies(self) -> Frequencies:
        return Frequencies(self._records)

    def some_of(self, codes: Condition, random: np.random.Generator) -> Condition:
        """All of a text's codes, or by chance a random subset of at least one, in their order.

        Every size of subset is as likely as any other, so that one column of twenty can be asked for alone.
        """
        if len(codes) < 2 or random.random() < self._recipe.whole_condition_share:
            return codes
        count = random.integers(1, len(codes))
        kept = random.choice(len(codes), count, replace=False)
        return tuple(codes[index] for index in sorted(kept))

    def contrast(self, codes: Condition, targets: np.ndarray) -> np.ndarray:
        """Each target's weight in the gradient: higher where it is more frequent under these codes than under others.

        That contrasts the codes with their competitors, at no cost in computation.
        """
        ratio = np.prod([self.frequencies.ratio(code, targets) for code in codes], axis=0)
        ratio = ratio * np.ones(len(targets))  # With no codes, the product is a single 1.
        most = self._recipe.most_contrast
        weights = np.clip(ratio, 1 / most, most) ** self._spec.contrast
        if self._spec.contrast and targets[-1] in self._tokenizer.ends:
            weights[-_ENDING:] *= self._recipe.ending_weight
        return np.asarray(weights)

    def boundaries(self, text: np.ndarray, scored: np.ndarray) -> np.ndarray:
        """Whether each token of a short text is its end token, or the first after a distractor."""
        is_boundary = np.isin(text, self._tokenizer.ends)
        is_boundary[1:] |= ~scored[:-1]
        return np.asarray(is_boundary & scored)

    @property
    def boundary_weight(self) -> float:
        """The weight of `boundaries` in the gradient, which grows with the share of texts that get a distractor.

        Only those tokens teach that a text may end after a sentence of its own code, and not after one of another. At
        the weight of the others, a model would overfit before it had learned that.
        """
        return 1 + self._recipe.boundary_emphasis * self._spec.crossover
