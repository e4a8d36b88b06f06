"""Documents cut into passages: the units that are tokenized, hashed, and given to training or to validation."""

import io
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data import tables
from ctrl_ft.data.labels import Cell, Labels
from ctrl_ft.data.sources import Source, list_skipped
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.storage.text import NotText, open_text

_SHORTEST, _USUAL, _LONGEST = 200, 2000, 32_768
_SPACE = re.compile(r"\s")


class Passage(NamedTuple):
    origin: str
    codes: Condition
    text: str
    ends_document: bool = True
    prompt: str = ""
    continues: bool = False  # Whether it follows another of its document.


def _end(text: str, start: int) -> int:
    """End at a paragraph if one is near, else at a line, else at a word.

    The cut comes before the white space, where GPT-2's and CTRL's tokenizers split anyway, so it changes no token.
    """
    for separator in ("\n\n", "\n"):
        if (end := text.find(separator, start + _SHORTEST, start + _USUAL)) >= 0:
            break
    else:
        space = _SPACE.search(text, start + _USUAL // 2, start + _LONGEST)
        end = space.start() if space else min(start + _LONGEST, len(text))
    return end if _SPACE.match(text, end) is None else start + (len(text[start:end].rstrip()) or end - start)


def cut(file: TextIO) -> Iterator[tuple[str, bool]]:
    """Yield each passage of a document, and whether it is the last. A blank document has none."""
    text, start, held = "", 0, ""
    while True:
        if len(text) - start <= _LONGEST and (more := file.read(8 * _LONGEST)):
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


def _of_table(source: Source, file: TextIO, settings: config.Text, labels: Labels) -> Iterator[Passage]:
    """The code of `CODE=PATH` stands in for the first column of codes."""
    given: list[Cell] = [[source.code]] if source.code else []
    codes = {f"code_column {name}": name for name in settings.code_column[len(given) :]}
    columns = {"text_column": settings.text_column, **codes}
    if settings.prompt_column:
        columns["prompt_column"] = settings.prompt_column
    blank = 0
    for line, row in tables.rows(str(source.path), file, columns):
        origin, text = f"{source.path}, line {line}", row["text_column"]
        if not text.strip():
            blank += 1
            continue
        keys = labels([*given, *(row[flag] for flag in codes)], origin)
        if row.get("prompt_column") or len(text) <= _SHORTEST:
            yield Passage(origin, keys, text, prompt=row.get("prompt_column", ""))
        else:
            yield from (Passage(origin, keys, *piece) for piece in cut(io.StringIO(text)))
    if blank:
        console.say(f"Skipped (no text): {blank:,} of the rows of {source.path}")


def read(sources: Sequence[Source], settings: config.Text, labels: Labels) -> Iterator[Passage]:
    skipped: list[Path] = []
    without_text = {source.code: source for source in sources if source.code}
    for source in sources:
        origin, found = str(source.path), False
        try:
            with open_text(source.path, settings.encoding) as file:
                if source.is_table:
                    passages = _of_table(source, file, settings, labels)
                else:
                    keys = labels([[source.code or ""]], origin)
                    passages = (Passage(origin, keys, *piece) for piece in cut(file))
                for passage in passages:
                    found = True
                    yield passage
        except NotText:
            if source.named:
                raise
        if found:
            without_text.pop(source.code or "", None)
        elif source.named:
            raise InputError(f"{origin} is empty, or holds no text. Put text in it, or leave it out.")
        else:
            skipped.append(source.path)
    list_skipped("empty or not text", skipped)
    for code, source in without_text.items():
        raise InputError(f"No file of the code {code} holds text (the last was {source.path}). Check the path.")


def recut(passages: Iterable[Passage]) -> Iterator[Passage]:
    """Move each cut back to the end of a word, for tokenizers that join punctuation to the line break after it."""
    carried, continues = "", False
    for passage in passages:
        text = carried + passage.text
        end = len(text)
        while end and not passage.ends_document and unicodedata.category(text[end - 1])[0] in "PSZC":
            end -= 1
        end = end or len(text)
        yield passage._replace(text=text[:end], continues=continues)
        carried, continues = text[end:], not passage.ends_document
