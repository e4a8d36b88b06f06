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
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.storage.text import NotText, open_text
from ctrl_ft.tokenizers.conversation import Conversation

_SHORTEST = 200  # Characters. Shorter passages would often be equal by chance.
_USUAL = 2000  # Within so many characters, a passage ends at a paragraph or a line.
_LONGEST = 32_768  # Text without any space is cut here, so that memory stays bounded.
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
        """Return the passage's prompt, which is only read, and its text, which is trained on."""
        return self.conversation.exchange() if self.conversation else (self.prompt, self.text)


def _boundary(text: str, start: int) -> int:
    """Return where to end a passage: at a paragraph if one is near, else at a line, else at a word."""
    for separator in ("\n\n", "\n"):
        end = text.find(separator, start + _SHORTEST, start + _USUAL)
        if end >= 0:
            return end
    bounds = start + _USUAL // 2, start + _LONGEST
    space = _SPACE_AFTER_A_WORD.search(text, *bounds) or _SPACE.search(text, *bounds)
    return space.start() if space else min(start + _LONGEST, len(text))


def _end(text: str, start: int) -> int:
    """Return the end of the passage that begins at `start`.

    The cut comes before the white space, where GPT-2's and CTRL's tokenizers split anyway, so it changes no token.
    """
    end = _boundary(text, start)
    stripped = text[start:end].rstrip()
    return start + len(stripped) if stripped and _SPACE.match(text, end) else end


def cut(blocks: Iterator[str]) -> Iterator[tuple[str, bool]]:
    """Yield each passage of a document, and whether it is the last. A blank document has none."""
    text = ""
    start = 0
    held = ""  # The passage before this one, which may turn out to be the last.
    while True:
        while len(text) - start <= _LONGEST:
            block = next(blocks, None)
            if block is None:
                break
            text = text[start:] + block
            start = 0
        if start == len(text):
            break
        end = _end(text, start)
        passage = text[start:end]
        start = end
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
    origin = str(source)
    count = 0
    with open_text(source.path, settings.encoding) as file:
        keys = labels([[source.code or ""]], origin)
        separator = plain_text.separator_in(file, settings)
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
    """Return a source's passages. One that may be a table or plain text is a table if it has a first row as one."""
    if source.is_table is False:
        return _of_text(source, settings, labels)
    passages = _of_table(source, settings, labels)
    if source.is_table or source.is_typed:
        return passages
    try:
        return itertools.chain([next(passages)], passages)
    except (InputError, StopIteration):
        console.say(
            f'{source} has no column "{source.schema.text_column}", so it is one document. Or pass --text_column.'
        )
        return _of_text(source, settings, labels)


def _holds_no_text(source: Source, split: str | None) -> InputError:
    hint = ""
    if split:
        hint = f" No row may be of {flag('split', split)}."
    elif not source.code:
        hint = f" If it is plain text and no table, name its code: {flag('input', 'CODE=PATH')}."
    return InputError(f"{source} is empty, or holds no text. Put text in it, or leave it out.{hint}")


def read(sources: Sequence[Source], settings: config.Text, labels: Labels) -> Iterator[Passage]:
    """Yield the passages of all the sources. Raise if a file that was named, or a whole code, has no text."""
    skipped: list[Path] = []
    without_text = {source.code: source for source in sources if source.code}
    for source in sources:
        has_text = False
        try:
            for passage in _of_source(source, settings, labels):
                has_text = True
                yield passage
        except NotText:
            if source.named:
                raise
        if has_text:
            without_text.pop(source.code or "", None)
        elif source.named:
            raise _holds_no_text(source, settings.split)
        else:
            skipped.append(source.path)
    list_skipped("empty or not text", skipped)
    if without_text:
        code, last = next(iter(without_text.items()))
        raise InputError(f"No file of the code {code} holds text (the last was {last.path}). Check the path.")


def _end_of_the_last_word(text: str, tokens: tuple[str, ...]) -> int:
    """Return where a text's last word, or the last of `tokens`, ends. Without either, that is the text's own end."""
    for end in range(len(text), 0, -1):
        is_in_a_word = unicodedata.category(text[end - 1])[0] not in "PSZC"  # Punctuation, symbols, spaces, controls.
        if is_in_a_word or text.endswith(tokens, 0, end):
            return end
    return len(text)


def recut(passages: Iterable[Passage], tokens: tuple[str, ...]) -> Iterator[Passage]:
    """Move each cut back to the end of a word, for tokenizers that join punctuation to the line break after it.

    It stops at the end of any of `tokens`, which must stay whole.
    """
    carried = ""
    continues = False
    for passage in passages:
        text = carried + passage.text
        end = len(text) if passage.ends_document else _end_of_the_last_word(text, tokens)
        yield passage._replace(text=text[:end], continues=continues)
        carried = text[end:]
        continues = not passage.ends_document
