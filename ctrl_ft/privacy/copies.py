"""The one rule for a copy of the training text, which the report and `synthesize` share.

A text is a copy if it is a whole row of any length, if 80 of its letters in a row stand in the training text or 30
that are half of it, or if it holds an identifier that does. Case, white space, the script of digits and
the surrogates for personal identifiers make no difference.
"""

import array
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import regex

from ctrl_ft.privacy import identifiers, surrogates
from ctrl_ft.text import digests, words

_LONG_RUN = 80  # This many letters in a row are a copy, however long the text.
_RUN = 30  # This many are one if they are half of the text. Unrelated texts seldom share so many.
_BOILERPLATE = 10  # A run that stands in the training text this often is a formula, and no one row's wording.
_STOCK_ROWS = 20  # A row of a few words that stands there this often is a stock phrase, such as "Thank you".
_STOCK_WORDS = 3
_BLOCK = 1 << 18  # The letters that are searched at once.
_BOUNDARY = "\n"  # No text's letters hold a line break, so no run crosses one.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # The golden ratio's, which spreads a hash over all its bits.
_FILTER_BITS = 24  # Of a hash, for a table that rules most windows out at once.


class Stretch(NamedTuple):
    """A part of the training text."""

    text: str
    rows: list[str]  # What is trained on: its answers if it has prompts, and otherwise all of it.
    ends_document: bool


class Match(NamedTuple):
    """What one text shares with the training text."""

    run: slice  # Of its characters: the longest stretch that stands there, if that is a row or has 30 letters.
    is_row: bool
    is_mostly_a_run: bool
    identifiers: list[str]
    is_boilerplate: bool  # Whether it is mostly a run only with the help of wording that many training rows share.

    @property
    def is_verbatim(self) -> bool:
        return self.is_row or self.is_mostly_a_run

    @property
    def is_copy(self) -> bool:
        return self.is_verbatim or bool(self.identifiers)


def _letters(text: str) -> str:
    return "".join(words.folded(words.ascii_digits(text)).split())


def _window_hashes(letters: str) -> np.ndarray:
    """Of each stretch of `_RUN` letters. Stretches are doubled in length, so that takes five passes and not thirty."""
    hashes, length = np.frombuffer(letters.encode("utf-32-le", "replace"), np.uint32).astype(np.uint64), 1
    while length < _RUN:
        shift = min(length, _RUN - length)
        mixed = hashes[:-shift] * _MULTIPLIER
        hashes, length = (mixed ^ (mixed >> np.uint64(29))) * _MULTIPLIER + hashes[shift:], length + shift
    return hashes * _MULTIPLIER


def _longest_run(text: str, is_found: np.ndarray) -> tuple[slice, int]:
    """The characters under the most windows in a row that were found, and how many letters they have."""
    edges = np.flatnonzero(np.diff(is_found, prepend=False, append=False)).reshape(-1, 2)
    if not len(edges):
        return slice(0, 0), 0
    first, end = edges[np.diff(edges).argmax()].tolist()
    places = [each.span() for each in regex.finditer(r"\X", text) for _ in _letters(each[0])]
    return slice(places[first][0], places[min(end + _RUN - 1, len(places)) - 1][1]), end + _RUN - 1 - first


def _holds(held: np.ndarray, wanted: Sequence[int]) -> np.ndarray:
    """Whether each wanted hash is among those `held`, which are sorted."""
    asked = np.array(wanted, np.int64)
    return np.asarray(np.searchsorted(held, asked, "right") > np.searchsorted(held, asked))


def _is_mostly_a_run(run_letters: int, letters: int) -> bool:
    return run_letters >= _LONG_RUN or 2 * run_letters >= letters > 0


def _repeats_by_chance(short_rows: Sequence[int], stock_rows: Sequence[int]) -> int:
    """How many of the short rows repeat another by chance, and not because they were entered again.

    By Zipf's law, at most 2 / k² as many distinct rows stand there k times as stand there once.
    Stock phrases all count.
    """
    rows, counts = np.unique(short_rows, return_counts=True)
    is_stock = (counts >= _STOCK_ROWS) & np.isin(rows, stock_rows)
    times, distinct = np.unique(counts[~is_stock], return_counts=True)
    plausible = np.minimum(distinct, 2 * np.sum(counts == 1) / times**2)
    return int(counts[is_stock].sum() + (times * plausible)[times > 1].sum())


class TrainingText:
    """All of it, read once. Its letters wait in a file, and memory holds a few bytes for each row and identifier."""

    def __init__(self, stretches: Iterable[Stretch], file: IO[str]) -> None:
        self._file = file
        rows, short_rows, stock_rows, keys = (array.array("q") for _ in range(4))
        for text, taught, is_ended in stretches:
            text = surrogates.blanked(text)
            file.write(_letters(text) + _BOUNDARY * is_ended)
            for row in map(surrogates.blanked, taught):
                rows.append(digests.twin_digest(row))
                if len("".join(row.split())) < _RUN:
                    short_rows.append(rows[-1])
                    if len(words.split(row)) <= _STOCK_WORDS:
                        stock_rows.append(rows[-1])
            keys.extend(digests.digest(identifiers.key(found)) for found in identifiers.find(text))
        self._rows = np.sort(np.array(rows, np.int64))
        self._keys = np.sort(np.array(keys, np.int64))
        self.rows = len(rows)
        # Their share is the chance that a new real row is a training row (Good-Turing). A long row never is.
        self.repeated_rows = _repeats_by_chance(short_rows, stock_rows)

    def _blocks(self) -> Iterator[tuple[str, int]]:
        """Yield each block with the count of its new letters. Blocks overlap, so that nothing is missed at a seam."""
        self._file.seek(0)
        block = ""
        while more := self._file.read(_BLOCK):
            block = block[-identifiers.LONGEST :] + more
            yield block, len(more)

    def _scan(self, windows: np.ndarray, spellings: set[str]) -> tuple[np.ndarray, set[str]]:
        """How often each of these sorted hashes of windows stands in the text, and which of these spellings do."""
        shift = np.uint64(64 - _FILTER_BITS)
        may_be_wanted = np.zeros(1 << _FILTER_BITS, bool)
        may_be_wanted[windows >> shift] = True
        counts = np.zeros(len(windows), int)
        spelled: set[str] = set()
        for block, new_letters in self._blocks():
            hashes = _window_hashes(block)[-new_letters:]
            candidates = np.sort(hashes[may_be_wanted[hashes >> shift]])
            counts += np.searchsorted(candidates, windows, "right") - np.searchsorted(candidates, windows)
            spelled.update(spelling for spelling in spellings if spelling in block)
        return counts, spelled

    def _holds_an_identifier(self, identifier: str) -> bool:
        """Whether one of the training text's is this one, or a part of it."""
        key = identifiers.key(identifier)
        ends = ((start, end) for start in range(len(key)) for end in range(start + identifiers.SHORTEST, len(key) + 1))
        return bool(_holds(self._keys, [digests.digest(key[start:end]) for start, end in ends]).any())

    def matches(self, texts: Sequence[str]) -> list[Match]:
        """What each text shares with the training text, found in one pass over that."""
        texts = list(map(surrogates.blanked, texts))
        letters = list(map(_letters, texts))
        windows = list(map(_window_hashes, letters))
        named = [list(identifiers.find(text)) for text in texts]
        wanted = np.unique(np.concatenate([np.zeros(0, np.uint64), *windows]))
        counts, spelled = self._scan(wanted, {_letters(identifier) for each in named for identifier in each})
        are_rows = _holds(self._rows, list(map(digests.twin_digest, texts))).tolist()

        matches = []
        for text, bare, hashes, candidates, is_row in zip(texts, letters, windows, named, are_rows, strict=True):
            times = counts[np.searchsorted(wanted, hashes)]
            run, length = _longest_run(text, times > 0)
            _, own_length = _longest_run(text, (times > 0) & (times < _BOILERPLATE))
            is_run = _is_mostly_a_run(length, len(bare))
            is_boilerplate = is_run and not _is_mostly_a_run(own_length, len(bare))
            leaked = [each for each in candidates if _letters(each) in spelled or self._holds_an_identifier(each)]
            is_row = is_row and bool(bare)
            matches.append(Match(slice(0, len(text)) if is_row else run, is_row, is_run, leaked, is_boilerplate))
        return matches
