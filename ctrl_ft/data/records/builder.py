"""Text in, records out, as a stream."""

import collections
import contextlib
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.reading import labels, passages
from ctrl_ft.data.reading.schema import Schema
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables.dialects import CSV_DELIMITERS
from ctrl_ft.data.reading.tables.opening import read_rows
from ctrl_ft.data.records import counting, store, tokenizing
from ctrl_ft.data.records.encoder import Encoded
from ctrl_ft.data.records.privacy import Anonymizer
from ctrl_ft.data.records.rounding import Rounding
from ctrl_ft.data.records.split import Splitter
from ctrl_ft.data.records.store import CodeCounts, Record, Records
from ctrl_ft.data.records.writer import Writer, writing
from ctrl_ft.messages import console
from ctrl_ft.privacy.census import Census
from ctrl_ft.settings import config
from ctrl_ft.storage import files
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.layout import Spans

_TOKEN_BYTES = 4
_RECORD_TOKENS = 8192  # A record ends with the passage that takes it past this.
_PREVIEWED = 4  # Codes.
_SHOWN_EVERY = 100_000  # Characters.


class _Assembler:
    """Joins the neighbouring passages of a document that fall in the same split into records, and counts them."""

    def __init__(self, writer: Writer, splitter: Splitter) -> None:
        self._writer = writer
        self._splitter = splitter
        self._tokens = bytearray()  # Of the record that is being assembled.
        self._split = store.TRAIN
        self._document = 0  # A hash of the document's passages so far.
        self.spelled_out = collections.Counter[str]()  # The special tokens that stayed text.
        self.leaked = 0  # The passages of the user's own held-out text that the training text has too.

    def add(self, passage: Encoded, is_held_out: bool) -> None:
        streams = passage.codes or (store.UNLABELLED,)
        if is_held_out:
            split = store.VALIDATION
            self.leaked += self._splitter.has_seen(passage.twin_digest)
        else:
            split = self._splitter.side(streams, passage.twin_digest, len(passage.tokens) // _TOKEN_BYTES)
        if split != self._split or len(self._tokens) >= _RECORD_TOKENS * _TOKEN_BYTES:
            self._write(passage.codes)
        self._split = split
        self._tokens += passage.tokens
        self._count(passage, streams)
        if passage.ends_document or passage.prompts:
            self._write(passage.codes, passage.prompts)

    def _count(self, passage: Encoded, streams: Sequence[str]) -> None:
        self._document = hash((self._document, passage.digest))
        is_duplicate = passage.ends_document and self._splitter.is_duplicate(self._document)
        if passage.ends_document:
            self._document = 0
        for stream in streams:
            counts = self._writer.counts[stream]
            counts.unknown_tokens += passage.unknown_tokens
            counts.documents += passage.ends_document
            counts.duplicates += is_duplicate
        if passage.taught:
            self._writer.taught |= passage.taught
        if passage.spelled_out:
            self.spelled_out.update(passage.spelled_out)

    def _write(self, codes: Condition, prompts: Spans = ()) -> None:
        if self._tokens:
            self._writer.add(self._split, Record(codes, np.frombuffer(bytes(self._tokens), np.int32), prompts))
            self._tokens.clear()


def _with_progress(encoded: Iterable[tuple[Encoded, bool]], total: int) -> Generator[tuple[Encoded, bool], None, None]:
    characters = 0
    shown = 0
    with console.progress("Reading", total) as show:
        for passage, is_held_out in encoded:
            yield passage, is_held_out
            characters += passage.characters
            if characters >= shown + _SHOWN_EVERY:
                shown = characters
                show(characters, f"{characters / 1e6:,.0f} million characters")


def _table_form(sources: Sequence[Source], settings: config.Text) -> dict[str, Any]:
    """The titles and the delimiter of the first table, so that synthetic rows can be written as its rows are."""
    table = next((source for source in sources if source.is_table and not source.code), None)
    if table is None:
        return {}
    form: dict[str, Any] = {"code_column": table.schema.code_column}
    if not table.schema.template:
        form["text_column"] = table.schema.text_column
    if table.is_file and not table.is_typed:
        with console.silenced():
            first = next(read_rows(table, settings), None)
        if first and first.delimiter in CSV_DELIMITERS - {","}:
            form["delimiter"] = first.delimiter
    return form


def build(
    sources: Sequence[Source],
    held_out: Sequence[Source],
    settings: config.Text,
    tokenizer: Tokenizer,
    output: Path,
    model: str,
    known_numbers: Mapping[str, Iterable[float]] | None = None,
) -> Records:
    """Read, anonymize and tokenize the sources into a folder of records.

    `model` is the one whose tokenizer this is. With `held_out` text, nothing of `sources` is held out.
    """
    total = sum(source.size for source in (*sources, *held_out))
    files.require_disk(output, total)
    known_labels = labels.Labels(settings)
    rounding = Rounding(settings, known_numbers or {})
    anonymizer = Anonymizer()
    census = Census()

    def encoded() -> Iterator[tuple[Encoded, bool]]:
        """Each passage as tokens, and whether it is of the held-out text."""
        for is_held_out, group in ((False, sources), (True, held_out)):
            found = passages.read(group, settings, known_labels)
            if not settings.keep_identifiers:
                found = anonymizer(found)
            if not settings.keep_names and not is_held_out:
                found = counting.counted(found, census)
            for passage in tokenizing.encode(rounding(found), tokenizer, settings):
                yield passage, is_held_out

    notes: dict[str, Any] = {
        "model": model,
        "validates_whole": bool(held_out),
        "has_stand_ins": not settings.keep_identifiers,
    }
    notes["table_form"] = _table_form(sources, settings)
    with (
        writing(output, tokenizer, Schema.of(vars(settings)).attributes, **notes) as writer,
        contextlib.closing(Splitter(0 if held_out else settings.validation_fraction)) as splitter,
        contextlib.closing(_with_progress(encoded(), total)) as each_passage,
    ):
        writer.number_columns.update(settings.number_column)
        assembler = _Assembler(writer, splitter)
        for passage, is_held_out in each_passage:
            assembler.add(passage, is_held_out)
        if sources:
            writer.require_training_text(has_own_validation=bool(held_out))
        if not settings.keep_names:
            writer.lexicon = census.lexicon(tokenizer.word_id)
    anonymizer.report()
    if assembler.spelled_out:
        _warn_of_spelled_tokens(assembler.spelled_out, settings)
    if assembler.leaked:
        console.warn(
            f"{assembler.leaked:,} passages of --validation_input are in --input too, so validation will look too good."
        )
    return Records(output)


def _warn_of_spelled_tokens(counts: collections.Counter[str], settings: config.Text) -> None:
    found = console.listing([f"{token} ({count:,} times)" for token, count in counts.most_common()], 6)
    fix = "Pass --special_tokens to teach them as the model's tokens."
    if settings.special_tokens:
        fix = "Inside a message, an end token is always text."
    console.warn(f"The text spells special tokens of the model, which are taught letter by letter: {found}. {fix}")


def preview(built: Records, tokenizer: Tokenizer) -> None:
    """Print the start of the first document of a few codes, so that a misread is seen at once."""
    tokenizer = tokenizer.teaching(built.taught.special_tokens)
    for code in list(built.codes)[:_PREVIEWED]:
        record = next(built.stream(store.TRAIN, code))
        prompt, text = record.exchange()
        shown = repr(tokenizer.decode(text[:200], "a" if len(prompt) else "")[:100])
        if len(prompt):
            shown = f"{tokenizer.decode_prompt(prompt[-200:])[-60:]!r} -> {shown}"
        console.say(f"First of {code}: {shown}")


def show(codes: dict[str, CodeCounts], file: TextIO, limit: int | None = None) -> None:
    """Print a table of each code's counts, for the first `limit` codes."""
    rows = []
    for code, counts in list(codes.items())[:limit]:
        figures = counts.documents, counts.tokens, counts.validation_tokens, counts.unknown_tokens, counts.duplicates
        rows.append([code, *(f"{figure:,}" for figure in figures)])
    if len(rows) < len(codes):
        rows.append([f"and {len(codes) - len(rows):,} more"])
    console.table(["code", "documents", "tokens", "held out", "unknown", "duplicates"], rows, file)
