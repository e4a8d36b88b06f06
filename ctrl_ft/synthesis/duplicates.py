"""Find near-duplicate texts, by the cosine of their sets of character 4-grams."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer

from ctrl_ft.privacy import surrogates
from ctrl_ft.text import words

_DUPLICATE_COSINE = 0.75  # Or more.
_SHINGLES = HashingVectorizer(analyzer="char", ngram_range=(4, 4), binary=True, alternate_sign=False)


def _normalized(text: str) -> str:
    """Return a text in a form in which case, punctuation, spacing and surrogates make no difference."""
    folded = words.folded(words.ascii_digits(surrogates.blanked(text)))
    return words.spaced_alike(folded) or folded


def _shingles(texts: Sequence[str]) -> Any:
    """Return a sparse `[texts, hashes]` matrix of each text's character 4-grams, with rows of unit length."""
    return _SHINGLES.transform([f"__{_normalized(text)}__" for text in texts])


class KnownTexts:
    """A growing set of texts that new ones must not resemble."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._batches: list[Any] = []
        self.add(texts)

    def add(self, texts: Sequence[str]) -> None:
        if texts:
            self._batches.append(_shingles(texts))

    def duplicates(self, texts: Sequence[str]) -> np.ndarray:
        """Return whether each text is a near-duplicate of a known one, or of one that comes before it in `texts`."""
        new = _shingles(texts)
        are_alike = (new @ new.T).toarray() >= _DUPLICATE_COSINE
        is_duplicate = np.tril(are_alike, -1).any(axis=1)
        transposed = new.T.tocsr()
        for known in self._batches:
            closest = (known @ transposed).max(axis=0).toarray().ravel()
            is_duplicate |= closest >= _DUPLICATE_COSINE
        return np.asarray(is_duplicate)
