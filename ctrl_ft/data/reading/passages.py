"""Documents cut into passages: the units that are tokenized, hashed, and given to training or to validation."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.reading import plain_text
from ctrl_ft.data.reading.labels import Labels
from ctrl_ft.data.reading.sources import Source, list_skipped
from ctrl_ft.data.reading.tables.documents import read_documents
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.storage.text import NotText, open_text
from ctrl_ft.tokenizers.conversation import Conversation

_SHORTEST, _USUAL, _LONGEST = 200, 2000, 32_768
_SPACE = re.compile(r"\s")
_SPACE_AFTER_A_WORD = re.compile(r"(?<![\dA-Z)+\s-])\s")  # Any other may lie within a phone number or an IBAN.


class Passage(NamedTuple):
    origin: str
    codes: Condition
    text: str
    ends_document: bool = True
    prompt: str = ""
    continues: bool = False  # Whether it follows another of its document.
    conversation: Conversation | None = None  # With one, `text` serves only to tell it from others.

    def exchange(self) -> tuple[str, str]:
        """Its prompt, and the text that is learned."""
        return self.conversation.exchange() if self.conversation else (self.prompt, self.text)


def _end(text: str, start: int) -> int:
    """End at a paragraph if one is near, else at a line, else at a word.

    The cut comes before the white space, where GPT-2's and CTRL's tokenizers split anyway, so it changes no token.
    """
    for separator in ("\n\n", "\n"):
        if (end := text.find(separator, start + _SHORTEST, start + _USUAL)) >= 0:
            break
    else:
        bounds = start + _USUAL // 2, start + _LONGEST
        space = _SPACE_AFTER_A_WORD.search(text, *bounds) or _SPACE.search(text, *bounds)
        end = space.start() if space else min(start + _LONGEST, len(text))
    return end if _SPACE.match(text, end) is None else start + (len(text[start:end].rstrip()) or end - start)


def cut(blocks: Iterator[str]) -> Iterator[tuple[str, bool]]:
    """Yield each passage of a document, and whether it is the last. A blank document has none."""
    text, start, held = "", 0, ""
    while True:
        while len(text) - start <= _LONGEST and (more := next(blocks, None)) is not None:
            text, start = text[start:] + more, 0
        if start == len(text):
            break
        end = _end(text, start)
        passage, start = text[start:end], end
        if held.strip() and (passage.strip() or len(held) > _LONGEST):
            yield held, False
            held = ""
        held += passage
    if held.strip() or len(held) < len(text):
        yield held, True


def _of_table(source: Source, settings: config.Text, labels: Labels) -> Iterator[Passage]:
    for origin, keys, (_, text, prompt, conversation) in read_documents(source, settings, labels):
        if prompt or conversation or len(text) <= _SHORTEST:
            yield Passage(origin, keys, text, prompt=prompt, conversation=conversation)
        else:
            yield from (Passage(origin, keys, *piece) for piece in cut(iter([text])))


def _of_text(source: Source, settings: config.Text, labels: Labels) -> Iterator[Passage]:
    origin, count = str(source), 0
    with open_text(source.path, settings.encoding) as file:
        keys, separator = labels([[source.code or ""]], origin), plain_text.separator_in(file, settings)
        if not separator and settings.documents == "file":
            yield from (Passage(origin, keys, *piece) for piece in cut(plain_text.blocks(file)))
            return
        for document in plain_text.split(file, settings.documents, separator):
            for index, (text, is_last) in enumerate(cut(document)):
                text = text if index else text.lstrip()
                yield Passage(origin, keys, text.rstrip() if is_last else text, is_last)
                count += is_last
    if separator and settings.document_separator is None:
        console.say(
            f"{origin} is split at {separator} into {count:,} documents. --document_separator '' keeps it whole."
        )


def _of_source(source: Source, settings: config.Text, labels: Labels) -> Iterator[Passage]:
    if source.is_table is not None:
        return (_of_table if source.is_table else _of_text)(source, settings, labels)
    passages = _of_table(source, settings, labels)
    try:
        return itertools.chain([next(passages)], passages)
    except (InputError, StopIteration):
        if source.is_typed:
            return _of_table(source, settings, labels)
        console.say(f'{source} has no column "{settings.text_column}", so it is one document. Or pass --text_column.')
        return _of_text(source, settings, labels)


def read(sources: Sequence[Source], settings: config.Text, labels: Labels) -> Iterator[Passage]:
    skipped: list[Path] = []
    without_text = {source.code: source for source in sources if source.code}
    for source in sources:
        origin, found = str(source), False
        try:
            for passage in _of_source(source, settings, labels):
                found = True
                yield passage
        except NotText:
            if source.named:
                raise
        if found:
            without_text.pop(source.code or "", None)
        elif source.named:
            hint = "" if source.code else " If it is plain text and no table, name its code: --input CODE=PATH."
            hint = f" No row may be of --split {settings.split}." if settings.split else hint
            raise InputError(f"{origin} is empty, or holds no text. Put text in it, or leave it out.{hint}")
        else:
            skipped.append(source.path)
    list_skipped("empty or not text", skipped)
    for code, source in without_text.items():
        raise InputError(f"No file of the code {code} holds text (the last was {source.path}). Check the path.")


def recut(passages: Iterable[Passage], tokens: tuple[str, ...]) -> Iterator[Passage]:
    """Move each cut back to the end of a word, for tokenizers that join punctuation to the line break after it.

    It stops at the end of any of `tokens`, which must stay whole.
    """
    carried, continues = "", False
    for passage in passages:
        text = carried + passage.text
        end = len(text)
        while end and not passage.ends_document and unicodedata.category(text[end - 1])[0] in "PSZC":
            if text.endswith(tokens, 0, end):
                break
            end -= 1
        end = end or len(text)
        yield passage._replace(text=text[:end], continues=continues)
        carried, continues = text[end:], not passage.ends_document
