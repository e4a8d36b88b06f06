"""Bring required words into a sample.

A mask alone would only keep a sample from ending without them. So each grows likelier while it is missing, and is
forced after a while, or once the tokens that are left just hold it.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ctrl_ft.inference.constraints.spellings import spellings
from ctrl_ft.messages.errors import InputError
from ctrl_ft.text import words
from ctrl_ft.tokenizers.base import Tokenizer

_BIAS = 0.5  # Added to a missing word's logit for each token that has passed without one.
_PATIENCE = 24  # Tokens. A word that is still not drawn is masked as implausible, and a bias cannot restore it.
_PART_OF_A_CHARACTER = "\ufffd"


@functools.lru_cache(2)
def _may_lengthen_a_word(tokenizer: Tokenizer) -> np.ndarray:
    """For each token. Part of a character could turn out to be a letter."""
    word, starts = words.alone("a"), (token.decode(errors="replace")[:1] for token in spellings(tokenizer))
    return np.array([start == _PART_OF_A_CHARACTER or not word.match(f"a{start}") for start in starts])


@functools.lru_cache(2)
def _ends_a_word(tokenizer: Tokenizer) -> np.ndarray:
    """For CTRL's tokens, which say whether a word ends with them. All others' say whether one begins."""
    return np.array([token[-1:].isspace() for token in spellings(tokenizer)])


class RequiredWords:
    """The state of one sample."""

    def __init__(self, tokenizer: Tokenizer, phrases: Sequence[str], max_tokens: int, is_healed: bool) -> None:
        self._tokenizer, self._left, self._waited, self._text = tokenizer, max_tokens, 0, ""
        self._patterns = {phrase: words.alone(phrase) for phrase in phrases}
        self._forced: list[int] = []  # The rest of a word that has begun.
        self._missing = self._ids_of_the_missing(after_a_space=is_healed)
        if (needed := sum(map(len, self._missing))) > max_tokens:
            raise InputError(f"The words of --must_include take {needed} tokens. Raise --max_tokens to that or more.")

    def _ids_of_the_missing(self, after_a_space: bool = False) -> list[list[int]]:
        """A word brings its own space, unless its script has none."""
        missing = (phrase for phrase, pattern in self._patterns.items() if not pattern.search(self._text))
        spaced = (phrase if words.is_unspaced(phrase) and not after_a_space else f" {phrase}" for phrase in missing)
        return [self._tokenizer.encode(phrase, continues=True).tolist() for phrase in spaced]

    def allowed(self) -> np.ndarray:
        tokenizer, spare = self._tokenizer, self._left - sum(map(len, self._missing))
        allowed = np.ones(len(tokenizer), bool)
        if self._missing:
            allowed[list(tokenizer.ends)] = False
            patience = 2 * _PATIENCE if self._text.endswith(_PART_OF_A_CHARACTER) else _PATIENCE
            spare = min(spare, patience - self._waited)
            self._forced = self._forced or (self._missing[0] if spare <= 0 else [])
        if self._forced:
            return np.asarray(np.arange(len(tokenizer)) == self._forced[0])
        if not tokenizer.spaced:
            return allowed & _ends_a_word(tokenizer) if self._missing and spare == 1 else allowed
        is_open = any(word.search(self._text) and not word.search(f"{self._text}a") for word in self._patterns.values())
        return allowed & ~_may_lengthen_a_word(tokenizer) if is_open else allowed

    def biases(self) -> list[tuple[int, float]]:
        """Tokens, and what to add to their logits."""
        firsts = () if self._text.endswith(_PART_OF_A_CHARACTER) else {ids[0] for ids in self._missing}
        return [(first, _BIAS * self._waited) for first in firsts]

    def advance(self, token: int, text: str) -> None:
        begun = self._forced or next((ids for ids in self._missing if ids[0] == token), [])
        self._forced, self._waited = begun[1:], 0 if begun else self._waited + 1
        self._left, self._text = self._left - 1, text
        self._missing = self._ids_of_the_missing()

    def end(self, text: str) -> int:
        """Where in the text the last of the words ends. That is the text's end while one is missing."""
        found = [pattern.search(text) for pattern in self._patterns.values()]
        return max(each.end() if each else len(text) for each in found)
