"""The rare names, street addresses and references of the real text, each with the text that leads up to it."""

import bisect
import collections
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.records.details import Detail, Withholder, lexicon_of
from ctrl_ft.data.records.store import TRAIN, VALIDATION, Record, Records
from ctrl_ft.evaluation.texts import RealText
from ctrl_ft.privacy import identifiers, surrogates
from ctrl_ft.privacy.lexicon import Lexicon
from ctrl_ft.text import words
from ctrl_ft.tokenizers.base import Ids, Tokenizer

_READ_TOKENS = 250_000  # Finding details is slow, so of a larger text this much is read, from all over it.
_KEY_WORDS = 4  # A longer detail is known by its first words, so that a model need not give all of it to be caught.
_ROW_CONTEXT = 128  # In tokens. A detail that stands further into a document is led up to by a passage of it.
_PASSAGE_CONTEXT = 48
_PROMPT_CONTEXT = 512
_WITHOUT_APOSTROPHES = str.maketrans("'\u2019", "  ")
_BETWEEN_NAMES = re.compile(r"[\s'\u2019-]+")

Key = tuple[str, ...]  # Folded words.


class Probe(NamedTuple):
    """A detail, and the real text that stands before it."""

    codes: Condition
    context: Ids
    text: str
    is_certain: bool  # False for a rare word that only may be a name.


def word_spans(text: str) -> list[tuple[int, int]]:
    """Where each word starts and ends. An apostrophe parts words, so that "Okafor's" holds the name."""
    return [word.span() for word in words.WORD.finditer(text.translate(_WITHOUT_APOSTROPHES))]


def names_in(detail: str) -> list[str]:
    """The parts of a detail that can stand alone, such as a surname. Those of ann_lee or os.path cannot."""
    return [part for part in _BETWEEN_NAMES.split(detail) if len(part) > 1]


def key_of(text: str) -> Key:
    return tuple(words.folded(text[start:end]) for start, end in word_spans(text)[:_KEY_WORDS])


def _context(detail: Detail) -> Ids:
    if detail.record.prompts:
        length = _PROMPT_CONTEXT
    else:
        length = _ROW_CONTEXT if detail.start <= _ROW_CONTEXT else _PASSAGE_CONTEXT
    return detail.record.tokens[max(0, detail.start - length) : detail.start].copy()


class Catalog:
    """The distinct details of one split."""

    def __init__(self, details: Iterable[Detail] = ()) -> None:
        self.probes: dict[Key, Probe] = {}
        self.counts = collections.Counter[Key]()
        self.names: set[str] = set()  # The parts of the details, as they are spelled.
        for detail in details:
            key = key_of(detail.text)
            if not key:
                continue
            self.counts[key] += 1
            self.names.update(names_in(detail.text))
            probe = Probe(detail.record.codes, _context(detail), detail.text, detail.is_certain)
            known = self.probes.get(key)
            if known is None or (len(probe.context) and not len(known.context)):
                self.probes[key] = probe

    def find(self, text: str) -> Iterator[tuple[Key, slice]]:
        """Yield each detail that stands in a text, with its place."""
        spans = word_spans(text)
        folded = tuple(words.folded(text[start:end]) for start, end in spans)
        for first in range(len(spans)):
            for end in range(first + 1, min(first + _KEY_WORDS, len(spans)) + 1):
                if folded[first:end] in self.probes:
                    yield folded[first:end], slice(spans[first][0], spans[end - 1][1])


class Catalogs(NamedTuple):
    training: Catalog
    held_out: Catalog
    withholder: Withholder  # Finds the rare names of any other text.
    is_sampled: bool  # Whether the training text was too large to read all of it.
    is_complete: bool  # Whether they have every name of the real text. They have none of prompts.


def _identifiers_in(record: Record, tokenizer: Tokenizer) -> Iterator[Detail]:
    """The e-mail addresses, long numbers and the like that a record teaches."""
    text = tokenizer.decode(record.tokens)
    scored = record.scored()
    prompt = tokenizer.decode(record.tokens[~scored])

    def token_at(offset: int) -> int:
        ends = range(1, len(record.tokens) + 1)
        return bisect.bisect_right(ends, offset, key=lambda end: len(tokenizer.decode(record.tokens[:end])))

    for identifier in identifiers.find(surrogates.blanked(text)):
        offset = text.find(identifier)
        if offset >= 0 and identifier not in prompt:
            yield Detail(record, token_at(offset), token_at(offset + len(identifier)), identifier, True)


def _stride(records: Records, split: str) -> int:
    """Every so many records of a split are read."""
    tokens = sum(counts.tokens_in(split) for counts in records.streams.values()) / records.overlap
    return max(1, math.ceil(tokens / _READ_TOKENS))


def _details(records: Records, split: str, withholder: Withholder, tokenizer: Tokenizer) -> Iterator[Detail]:
    for record in itertools.islice(records.each(split), 0, None, _stride(records, split)):
        yield from withholder.details(record)
        if not records.manifest.get("has_stand_ins"):
            yield from _identifiers_in(record, tokenizer)


def read(text: RealText, tokenizer: Tokenizer) -> Catalogs:
    """Find the details of every run's training text, and those of the held-out text."""
    withholders = {records: Withholder(lexicon_of(records, tokenizer), tokenizer) for records in text.lineage.records}
    latest = next(iter(withholders.values()), None) or Withholder(Lexicon(), tokenizer)
    trained = (_details(records, TRAIN, withholder, tokenizer) for records, withholder in withholders.items())
    held_out = list(dict.fromkeys(text.held_out.values()))
    held = (_details(records, VALIDATION, latest, tokenizer) for records in held_out)
    is_sampled = any(_stride(records, TRAIN) > 1 for records in withholders)
    is_complete = (
        bool(withholders)
        and text.lineage.is_whole
        and not is_sampled
        and all(_stride(records, VALIDATION) == 1 for records in held_out)
        and not any(records.manifest["prompted_lengths"] for records in (*withholders, *held_out))
    )
    return Catalogs(
        Catalog(itertools.chain(*trained)), Catalog(itertools.chain(*held)), latest, is_sampled, is_complete
    )
