"""Keep banned phrases out of a sample, at a cost that does not grow with their number.

A token that holds a phrase by itself is always masked. A phrase of several tokens is caught once it has been sampled:
its last token is taken back, and resampled without the tokens that would complete it.
"""

import functools

import ahocorasick_rs
import numpy as np

from ctrl_ft.inference.constraints.spellings import spellings
from ctrl_ft.text import words
from ctrl_ft.tokenizers.base import Tokenizer


@functools.lru_cache(2)
def _folded_tokens(tokenizer: Tokenizer) -> np.ndarray:
    """Return each token's text, folded as banned phrases are, in an array of variable-length strings."""
    return np.array([words.folded(token.decode(errors="replace")) for token in spellings(tokenizer)], "T")


class Bans:
    """Finds banned phrases in tokens and texts. It holds no state of any one sample, so samples share it."""

    def __init__(self, tokenizer: Tokenizer, phrases: tuple[str, ...]) -> None:
        self._find = ahocorasick_rs.AhoCorasick(map(words.folded, phrases)).find_matches_as_indexes
        self._tokens = _folded_tokens(tokenizer)
        self.allowed = np.array([not self._find(token) for token in self._tokens.tolist()])

    def to_mask(self, before: str, token: int, after: str) -> np.ndarray | None:
        """Return the tokens to mask if `token`, in turning `before` into `after`, completed a phrase. Otherwise None.

        The mask is `[vocabulary]`, and holds that token and all that would do the same.
        """
        text = words.folded(after)
        matches = self._find(text)
        if not matches:
            return None
        _, _, end = matches[0]
        completion = text[len(words.folded(before)) : end]  # Empty if the token only finished a character.
        masked = np.strings.startswith(self._tokens, completion) if completion else np.zeros(len(self._tokens), bool)
        masked[token] = True
        return masked


bans_of = functools.lru_cache(8)(Bans)
