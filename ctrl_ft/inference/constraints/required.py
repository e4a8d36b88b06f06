"""Bring required words into a sample.

A mask alone would only keep a sample from ending without them. So each grows likelier while it is missing, and is
forced after a while, or once the tokens that are left just hold it.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ctrl_ft.inference.constraints.spellings import spellings
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.text import words
from ctrl_ft.tokenizers.base import Tokenizer

_BIAS = 0.5  # Added to a missing word's logit for each token that has passed without one.
_PATIENCE = 24  # Tokens. A word that is still not sampled is masked as implausible, and no bias can restore it.
_PART_OF_A_CHARACTER = "\ufffd"


@functools.lru_cache(2)
def _may_lengthen_a_word(tokenizer: Tokenizer) -> np.ndarray:
    """Return a mask of the tokens that could lengthen the word before them. Part of a character could be a letter."""
    word = words.alone("a")
    starts = (token.decode(errors="replace")[:1] for token in spellings(tokenizer))
    return np.array([start == _PART_OF_A_CHARACTER or not word.match(f"a{start}") for start in starts])


@functools.lru_cache(2)
def _ends_a_word(tokenizer: Tokenizer) -> np.ndarray:
    """Return a mask of the tokens that end a word. Only CTRL's mark that: all others mark where a word begins."""
    return np.array([token[-1:].isspace() for token in spellings(tokenizer)])


class RequiredWords:
    """Tracks which required phrases one sample still lacks, and steers it towards them."""

    def __init__(self, tokenizer: Tokenizer, phrases: Sequence[str], max_tokens: int, is_healed: bool) -> None:
        self._tokenizer = tokenizer
        self._patterns = {phrase: words.alone(phrase) for phrase in phrases}
        self._text = ""
        self._tokens_left = max_tokens
        self._waited = 0  # Tokens since the last one of a required word.
        self._forced: list[int] = []  # The rest of a word that has begun.
        self._missing = self._ids_of_the_missing(after_a_space=is_healed)
        needed = self._tokens_needed()
        if needed > max_tokens:
            raise InputError(
                f"The words of {flag('must_include')} take {needed} tokens. Raise {flag('max_tokens')} to that or more."
            )

    def _ids_of_the_missing(self, after_a_space: bool = False) -> list[list[int]]:
        """Tokenize each phrase that the text lacks. A word brings its own space, unless its script has none."""
        missing = []
        for phrase, pattern in self._patterns.items():
            if not pattern.search(self._text):
                space = "" if words.is_unspaced(phrase) and not after_a_space else " "
                missing.append(self._tokenizer.encode(space + phrase, continues=True).tolist())
        return missing

    def _tokens_needed(self) -> int:
        return sum(map(len, self._missing))

    def _spare_tokens(self) -> int:
        """Return how many more tokens may be sampled freely before a missing word is forced."""
        patience = 2 * _PATIENCE if self._text.endswith(_PART_OF_A_CHARACTER) else _PATIENCE
        return min(self._tokens_left - self._tokens_needed(), patience - self._waited)

    def _ends_in_a_required_word(self) -> bool:
        """Whether one more letter would spoil a phrase that the text holds, by making it part of a longer word."""
        longer = f"{self._text}a"
        return any(pattern.search(self._text) and not pattern.search(longer) for pattern in self._patterns.values())

    def allowed(self) -> np.ndarray:
        """Return the `[vocabulary]` mask of the tokens that may come next, forcing a missing word if it is time."""
        tokenizer = self._tokenizer
        if self._missing and not self._forced and self._spare_tokens() <= 0:
            self._forced = self._missing[0]
        if self._forced:
            return np.asarray(np.arange(len(tokenizer)) == self._forced[0])

        allowed = np.ones(len(tokenizer), bool)
        if self._missing:
            allowed[list(tokenizer.ends)] = False
        if not tokenizer.spaced:
            if self._missing and self._spare_tokens() == 1:  # A word is forced next, and must not join this one.
                allowed &= _ends_a_word(tokenizer)
        elif self._ends_in_a_required_word():
            allowed &= ~_may_lengthen_a_word(tokenizer)
        return allowed

    def biases(self) -> list[tuple[int, float]]:
        """Return the first token of each missing phrase, with what to add to its logit."""
        if self._text.endswith(_PART_OF_A_CHARACTER):
            return []
        first_tokens = {ids[0] for ids in self._missing}
        return [(token, _BIAS * self._waited) for token in first_tokens]

    def advance(self, token: int, text: str) -> None:
        """Move past one token. `text` is the sample's whole text with it. A phrase that it begins is then forced."""
        begun = self._forced
        if not begun:
            begun = next((ids for ids in self._missing if ids[0] == token), [])
        self._forced = begun[1:]
        self._waited = 0 if begun else self._waited + 1
        self._tokens_left -= 1
        self._text = text
        self._missing = self._ids_of_the_missing()

    def end(self, text: str) -> int:
        """Return where in the text the last required phrase ends, or the text's length while one is missing."""
        matches = [pattern.search(text) for pattern in self._patterns.values()]
        return max(match.end() if match else len(text) for match in matches)
