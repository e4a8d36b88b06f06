"""Where the documents of a plain text file begin and end."""

import functools
import itertools
import operator
import re
from collections.abc import Iterator
from typing import TextIO

from ctrl_ft.settings import config

END_MARK, START_MARK = "<|endoftext|>", "<|startoftext|>"
_BOUNDARIES = {"file": [], "lines": ["\n"], "paragraphs": ["\n[ \t]{0,100}\n"]}
_BLOCK, _LONGEST_BOUNDARY = 1 << 18, 128


def blocks(file: TextIO) -> Iterator[str]:
    file.seek(0)
    return iter(functools.partial(file.read, _BLOCK), "")


def separator_in(file: TextIO, settings: config.Text) -> str | None:
    """The user's, or the end mark if the file has any."""
    if settings.document_separator is not None:
        return settings.document_separator.replace(r"\n", "\n") or None
    joined = (
        before[-len(END_MARK) :] + block for before, block in itertools.pairwise(itertools.chain([""], blocks(file)))
    )
    return END_MARK if any(END_MARK in text for text in joined) else None


def split(file: TextIO, kind: str, separator: str | None) -> Iterator[Iterator[str]]:
    """Each document, as blocks, since one may not fit in memory."""
    marks = [END_MARK, START_MARK] if separator == END_MARK else [separator] if separator else []
    boundary = re.compile("|".join([*map(re.escape, marks), *_BOUNDARIES[kind]]))

    def numbered() -> Iterator[tuple[int, str]]:
        number, text, margin = 0, "", _LONGEST_BOUNDARY + len(separator or "")
        for block in blocks(file):
            *ended, text = boundary.split(text + block)
            yield from enumerate(ended, number)
            number += len(ended)
            yield number, text[:-margin]  # The rest may hold the start of a boundary.
            text = text[-margin:]
        yield number, text

    for _, parts in itertools.groupby(numbered(), operator.itemgetter(0)):
        yield (text for _, text in parts)
