"""The labelled rows that a labeller is fitted on, sampled from records."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

from ctrl_ft.control.conditions import Labelled, value_of
from ctrl_ft.data.records.store import TRAIN, UNLABELLED, Record, Records
from ctrl_ft.labelling.labeller import Odds
from ctrl_ft.labelling.questions import Question
from ctrl_ft.tokenizers.base import Ids
from ctrl_ft.weights.pretrained import Pretrained

_TOKENS = 400_000  # Read from the records, over all codes.
_PASSAGE = 256  # Tokens. A longer document is read in passages.
_PASSAGE_CUTS = 0, 16, 32, 64, 128, 256  # A passage gives rows of many lengths, as the texts to label will have.
_LEAST_ABSENCE = 1e-3  # Keeps the odds finite for a label that every training row has.


def _sample(by_code: Mapping[str, Records], split: str, length: int) -> Iterator[Record]:
    """Yield records, or passages of `length` tokens from long ones, with about as much text for each code."""
    with_unlabelled = [records for records in dict.fromkeys(by_code.values()) if UNLABELLED in records.streams]
    streams = [*by_code.items(), *((UNLABELLED, records) for records in with_unlabelled)]
    stretches = 1 + _TOKENS // length // max(1, len(streams))
    for name, records in streams:
        yield from records.sample(split, name, stretches, length)


def _distinct(model: Pretrained, pieces: Iterator[tuple[Record, Ids]]) -> list[Labelled]:
    rows = (Labelled(record.codes, model.tokenizer.decode(tokens).strip()) for record, tokens in pieces)
    return [row for row in dict.fromkeys(rows) if row.text]


def real_rows(model: Pretrained, by_code: Mapping[str, Records], split: str, length: int) -> list[Labelled]:
    """Sample distinct rows of up to `length` tokens, without their prompts, from a split of each code's records."""
    return _distinct(model, ((record, record.tokens[record.scored()]) for record in _sample(by_code, split, length)))


def _pieces(record: Record) -> list[Ids]:
    """A row's tokens without its prompts, or the parts of a passage."""
    if len(record.tokens) != _PASSAGE or record.prompts:
        return [record.tokens[record.scored()]]
    return [record.tokens[start:end] for start, end in itertools.pairwise(_PASSAGE_CUTS)]


def _without_lone_rows(model: Pretrained, rows: Sequence[Labelled]) -> list[Labelled]:
    """The rows, with a code's name in place of its row if it has only one.

    The weights of such a code would be nearly that row's embedding, which can be turned back into its text.
    """
    codes = model.codes
    numbers = {code for by_value in codes.numbers.values() for code in by_value.values()}
    counts = collections.Counter(code for row in rows for code in row.codes if code not in numbers)
    lone = [code for code, count in counts.items() if count == 1]
    names = [Labelled((code,), value_of(codes.column_of.get(code, ""), code).replace("_", " ")) for code in lone]
    others = [Labelled(tuple(code for code in row.codes if counts[code] != 1), row.text) for row in rows]
    return [other for other, row in zip(others, rows, strict=True) if other.codes or not row.codes] + names


def training_rows(model: Pretrained, by_code: Mapping[str, Records]) -> list[Labelled]:
    """Sample the rows to fit a labeller on, from the training split of each code's records."""
    pieces = ((record, tokens) for record in _sample(by_code, TRAIN, _PASSAGE) for tokens in _pieces(record))
    return _without_lone_rows(model, _distinct(model, pieces))


def training_odds(by_code: Mapping[str, Records], questions: Sequence[Question]) -> Odds:
    """The odds of each code in training: against the others of its column, or for a label, against its absence."""
    labels = {code for question in questions if question.is_a_label for code in question.options}
    odds = {}
    for name, records in by_code.items():
        counts = records.codes[name]
        if name in labels:
            share = counts.tokens_in(TRAIN) / records.manifest["train_tokens"]
            odds[name] = share / max(1 - share, _LEAST_ABSENCE)
        else:
            odds[name] = max(counts.documents, counts.tokens / _PASSAGE)
    return odds
