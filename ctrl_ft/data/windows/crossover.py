"""Now and then a text follows a sentence of a competing code, so that its own code learns to hold against a prompt."""

import functools
import itertools

import numpy as np

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.records.store import TRAIN, Reader, Records
from ctrl_ft.data.windows.frequencies import Frequencies
from ctrl_ft.text import words
from ctrl_ft.tokenizers.base import Ids, Tokenizer

_SHORTEST_DISTRACTOR = 3  # Tokens.
_LONGEST_DISTRACTOR = 16
_RECORDS_SEARCHED = 3
_TOKENS_SEARCHED = 64  # In each of those records.
_MOST_TOKENS_OF_A_CHARACTER = 4  # One for each byte of UTF-8.
_STOPS = tuple(".!?\n\u3002\uff01\uff1f\u061f\u0964")
_CLOSING_MARKS = " \"'\u201d"  # They may follow a stop.
_PART_OF_A_CHARACTER = "\ufffd"  # What an incomplete character decodes to.


class Crossover:
    """Finds a distractor to put before a text: a sentence from the training text of a competing code."""

    def __init__(self, records: Records, tokenizer: Tokenizer, frequencies: Frequencies) -> None:
        self._records = records
        self._tokenizer = tokenizer
        self._frequencies = frequencies
        self._piece = functools.cache(lambda token: tokenizer.decode([token]))

    def _sentence_ends(self, tokens: Ids) -> list[int]:
        """The index after each token that ends a sentence."""
        pieces = (self._piece(token).rstrip(_CLOSING_MARKS) for token in tokens.tolist())
        return [at for at, piece in enumerate(pieces, 1) if piece.endswith(_STOPS)]

    def _sentence_of(self, reader: Reader, code: str, longest: int, random: np.random.Generator) -> Ids:
        """The most distinctive of a few sentences from a random place in a code's text. It is empty if none is found.

        A row without a full stop is no sentence.
        """
        position = int(random.integers(self._records.codes[code].tokens_in(TRAIN)))
        sentences = []
        for record in itertools.islice(reader.stream(TRAIN, code, position), _RECORDS_SEARCHED):
            start = max(0, position - record.position) if len(record.tokens) > _TOKENS_SEARCHED else 0
            tokens = record.tokens[start : start + _TOKENS_SEARCHED]
            cuts = self._sentence_ends(tokens)
            if not start:
                cuts.insert(0, 0)
            for first, end in itertools.pairwise(cuts):
                if _SHORTEST_DISTRACTOR <= end - first <= longest:
                    sentences.append(tokens[first:end])
        if not sentences:
            return tokens[:0]
        return max(sentences, key=lambda sentence: np.log(self._frequencies.ratio(code, sentence)).sum())

    def crossed(
        self, reader: Reader, own: Condition, text: Ids, is_start: bool, room: int, random: np.random.Generator
    ) -> tuple[Ids, Ids]:
        """A sentence of a code that competes with one of `own`, and the part of `text` that is to follow it.

        If there is no such sentence, the first is empty and the text is whole. The two meet between sentences: spliced
        anywhere else, they would teach the model to break its grammar.
        """
        code = own[random.integers(len(own))]
        competing = [name for name in self._frequencies.competing[code] if name not in own]
        starts = [0] if is_start else self._sentence_ends(text[: room // 2])
        if not competing or not starts or starts[0] == len(text):
            return text[:0], text
        competitor = competing[random.integers(len(competing))]
        distractor = self._sentence_of(reader, competitor, min(_LONGEST_DISTRACTOR, room // 2), random)
        if not len(distractor):
            return distractor, text
        rest = self._spaced(text) if is_start else text[starts[0] :]
        return distractor, rest

    def _spaced(self, text: Ids) -> Ids:
        """The text with a space before its first word, if its script puts spaces between words."""
        for count in range(1, _MOST_TOKENS_OF_A_CHARACTER + 1):
            first = self._tokenizer.decode(text[:count])
            if _PART_OF_A_CHARACTER not in first:
                break
        else:
            return text
        if self._tokenizer.kind == "ctrl" or not first[:1].strip() or words.is_unspaced(first):
            return text
        return np.concatenate([self._tokenizer.encode(f" {first}", continues=True), text[count:]])
