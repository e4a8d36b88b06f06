"""Now and then a text follows a sentence of a competing code, so that its own code learns to hold against a prompt."""

import functools
import itertools

import numpy as np

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.records.store import TRAIN, Reader, Records
from ctrl_ft.data.windows.frequencies import Frequencies
from ctrl_ft.text import words
from ctrl_ft.tokenizers.base import Ids, Tokenizer

_LONGEST_BEGINNING, _RECORDS_SEARCHED, _TOKENS_SEARCHED = 16, 3, 64
_STOPS = tuple(".!?\n\u3002\uff01\uff1f\u061f\u0964")


class Crossover:
    def __init__(self, records: Records, tokenizer: Tokenizer, frequencies: Frequencies) -> None:
        self._records, self._tokenizer, self._frequencies = records, tokenizer, frequencies
        self._piece = functools.cache(lambda token: tokenizer.decode([token]))

    def _sentence_ends(self, tokens: Ids) -> list[int]:
        pieces = (self._piece(token).rstrip(" \"'\u201d") for token in tokens.tolist())
        return [at for at, piece in enumerate(pieces, 1) if piece.endswith(_STOPS)]

    def _sentence_of(self, reader: Reader, code: str, longest: int, random: np.random.Generator) -> Ids:
        """The most distinctive of a few, or none. A row without a full stop is no sentence."""
        position = int(random.integers(self._records.codes[code].tokens_in(TRAIN)))
        sentences = []
        for record in itertools.islice(reader.stream(TRAIN, code, position), _RECORDS_SEARCHED):
            start = max(0, position - record.position) if len(record.tokens) > _TOKENS_SEARCHED else 0
            tokens = record.tokens[start : start + _TOKENS_SEARCHED]
            cuts = [0] * (not start) + self._sentence_ends(tokens)
            sentences += [tokens[a:b] for a, b in itertools.pairwise(cuts) if 2 < b - a <= longest]
        return max(
            sentences, key=lambda tokens: np.log(self._frequencies.ratio(code, tokens)).sum(), default=tokens[:0]
        )

    def crossed(
        self, reader: Reader, own: Condition, text: Ids, is_start: bool, room: int, random: np.random.Generator
    ) -> tuple[Ids, Ids]:
        """A sentence of a competitor of one of the codes, if there is one, and the text as it follows that.

        They meet between sentences. Spliced anywhere else, they would teach the model to break its grammar.
        """
        rivals = [name for name in self._frequencies.rivals[own[random.integers(len(own))]] if name not in own]
        starts = [0] if is_start else self._sentence_ends(text[: room // 2])
        if not rivals or not starts or starts[0] == len(text):
            return text[:0], text
        longest = min(_LONGEST_BEGINNING, room // 2)
        if not len(beginning := self._sentence_of(reader, rivals[random.integers(len(rivals))], longest, random)):
            return beginning, text
        return beginning, self._spaced(text) if is_start else text[starts[0] :]

    def _spaced(self, text: Ids) -> Ids:
        """With a space before its first word, where its script has those. A character can take several tokens."""
        for count in range(1, 5):
            if "\ufffd" not in (first := self._tokenizer.decode(text[:count])):
                break
        if self._tokenizer.kind == "ctrl" or not first[:1].strip() or "\ufffd" in first or words.is_unspaced(first):
            return text
        return np.concatenate([self._tokenizer.encode(f" {first}", continues=True), text[count:]])
