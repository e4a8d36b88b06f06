"""CSV and TSV, and fastText's lines of labels and text."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from typing import TextIO

from ctrl_ft.data.tables import rows
from ctrl_ft.data.tables.rows import Row, bad_row
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import spreadsheets

_DELIMITERS, _NO_DELIMITER = "\t,;|", "\x1f"
_QUOTED = re.compile(r'\s*"(?:[^"]++|"")*+"\s*')
_REREADINGS, _SHORT_ROW = 8, 16
_LABEL = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")


def too_long(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: a row is over {rows.MAX_ROW_LENGTH:,} characters. Pass such text as CODE=PATH."
    )


def _lines(name: str, file: TextIO) -> Iterator[str]:
    file.seek(0)
    for number, line in enumerate(iter(lambda: file.readline(rows.MAX_ROW_LENGTH + 1), ""), 1):
        if len(line) > rows.MAX_ROW_LENGTH:
            raise too_long(name, number)
        yield line


def _has_literal_quotes(lines: Iterator[str], width: int) -> bool:
    """Many TSV files never quote. A quoted cell of several lines leaves stray quotes too, but also short lines."""
    stray = ragged = 0
    for line in lines:
        if line.count("\t") != width - 1:
            ragged += bool(line.strip())
        elif '"' in line:
            stray += any('"' in cell and not _QUOTED.fullmatch(cell) for cell in line.split("\t"))
    return stray > ragged


def _parsed(lines: Iterator[str], line: int, **dialect: object) -> Iterator[tuple[int, list[str] | str]]:
    """Each row's first line, and its cells or its error. After an error, it goes on from the very next line.

    Where each line opens a quote that runs to the end of the file, that would take quadratic time. So once the lines
    have been read several times over, a row that starts among them may span only a few.
    """
    taken: list[str] = []
    again: collections.deque[str] = collections.deque()

    read = reread = 0

    def feed() -> Iterator[str]:
        nonlocal read, reread
        while not (again and len(taken) >= _SHORT_ROW and reread > _REREADINGS * read):
            read, reread = read + (not again), reread + bool(again)
            if not (text := again.popleft() if again else next(lines, "")):
                return
            taken.append(text)
            yield text

    while True:
        try:
            for cells in csv.reader(feed(), strict=True, **dialect):  # type: ignore[arg-type]
                yield line, cells
                line += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            yield line, str(error)
            again.extendleft(reversed(taken[1:]))
            line += 1
            taken.clear()


def _require_usual_quotes(name: str, line: int, cells: Sequence[str], delimiter: str, width: int) -> None:
    """Of a row with too many cells. Skipping it would lose the row and leave quote marks in the others."""
    text = delimiter.join(cells)
    with contextlib.suppress(csv.Error):
        if len(next(csv.reader([text], delimiter=delimiter, quotechar="'", strict=True))) == width:
            raise InputError(
                f'{name}, line {line}, seems to have its cells in single quotes. Pass --quote_char "\'". '
                "If it has not, pass --quote_char '\"'."
            )


def delimited(
    name: str, file: TextIO, wanted: Collection[str], columns: Sequence[str], quote: str | None = None
) -> Iterator[Row]:
    """With `columns`, the file has no header."""
    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_ROW_LENGTH))
    head = [line[: 1 << 16] for line in itertools.islice(_lines(name, file), rows.HEADER_SEARCH_LINES)]
    split = {
        mark: [
            next(csv.reader([line], delimiter=mark, skipinitialspace=mark != "\t", quotechar=quote or '"'), [])
            for line in head
        ]
        for mark in _DELIMITERS
    }

    def regularity(mark: str) -> tuple[int, int]:
        widths = collections.Counter(len(cells) for cells in split[mark] if len(cells) >= max(2, len(columns)))
        return max(widths.values(), default=0), widths[len(columns)]

    if columns:
        delimiter = max(_DELIMITERS, key=regularity) if len(columns) > 1 else _NO_DELIMITER
        header, first, is_spaced = tuple(columns), 0, False
    else:
        delimiter = max(",\t;|", key=lambda d: (max(rows.merit(c, wanted) for c in split[d]), regularity(d), d == "\t"))
        at = rows.header_line(name, split[delimiter], wanted)
        header, first, is_spaced = tuple(split[delimiter][at]), at + 1, f"{delimiter} " in head[at]
    is_literal = (
        quote is None
        and delimiter == "\t"
        and _has_literal_quotes(itertools.islice(_lines(name, file), first, None), len(header))
    )
    if is_literal:
        console.say(f"In {name}, quote marks are read as part of the text.")

    quoting, titles = csv.QUOTE_NONE if is_literal or quote == "" else csv.QUOTE_MINIMAL, list(header)
    dialect = {"delimiter": delimiter, "quoting": quoting, "quotechar": quote or '"', "skipinitialspace": is_spaced}
    is_made = spreadsheets.ORIGIN_COLUMN in header
    header = tuple(map(spreadsheets.as_written, header)) if is_made else header
    lines = itertools.islice(_lines(name, file), first, None)
    for line, cells in _parsed(lines, first + 1, **dialect):
        if isinstance(cells, list) and "".join(cells[len(header) :]).strip():
            if quote is None:
                _require_usual_quotes(name, line, cells, delimiter, len(header))
            cells = f"it has {len(cells)} cells, and the header has {len(header)}"
        if isinstance(cells, str):
            fix = f"Put double quotes around a cell that holds {delimiter!r}, a line break or a double quote"
            yield Row(line, header, (), f"is malformed: {cells}. {fix}, and double the quotes inside it")
        elif "".join(cells).strip() and cells != titles:
            cells = list(map(spreadsheets.as_written, cells)) if is_made else cells
            if not rows.SHEET_ERRORS.isdisjoint(cells):
                cells = ["" if cell in rows.SHEET_ERRORS else cell for cell in cells]
            yield Row(line, header, cells)


def fasttext(name: str, file: TextIO, header: tuple[str, str]) -> Iterator[Row]:
    for number, line in enumerate(_lines(name, file), 1):
        if labels := _LABEL.findall(line):
            yield Row(number, header, (_LABEL.sub("", line).strip(), labels))
        elif line.strip():
            yield bad_row(number, "has no __label__. Give it one")
