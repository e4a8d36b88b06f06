"""CSV and TSV, and fastText's lines of labels and text."""

import collections
import contextlib
import csv
import itertools
import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TextIO

from ctrl_ft.data.reading.tables import rows
from ctrl_ft.data.reading.tables.rows import Row, bad_row
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import spreadsheets

_DELIMITERS = "\t,;|"
_STAND_IN = "\x1f"  # For a delimiter of several characters, which `csv` cannot take, and for none at all.
_ODD_DELIMITER = re.compile(r"[#@$%^&*+=~|:;]{2,}|<[A-Za-z]{3}>|\[SEP\]|[\x01\x1f]")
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


def _has_literal_quotes(lines: Iterator[str], delimiter: str, width: int) -> bool:
    """Many TSV files never quote. A quoted cell of several lines leaves stray quotes too, but also short lines."""
    stray = ragged = 0
    for line in lines:
        if line.count(delimiter) != width - 1:
            ragged += bool(line.strip())
        elif '"' in line:
            stray += any('"' in cell and not _QUOTED.fullmatch(cell) for cell in line.split(delimiter))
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


def _require_usual_delimiter(name: str, head: Sequence[str]) -> None:
    """Of lines that no usual delimiter parts evenly. Skipping the uneven ones would keep only garbled rows."""
    runs = [set(_ODD_DELIMITER.findall(line)) for line in head if line.strip()]
    if len(runs) > 1 and (shared := set.intersection(*runs)):
        mark = max(sorted(shared), key=len)
        raise InputError(f"In {name}, {mark} seems to part the cells. Pass --delimiter {shlex.quote(mark)}.")


def _delimiter_of(name: str, head: Sequence[str], wanted: Collection[str], width: int, quote: str | None) -> str:
    """The one that gives the best header. Without a header, `width` is the number of columns that were named."""
    split = {mark: _split(head, mark, quote) for mark in _DELIMITERS}

    def regularity(mark: str) -> tuple[int, int]:
        widths = collections.Counter(len(cells) for cells in split[mark] if len(cells) >= max(2, width))
        return max(widths.values(), default=0), widths[width]

    def merit(mark: str) -> tuple[int, int]:
        return max(rows.merit(cells, wanted) for cells in split[mark])

    if width:
        best = max(_DELIMITERS, key=regularity) if width > 1 else _STAND_IN
    else:
        best = max(",\t;|", key=lambda mark: (merit(mark), regularity(mark), mark == "\t"))
    if best != _STAND_IN and regularity(best)[0] < sum(bool(line.strip()) for line in head):
        _require_usual_delimiter(name, head)
    return best


def _split(head: Sequence[str], mark: str, quote: str | None) -> list[list[str]]:
    dialect: dict[str, Any] = {"delimiter": mark, "skipinitialspace": mark not in "\t ", "quotechar": quote or '"'}
    return [next(csv.reader([line], **dialect), []) for line in head]


def delimited(
    name: str, file: TextIO, wanted: Collection[str], columns: Sequence[str], quote: str | None, given: str | None
) -> Iterator[Row]:
    """With `columns`, the file has no header. `given` is its delimiter, which may have several characters."""
    csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_ROW_LENGTH))
    long = given if given and len(given) > 1 else None

    def lines_from(first: int) -> Iterator[str]:
        lines = itertools.islice(_lines(name, file), first, None)
        return (line.replace(long, _STAND_IN) for line in lines) if long else lines

    head = [line[: 1 << 16] for line in itertools.islice(lines_from(0), rows.HEADER_SEARCH_LINES)]
    delimiter = _STAND_IN if long else given or _delimiter_of(name, head, wanted, len(columns), quote)
    header, first, is_spaced = tuple(columns), 0, False
    if not columns:
        at = rows.header_line(name, split := _split(head, delimiter, quote), wanted)
        header, first, is_spaced = tuple(split[at]), at + 1, f"{delimiter} " in head[at] and delimiter != " "
    may_be_literal = quote is None and (delimiter == "\t" or bool(long))
    is_literal = may_be_literal and _has_literal_quotes(lines_from(first), delimiter, len(header))
    if is_literal:
        console.say(f"In {name}, quote marks are read as part of the text.")

    quoting, titles = csv.QUOTE_NONE if is_literal or quote == "" else csv.QUOTE_MINIMAL, list(header)
    dialect = {"delimiter": delimiter, "quoting": quoting, "quotechar": quote or '"', "skipinitialspace": is_spaced}
    is_made = spreadsheets.ORIGIN_COLUMN in header
    header = tuple(map(spreadsheets.as_written, header)) if is_made else header
    for line, cells in _parsed(lines_from(first), first + 1, **dialect):
        if isinstance(cells, list) and "".join(cells[len(header) :]).strip():
            if quote is None:
                _require_usual_quotes(name, line, cells, delimiter, len(header))
            cells = f"it has {len(cells)} cells, and the header has {len(header)}"
        if isinstance(cells, str):
            fix = f"Put double quotes around a cell that holds {long or delimiter!r}, a line break or a double quote"
            yield Row(line, header, (), f"is malformed: {cells}. {fix}, and double the quotes inside it")
            continue
        stored = [cell.replace(_STAND_IN, long) for cell in cells] if long else cells
        stored = list(map(spreadsheets.as_written, stored)) if is_made else stored
        cells = stored if "".join(cells).strip() and cells != titles else []
        if not rows.SHEET_ERRORS.isdisjoint(cells):
            cells = ["" if cell in rows.SHEET_ERRORS else cell for cell in cells]
        yield Row(line, header, cells, None, stored, delimiter)


def fasttext(name: str, file: TextIO, header: tuple[str, str]) -> Iterator[Row]:
    for number, line in enumerate(_lines(name, file), 1):
        if labels := _LABEL.findall(line):
            yield Row(number, header, (_LABEL.sub("", line).strip(), labels))
        elif line.strip():
            yield bad_row(number, "has no __label__. Give it one")
