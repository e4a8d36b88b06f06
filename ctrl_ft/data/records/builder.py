"""Text in, records out, as a stream."""

import collections
import contextlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.reading import labels, passages
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.records import counting, store, tokenizing
from ctrl_ft.data.records.privacy import Anonymizer
from ctrl_ft.data.records.rounding import Rounding
from ctrl_ft.data.records.split import Splitter
from ctrl_ft.data.records.store import CodeCounts, Record, Records
from ctrl_ft.messages import console
from ctrl_ft.privacy.census import Census
from ctrl_ft.settings import config
from ctrl_ft.storage import files
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.layout import Spans

_RECORD_BYTES = 4 * 8192
_PREVIEWED = 4
_SHOWN_EVERY = 100_000  # Characters.


def build(
    sources: Sequence[Source],
    held_out: Sequence[Source],
    settings: config.Text,
    tokenizer: Tokenizer,
    output: Path,
    model: str,
    known_numbers: Mapping[str, Iterable[float]] | None = None,
) -> Records:
    """`model` is the one whose tokenizer this is. With `held_out` text, nothing of `sources` is held out."""
    total = sum(source.size for source in (*sources, *held_out))
    files.require_disk(output, total)
    notes = {"model": model, "validates_whole": bool(held_out), "has_stand_ins": not settings.keep_identifiers}
    anonymizer = Anonymizer()
    census = Census()
    with (
        store.writing(output, tokenizer, settings.attributes, **notes) as writer,
        contextlib.closing(Splitter(0 if held_out else settings.validation_fraction)) as splitter,
        console.progress("Reading", total) as progress,
    ):
        # Neighbouring passages of a document that fall on the same side are joined into one record.
        tokens, side, document, characters = bytearray(), store.TRAIN, 0, 0
        names, leaked, shown = labels.Labels(settings), 0, 0
        spelled_out, rounding = collections.Counter[str](), Rounding(settings, known_numbers or {})
        writer.number_columns.update(settings.number_column)

        def read(group: Sequence[Source]) -> Iterable[passages.Passage]:
            found = passages.read(group, settings, names)
            if not settings.keep_identifiers:
                found = anonymizer(found)
            if not settings.keep_names and group is sources:
                found = counting.counted(found, census)
            return rounding(found)

        def flush(codes: Condition, prompts: Spans = ()) -> None:
            if tokens:
                writer.add(side, Record(codes, np.frombuffer(bytes(tokens), np.int32), prompts))
                tokens.clear()

        for is_held_out, passage in (
            (is_held_out, passage)
            for is_held_out, group in ((False, sources), (True, held_out))
            for passage in tokenizing.encode(read(group), tokenizer, settings)
        ):
            streams = passage.codes or (store.UNLABELLED,)
            if is_held_out:
                next_side, leaked = store.VALIDATION, leaked + splitter.has_dealt(passage.twin_digest)
            else:
                next_side = splitter.side(streams, passage.twin_digest, len(passage.tokens) // 4)
            if next_side != side or len(tokens) >= _RECORD_BYTES:
                flush(passage.codes)
            side = next_side
            tokens += passage.tokens
            characters += passage.characters
            if characters >= shown + _SHOWN_EVERY:
                progress(shown := characters, f"{characters / 1e6:,.0f} million characters")
            document = hash((document, passage.digest))
            is_duplicate = passage.ends_document and splitter.is_duplicate(document)
            for counts in map(writer.counts.__getitem__, streams):
                counts.unknown_tokens += passage.unknown_tokens
                counts.documents += passage.ends_document
                counts.duplicates += is_duplicate
            if passage.taught:
                writer.taught |= passage.taught
            if passage.spelled_out:
                spelled_out.update(passage.spelled_out)
            if passage.ends_document or passage.prompts:
                flush(passage.codes, passage.prompts)
            if passage.ends_document:
                document = 0
        if sources:
            writer.require_training_text(has_own_validation=bool(held_out))
        if not settings.keep_names:
            writer.lexicon = census.lexicon(tokenizer.word_id)
    anonymizer.report()
    if spelled_out:
        _warn_of_spelled_tokens(spelled_out, settings)
    if leaked:
        console.warn(f"{leaked:,} passages of --validation_input are in --input too, so validation will look too good.")
    return Records(output)


def _warn_of_spelled_tokens(counts: collections.Counter[str], settings: config.Text) -> None:
    found = console.listing([f"{token} ({count:,} times)" for token, count in counts.most_common()], 6)
    fix = "Pass --special_tokens to teach them as the model's tokens."
    if settings.special_tokens:
        fix = "Inside a message, an end token is always text."
    console.warn(f"The text spells special tokens of the model, which are taught letter by letter: {found}. {fix}")


def preview(built: Records, tokenizer: Tokenizer) -> None:
    """The first document of a few codes, so that a misread is seen at once."""
    tokenizer = tokenizer.teaching(built.taught.special_tokens)
    for code in list(built.codes)[:_PREVIEWED]:
        record = next(built.stream(store.TRAIN, code))
        prompt, text = record.exchange()
        shown = repr(tokenizer.decode(text[:200], "a" if len(prompt) else "")[:100])
        after = f"{tokenizer.decode_prompt(prompt[-200:])[-60:]!r} -> " if len(prompt) else ""
        console.say(f"First of {code}: {after}{shown}")


def show(codes: dict[str, CodeCounts], file: TextIO, limit: int | None = None) -> None:
    rows = [
        [code, *(f"{n:,}" for n in (c.documents, c.tokens, c.validation_tokens, c.unknown_tokens, c.duplicates))]
        for code, c in list(codes.items())[:limit]
    ]
    if len(rows) < len(codes):
        rows.append([f"and {len(codes) - len(rows):,} more"])
    console.table(["code", "documents", "tokens", "held out", "unknown", "duplicates"], rows, file)
