"""Where the documents of a plain text file begin and end."""

import functools
import itertools
import operator
import re
from collections.abc import Iterator
from typing import TextIO

from ctrl_ft.settings import config

END_MARK = "<|endoftext|>"
START_MARK = "<|startoftext|>"
_BOUNDARIES = {"file": [], "lines": ["\n"], "paragraphs": ["\n[ \t]{0,100}\n"]}
_BLOCK = 1 << 18  # Characters that are read at a time.
_LONGEST_BOUNDARY = 128  # More than any of `_BOUNDARIES` can match.


def blocks(file: TextIO) -> Iterator[str]:
    """Return a file's text from its start, a block at a time."""
    file.seek(0)
    return iter(functools.partial(file.read, _BLOCK), "")


def separator_in(file: TextIO, settings: config.Text) -> str | None:
    """Return what stands between a file's documents: the user's separator, or the end mark if the file has one."""
    if settings.document_separator is not None:
        return settings.document_separator.replace(r"\n", "\n") or None
    tail = ""  # A mark can lie across two blocks.
    for block in blocks(file):
        if END_MARK in tail + block:
            return END_MARK
        tail = block[-len(END_MARK) :]
    return None


def _numbered_pieces(file: TextIO, boundary: re.Pattern[str], margin: int) -> Iterator[tuple[int, str]]:
    """Yield a file in pieces, each with the number of its document. `margin` is the longest that a boundary can be."""
    number = 0
    text = ""
    for block in blocks(file):
        *ended, text = boundary.split(text + block)
        yield from enumerate(ended, number)
        number += len(ended)
        yield number, text[:-margin]  # The rest may hold the start of a boundary.
        text = text[-margin:]
    yield number, text


def split(file: TextIO, kind: str, separator: str | None) -> Iterator[Iterator[str]]:
    """Yield each document of a file as an iterator of pieces, since a document may not fit in memory."""
    marks = [separator] if separator else []
    if separator == END_MARK:
        marks.append(START_MARK)
    boundary = re.compile("|".join([*map(re.escape, marks), *_BOUNDARIES[kind]]))
    pieces = _numbered_pieces(file, boundary, _LONGEST_BOUNDARY + len(separator or ""))
    for _, document in itertools.groupby(pieces, operator.itemgetter(0)):
        yield (text for _, text in document)
