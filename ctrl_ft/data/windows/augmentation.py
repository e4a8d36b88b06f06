"""What training does to a text so that its codes count: it leaves some out, contradicts them, and weighs its tokens."""

import functools
import itertools

import numpy as np

from ctrl_ft.control.conditions import Condition, value_of
from ctrl_ft.data.records.store import TRAIN, Reader, Records
from ctrl_ft.data.windows.frequencies import Frequencies
from ctrl_ft.settings.spec import DataSpec, Recipe
from ctrl_ft.tokenizers.base import Ids, Tokenizer

_MOST_CONTRAST = 4
_MOST_ENDING_WEIGHT = 5  # With more, a model ends every text early, whatever was asked.
_ENDING = 2  # Tokens: the end token, and the full stop before it.
_WHOLE_SHARE = 0.5  # Of the texts with several codes, those that keep them all.
_LONGEST_BEGINNING, _RECORDS_SEARCHED, _TOKENS_SEARCHED = 16, 3, 64
_STOPS = tuple(".!?\n\u3002\uff01\uff1f")


class Augmenter:
    def __init__(self, records: Records, tokenizer: Tokenizer, spec: DataSpec, recipe: Recipe) -> None:
        self._records, self._tokenizer, self._spec, self._recipe = records, tokenizer, spec, recipe
        self._piece = functools.cache(lambda token: tokenizer.decode([token]))

    @functools.cached_property
    def _frequencies(self) -> Frequencies:
        return Frequencies(self._records, self._recipe)

    @functools.cached_property
    def _ending_weight(self) -> float:
        """It grows with the share of the variance in the texts' lengths that a column of numbers explains.

        Such a column shows in one choice of each text, which all its other tokens would drown out.
        """
        explained = [0.0]
        for name, column in self._records.columns.items():
            pairs = [
                (float(value_of(name, code)), record.scored().sum())
                for code in (column.codes if column.span else ())
                for record in self._records.sample(TRAIN, code, 4, 4 * self._spec.sequence_len)
            ]
            if pairs and np.ptp(pairs, axis=0).all():
                explained.append(np.corrcoef(pairs, rowvar=False)[0, 1] ** 2)
        return 1 + (_MOST_ENDING_WEIGHT - 1) * max(explained)

    def some_of(self, codes: Condition, random: np.random.Generator) -> Condition:
        """Any number of them is as likely as any other, so that one column of twenty can be asked for alone."""
        if len(codes) < 2 or random.random() < _WHOLE_SHARE:
            return codes
        kept = random.choice(len(codes), random.integers(1, len(codes)), replace=False)
        return tuple(codes[index] for index in sorted(kept))

    def _sentence_ends(self, tokens: Ids) -> list[int]:
        return [
            at + 1
            for at, token in enumerate(tokens.tolist())
            if self._piece(token).rstrip(" \"'\u201d").endswith(_STOPS)
        ]

    def _sentence_of(self, reader: Reader, code: str, longest: int, random: np.random.Generator) -> Ids:
        """The most telling of a few. It is empty if none is short enough."""
        position = int(random.integers(self._records.codes[code].tokens_in(TRAIN)))
        sentences = []
        for record in itertools.islice(reader.stream(TRAIN, code, position), _RECORDS_SEARCHED):
            start = max(0, position - record.position) if len(record.tokens) > _TOKENS_SEARCHED else 0
            tokens = record.tokens[start : start + _TOKENS_SEARCHED]
            cuts = [0] * (not start) + self._sentence_ends(tokens)
            if tokens[-1] in self._tokenizer.ends:
                cuts.append(len(tokens) - 1)
            sentences += [tokens[a:b] for a, b in itertools.pairwise(cuts) if 2 < b - a <= longest]
        return max(
            sentences, key=lambda sentence: np.log(self._frequencies.ratio(code, sentence)).sum(), default=tokens[:0]
        )

    def crossed(
        self, reader: Reader, codes: Condition, text: Ids, is_start: bool, room: int, random: np.random.Generator
    ) -> tuple[Ids, Ids]:
        """Now and then, a sentence of a rival of one of the codes, and the text as it follows that.

        They meet between sentences. Spliced anywhere else, they would teach the model to break its grammar.
        """
        if not codes or random.random() >= self._spec.crossover:
            return text[:0], text
        rivals = [name for name in self._frequencies.rivals[codes[random.integers(len(codes))]] if name not in codes]
        starts = [0] if is_start else self._sentence_ends(text[: room // 2])
        if not rivals or not starts or starts[0] == len(text):
            return text[:0], text
        beginning = self._sentence_of(
            reader, rivals[random.integers(len(rivals))], min(_LONGEST_BEGINNING, room // 2), random
        )
        if not len(beginning):
            return beginning, text
        if is_start and self._tokenizer.kind != "ctrl" and (first := self._piece(int(text[0]))).isalnum():
            return beginning, np.concatenate([self._tokenizer.encode(f" {first}", continues=True), text[1:]])
        return beginning, text[starts[0] :]

    def contrast(self, codes: Condition, targets: np.ndarray) -> np.ndarray:
        """Contrast with the other codes, at no cost: what sets these apart counts for more in the gradient."""
        ratio = np.prod([self._frequencies.ratio(code, targets) for code in codes], axis=0)
        weights = np.clip(ratio * np.ones(len(targets)), 1 / _MOST_CONTRAST, _MOST_CONTRAST) ** self._spec.contrast
        if self._spec.contrast and targets[-1] in self._tokenizer.ends:
            weights[-_ENDING:] *= self._ending_weight
        return np.asarray(weights)
