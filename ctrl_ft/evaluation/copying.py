"""The one rule for a copy of the training text, which the report and `synthesize` share.

A text is a copy if it is a whole row of any length, if 80 of its letters in a row stand in the training text or 30
that are half of it, or if it holds an identifier that does. Case, white space, the script of digits and
the stand-ins for personal identifiers make no difference.
"""

import array
import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import regex

from ctrl_ft.data.records import split
from ctrl_ft.data.records.store import TRAIN, Records
from ctrl_ft.privacy import identifiers, stand_ins
from ctrl_ft.text import words
from ctrl_ft.tokenizers.base import Tokenizer

_LONG_RUN, _RUN = 80, 30
_BLOCK, _BOUNDARY = 1 << 18, "\n"  # No text's letters hold a line break, so no run crosses one.
_MULTIPLIER, _FILTER_BITS = np.uint64(0x9E3779B97F4A7C15), 24


class Match(NamedTuple):
    """What one text shares with the training text."""

    run: slice  # Of its characters: the longest stretch that stands there, if that is a row or has 30 letters.
    is_row: bool
    is_mostly_a_run: bool
    identifiers: list[str]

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


def _holds(digests: np.ndarray, wanted: Sequence[int]) -> np.ndarray:
    """`digests` are sorted."""
    asked = np.array(wanted, np.int64)
    return np.asarray(np.searchsorted(digests, asked, "right") > np.searchsorted(digests, asked))


def rows_in(records: Records, part: str, tokenizer: Tokenizer) -> Iterator[tuple[str, list[str], bool]]:
    """For each record of a split: its text, the rows that it teaches, and whether it ends a document."""
    for record in records.each(part):
        text = tokenizer.decode(record.tokens)
        answers = (record.tokens[start:end] for start, end in record.answers())
        rows = list(map(tokenizer.decode, answers)) if record.prompts else [text]
        yield text, rows, record.tokens[-1] in tokenizer.ends


class TrainingText:
    """All of it, read once. Its letters wait in a file, and memory holds a few bytes for each row and identifier."""

    def __init__(self, every: Sequence[Records], tokenizer: Tokenizer, file: IO[str]) -> None:
        rows, short_rows, keys, self._file = array.array("q"), array.array("q"), array.array("q"), file
        for text, taught, is_ended in itertools.chain(*(rows_in(records, TRAIN, tokenizer) for records in every)):
            text, taught = stand_ins.blanked(text), list(map(stand_ins.blanked, taught))
            file.write(_letters(text) + _BOUNDARY * is_ended)
            for row in taught:
                rows.append(split.twin_digest(row))
                if len("".join(row.split())) < _RUN:
                    short_rows.append(rows[-1])
            keys.extend(split.digest(identifiers.key(found)) for found in identifiers.find(text))
        self._rows, self._keys = np.sort(np.array(rows, np.int64)), np.sort(np.array(keys, np.int64))
        _, self._repeats = np.unique(short_rows, return_counts=True)

    def repeated_rows(self, times: int) -> tuple[int, int]:
        """How many rows are short and stand there at least so many `times`, and how many rows there are.

        Their share is the chance that a new real row is a training row (Good-Turing). A long row never is.
        """
        return int(self._repeats[self._repeats >= times].sum()), len(self._rows)

    def _blocks(self) -> Iterator[str]:
        """They overlap, so that nothing is missed at a seam."""
        self._file.seek(0)
        block = ""
        while more := self._file.read(_BLOCK):
            yield (block := block[-identifiers.LONGEST :] + more)

    def _scan(self, windows: np.ndarray, spellings: set[str]) -> tuple[np.ndarray, set[str]]:
        """In one pass, those of these windows' hashes and of these spellings that stand in the text."""
        shift, found, spelled = np.uint64(64 - _FILTER_BITS), np.zeros(0, np.uint64), set[str]()
        may_be_wanted = np.zeros(1 << _FILTER_BITS, bool)
        may_be_wanted[windows >> shift] = True
        for block in self._blocks():
            hashes = _window_hashes(block)
            found = np.union1d(found, np.intersect1d(hashes[may_be_wanted[hashes >> shift]], windows))
            spelled.update(spelling for spelling in spellings if spelling in block)
        return found, spelled

    def _holds_an_identifier(self, identifier: str) -> bool:
        """Whether one of the training text's is this one, or a part of it."""
        key = identifiers.key(identifier)
        ends = ((start, end) for start in range(len(key)) for end in range(start + identifiers.SHORTEST, len(key) + 1))
        return bool(_holds(self._keys, [split.digest(key[start:end]) for start, end in ends]).any())

    def matches(self, texts: Sequence[str]) -> list[Match]:
        texts = list(map(stand_ins.blanked, texts))
        letters = list(map(_letters, texts))
        windows, named = list(map(_window_hashes, letters)), [list(identifiers.find(text)) for text in texts]
        spellings = {_letters(identifier) for each in named for identifier in each}
        found, spelled = self._scan(np.concatenate([np.zeros(0, np.uint64), *windows]), spellings)
        are_rows, matches = _holds(self._rows, list(map(split.twin_digest, texts))).tolist(), []
        for text, bare, hashes, candidates, is_row in zip(texts, letters, windows, named, are_rows, strict=True):
            run, length = _longest_run(text, np.isin(hashes, found))
            is_long = length >= _LONG_RUN or 2 * length >= len(bare) > 0
            leaked = [each for each in candidates if _letters(each) in spelled or self._holds_an_identifier(each)]
            is_row = is_row and bool(bare)
            matches.append(Match(slice(0, len(text)) if is_row else run, is_row, is_long, leaked))
        return matches


@contextlib.contextmanager
def training_text(every: Sequence[Records], tokenizer: Tokenizer) -> Iterator[TrainingText]:
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline="") as file:
        yield TrainingText(every, tokenizer, file)
