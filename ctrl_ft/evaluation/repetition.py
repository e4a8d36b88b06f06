"""Two ways in which samples repeat more than real text: a word that too many of them use, and loops."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from ctrl_ft.evaluation.rates import Rate
from ctrl_ft.text import words

_OVERUSE_POINTS = 0.4  # An overused word is shown to be in this much larger a share of samples than of real texts.
_OVERUSE_FACTOR = 2.5  # It is also in this many times the share, which words such as "the" cannot be.
FEWEST_FOR_OVERUSE = 16  # Samples of a code. With fewer, the seed would decide the answer.
_FALSE_ALARMS = 0.01  # For all the words of a code together.
_LONGEST_PHRASE = 24  # In words.
_LOOP_TURNS = 3  # A phrase loops if it stands this many times in a row.
_LOOP_WORDS = 6  # The fewest words in a loop. "no no no" is speech.


@dataclass(frozen=True)
class Overuse:
    code: str
    word: str
    samples: Rate
    real: Rate


def _texts_with_each_word(texts: Sequence[str]) -> collections.Counter[str]:
    return collections.Counter(word for text in texts for word in set(words.split(words.folded(text))))


def overused_word(code: str, texts: Sequence[str], real: Sequence[str]) -> Overuse | None:
    """The word that the samples of a code overuse most, if any does so beyond chance."""
    if len(texts) < FEWEST_FOR_OVERUSE:
        return None
    used, really_used = _texts_with_each_word(texts), _texts_with_each_word(real)
    found = []
    for word in sorted(used):
        ours, theirs = Rate(used[word], len(texts)), Rate(really_used[word], len(real))
        is_large = ours.least_excess(theirs) >= _OVERUSE_POINTS and ours.share >= _OVERUSE_FACTOR * theirs.share
        if is_large and ours.p_value(theirs) < _FALSE_ALARMS / len(used):
            found.append(Overuse(code, word, ours, theirs))
    return max(found, key=lambda each: each.samples.share - each.real.share, default=None)


def loops(text: str) -> bool:
    """Whether a text says the same word or phrase over and over."""
    said = words.split(words.folded(text))
    for period in range(1, _LONGEST_PHRASE + 1):
        length = period
        for earlier, word in zip(said, said[period:], strict=False):
            length = length + 1 if word == earlier else period
            if length >= max(_LOOP_TURNS * period, _LOOP_WORDS):
                return True
    return False
