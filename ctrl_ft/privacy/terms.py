"""Split a text into the words that may be a name or a reference, and give each the terms by which it is counted.

In most scripts a word has one term: itself, in small letters. In a script without spaces, each character is a word
here. Names are made of everyday characters, so its terms are the n-grams that it is part of.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import regex

from ctrl_ft.text import words

_PLAIN = rf"{words.SPACED}(?:{words.SPACED}|[\p{{M}}\p{{Join_Control}}])*"
_CHARACTER = rf"(?:{words.UNSPACED}\p{{M}}*)"
_WORDS = regex.compile(
    rf"(?P<unspaced>{_CHARACTER}+)|(?:(?<!\w)@)?{_PLAIN}(?:[-/_.]{_PLAIN})*",
    regex.VERSION1,
)
_PART = regex.compile(rf"{_PLAIN}|{_CHARACTER}", regex.VERSION1)
# Two Han characters are about as distinctive as four kana or Thai letters.
_NGRAM = regex.compile(rf"\p{{Han}}{{2}}|{_CHARACTER}{{4}}|\A{_CHARACTER}{{1,3}}\Z", regex.VERSION1)
_HOLDS_TOGETHER = regex.compile(r"^@|\d")  # A handle or a reference such as AB-12-34 is one word, and well-known two.
_AFTER_A_SENTENCE = regex.compile(r"[.!?:\n\u0964\u061f]")
_CAPITALIZED = regex.compile(r"\p{Lu}\p{Ll}")
_CACHED_CHUNKS = 2**16


class Word(NamedTuple):
    text: str
    start: int
    end: int
    terms: tuple[str, ...]
    is_first: bool  # Of its sentence or line, where any word may have a capital.

    @property
    def is_capitalized(self) -> bool:
        """Whether it has a capital and small letters. A word in all capitals may only be shouted."""
        return self.text[0].isupper() and not self.text.isupper()

    @property
    def has_telling_capital(self) -> bool:
        return self.is_capitalized and not self.is_first

    @property
    def has_digits(self) -> bool:
        return any(map(str.isdigit, self.text))


def _characters(run: str) -> Iterator[tuple[int, int, tuple[str, ...]]]:
    """The start, end and terms of each character in a run of a script without spaces."""
    ngrams: list[list[str]] = [[] for _ in run]
    for ngram in _NGRAM.finditer(run, overlapped=True):
        for place in range(*ngram.span()):
            ngrams[place].append(ngram[0])
    for character in _PART.finditer(run):
        yield character.start(), character.end(), tuple(ngrams[character.start()])


def _spans(text: str) -> Iterator[tuple[int, int, tuple[str, ...]]]:
    """The start, end and terms of each word."""
    for match in _WORDS.finditer(text):
        if match["unspaced"]:
            for start, end, terms in _characters(match[0]):
                yield match.start() + start, match.start() + end, terms
        elif match[0].isalpha() or _HOLDS_TOGETHER.search(match[0]):
            yield match.start(), match.end(), (words.folded(match[0]),)
        else:
            for part in _PART.finditer(text, *match.span()):
                yield part.start(), part.end(), (words.folded(part[0]),)


def is_cased(text: str) -> bool:
    """Whether the writer of a text uses capitals. "I" alone and words in all capitals do not show that."""
    return bool(_CAPITALIZED.search(text))


def split(text: str) -> list[Word]:
    found: list[Word] = []
    for start, end, terms in _spans(text):
        is_first = not found or bool(_AFTER_A_SENTENCE.search(text, found[-1].end, start))
        found.append(Word(text[start:end], start, end, terms, is_first))
    return found


@functools.lru_cache(_CACHED_CHUNKS)
def _of_chunk(chunk: str) -> tuple[str, ...]:
    return tuple(term for _, _, terms in _spans(chunk) for term in terms)


def distinct(text: str) -> set[str]:
    """The terms of all its words. It is several times as fast as `split`, since no word crosses white space."""
    return set(itertools.chain.from_iterable(map(_of_chunk, text.split())))
