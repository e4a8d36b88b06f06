"""The training text as the sentences, or the pairs, that rewriting is learned from."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import Condition, Labelled
from ctrl_ft.data.records.store import TRAIN, Record, Records
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.rewriting import segments
from ctrl_ft.rewriting.pairs import Pair
from ctrl_ft.text import words
from ctrl_ft.text.digests import digest
from ctrl_ft.tokenizers.base import Tokenizer

_TOKENS = 400_000  # Sampled from the training text, over all codes.
_STRETCH = 512
_BESIDE_A_PAIR = 8  # Tokens: the arrow between its texts, the end, and what a rewrite may add.
_TWO_CODES = 0.25  # The chance that two of a sentence's codes change at once.
_NAMED_TOO = 0.3  # The chance that a pair also names a code that stays.


class Task(NamedTuple):
    """A real sentence to draft under other codes."""

    sentence: str
    old: Condition  # The codes that ask for the sentence, given its draft.
    new: Condition  # The codes that ask for the draft.


def is_for_the_report(sentence: str) -> bool:
    """Whether a sentence is of the half that the report's judge may learn from, and the judge of drafts may not."""
    return digest(words.letters(sentence)) % 2 == 0


def _sample(records: Records) -> Iterator[Record]:
    stretches = 1 + _TOKENS // _STRETCH // len(records.codes)
    for name in records.codes:
        yield from records.sample(TRAIN, name, stretches, _STRETCH)


def given_pairs(records: Records, codes: Codes, tokenizer: Tokenizer) -> list[Pair]:
    """A sample of the rows that have a prompt, each as a source and its rewrite."""
    pairs = []
    for record in _sample(records):
        if record.prompts:
            source, rewrite = (tokenizer.decode(ids).strip() for ids in record.exchange())
            pairs.append(Pair(source, codes.ordered(record.codes), rewrite))
    return list(dict.fromkeys(pairs))


def _competing(codes: Codes, used: Collection[str]) -> dict[str, list[str]]:
    """For each of the `used` codes that has any, the other used codes of its column. Numbers have none."""
    competing = {}
    for column, names in codes.competing.items():
        present = [code for code in names if code in used]
        if column not in codes.numbers and len(present) > 1:
            for code in present:
                competing[code] = [other for other in present if other != code]
    return competing


class Sentences:
    """The sentences that rewriting is learned from: those with a competing code, of which two fit in `length`."""

    def __init__(self, records: Records, codes: Codes, tokenizer: Tokenizer, length: int) -> None:
        self._codes = codes
        longest = (length - codes.longest - _BESIDE_A_PAIR) // 2
        self._tokens: dict[Labelled, int] = {}
        for record in _sample(records):
            for sentence in [] if record.prompts else segments.sentences(tokenizer.decode(record.tokens)):
                self._tokens[Labelled(codes.ordered(record.codes), sentence)] = len(tokenizer.encode(sentence))
        rows = [row for row, tokens in self._tokens.items() if tokens <= longest]
        self._competing = _competing(codes, {code for row in rows for code in row.codes})
        self.rows = [row for row in rows if self._competing.keys() & row.codes]
        if not self.rows:
            raise InputError(
                f"{flag('rewrite')} needs texts under two codes of one column, with sentences of which two fit in "
                f"{flag('sequence_len', length)}, or pairs, whose source is the {flag('prompt_column')}. Change what "
                f"differs, or drop {flag('rewrite')}."
            )

    def _task(self, row: Labelled, random: np.random.Generator) -> Task:
        """Pick one of a sentence's codes at random, or sometimes two, and a competing code for each."""
        own = random.permutation([code for code in row.codes if code in self._competing]).tolist()
        count = 2 if random.random() < _TWO_CODES else 1
        old = own[:count]
        new = [str(random.choice(self._competing[code])) for code in old]
        named = [code for code in own[count:] if random.random() < _NAMED_TOO]
        return Task(row.text, self._codes.ordered([*old, *named]), self._codes.ordered([*new, *named]))

    def tasks(self, most_tokens: int, random: np.random.Generator) -> list[Task]:
        """Tasks for random sentences, of `most_tokens` in all. Those that can share a batch follow each other."""
        rows = [self.rows[index] for index in random.permutation(len(self.rows))]
        totals = np.cumsum([self._tokens[row] for row in rows])
        count = max(1, int(np.searchsorted(totals, most_tokens, side="right")))
        tasks = [self._task(row, random) for row in rows[:count]]
        return sorted(tasks, key=lambda task: (task.new, len(task.sentence)))
