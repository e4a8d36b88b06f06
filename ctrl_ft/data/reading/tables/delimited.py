"""Read CSV and TSV files."""

import collections
import csv
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any, TextIO

from ctrl_ft.data.reading.schema import Schema
from ctrl_ft.data.reading.tables import dialects, headers, rows
from ctrl_ft.data.reading.tables.cells import SHEET_ERRORS
from ctrl_ft.data.reading.tables.lines import read_lines
from ctrl_ft.data.reading.tables.rows import Row
from ctrl_ft.messages import console
from ctrl_ft.storage import spreadsheets

_SNIFFED_CHARACTERS = 1 << 16  # Of each line that may be the header.
_REREADINGS = 8  # How often the lines may be read again after errors, before rows are kept short.
_SHORT_ROW = 16  # Lines.
_LINE_BREAK = re.compile(r"\r\n?|\n")


class _Feed:
    """Lines for `csv.reader`, which can be given back after a malformed row.

    Where each line opens a quote that runs to the end of the file, that would take quadratic time. So once the lines
    have been read several times over, a row that starts among them may span only a few.
    """

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self._given_back = collections.deque[str]()
        self._read = 0
        self._reread = 0
        self.taken: list[str] = []  # The lines of the current row.

    def __iter__(self) -> "_Feed":
        return self

    def __next__(self) -> str:
        if not self._given_back:
            self._read += 1
            line = next(self._lines)
        elif len(self.taken) >= _SHORT_ROW and self._reread > _REREADINGS * self._read:
            raise StopIteration
        else:
            self._reread += 1
            line = self._given_back.popleft()
        self.taken.append(line)
        return line

    def give_back_all_but_the_first(self) -> None:
        self._given_back.extendleft(reversed(self.taken[1:]))
        self.taken.clear()


def _records(lines: Iterator[str], line: int, dialect: dict[str, Any]) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Yield the number of each row's first line, and its cells or its error. After an error, go on at the next line."""
    feed = _Feed(lines)
    while True:
        try:
            for cells in csv.reader(feed, strict=True, **dialect):
                yield line, cells
                line += len(feed.taken)
                feed.taken.clear()
            return
        except csv.Error as error:
            yield line, error
            feed.give_back_all_but_the_first()
            line += 1


class DelimitedFile:
    """The rows of a file that was opened with `newline=""`, so that a line break in a cell stays as it is."""

    def __init__(self, name: str, file: TextIO, schema: Schema, wanted: Collection[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), rows.MAX_ROW_LENGTH))
        self._name = name
        self._file = file
        self._quote = schema.quote_char
        given = (schema.delimiter or "").replace(r"\t", "\t")
        self._long_delimiter = given if len(given) > 1 else None

        head = [line[:_SNIFFED_CHARACTERS] for line in itertools.islice(self._lines(0), headers.SEARCHED_LINES)]
        if self._long_delimiter:
            self._delimiter = dialects.PLACEHOLDER
        else:
            self._delimiter = given or dialects.delimiter_of(name, head, wanted, len(schema.header), self._quote)

        self._header = schema.header
        self._lines_before_rows = 0
        self._is_spaced = False
        if not schema.header:
            split = dialects.split_lines(head, self._delimiter, self._quote)
            index = headers.position(split, wanted)
            headers.list_lines_above(name, split[:index])
            self._header = tuple(split[index])
            self._lines_before_rows = index + 1
            self._is_spaced = dialects.is_spaced(head[index], self._delimiter, self._quote)
            self._complete_the_header(index)
        if spreadsheets.ESCAPED_COLUMN in self._header:
            self._header = tuple(map(spreadsheets.unescaped, self._header))
        self._has_marks = not spreadsheets.MARKS.keys().isdisjoint(self._header)

    def _complete_the_header(self, index: int) -> None:
        """Read on where a quoted title has a line break in it, as a wrapped cell of a spreadsheet has."""
        if not self._header or not self._header[-1].endswith(("\n", "\r")) or self._quote == "":
            return
        dialect = {"delimiter": self._delimiter, "quotechar": self._quote or '"', "skipinitialspace": self._is_spaced}
        lines = list(itertools.islice(self._lines(index), headers.SEARCHED_LINES))
        _, titles = next(_records(iter(lines), 1, dialect))
        if isinstance(titles, list):
            self._header = tuple(titles)
            self._lines_before_rows = index + 1 + sum(len(_LINE_BREAK.findall(title)) for title in titles)

    def _lines(self, start: int) -> Iterator[str]:
        lines = itertools.islice(read_lines(self._name, self._file), start, None)
        if long := self._long_delimiter:
            return (line.replace(long, dialects.PLACEHOLDER) for line in lines)
        return lines

    def _takes_quotes_as_text(self) -> bool:
        if self._quote is not None:
            return self._quote == ""
        if self._delimiter != "\t" and not self._long_delimiter:
            return False
        is_literal = dialects.has_literal_quotes(
            self._lines(self._lines_before_rows), self._delimiter, len(self._header)
        )
        if is_literal:
            console.say(f"In {self._name}, quote marks are read as part of the text.")
        return is_literal

    def __iter__(self) -> Iterator[Row]:
        dialect = {
            "delimiter": self._delimiter,
            "quoting": csv.QUOTE_NONE if self._takes_quotes_as_text() else csv.QUOTE_MINIMAL,
            "quotechar": self._quote or '"',
            "skipinitialspace": self._is_spaced,
        }
        width = len(self._header)
        for line, cells in _records(self._lines(self._lines_before_rows), self._lines_before_rows + 1, dialect):
            if isinstance(cells, csv.Error):
                yield self._malformed(line, str(cells))
            elif "".join(cells[width:]).strip():
                if self._quote is None:
                    dialects.refuse_single_quotes(f"{self._name}, line {line}", cells, self._delimiter, width)
                yield self._malformed(line, f"it has {len(cells)} cells, and the header has {width}")
            else:
                yield self._row(line, cells[:width])

    def _malformed(self, line: int, reason: str) -> Row:
        mark = self._long_delimiter or self._delimiter
        fix = f"Put double quotes around a cell that holds {mark!r}, a line break or a double quote"
        return Row(line, self._header, (), f"is malformed: {reason}. {fix}, and double the quotes inside it")

    def _row(self, line: int, written: list[str]) -> Row:
        if self._long_delimiter:
            written = [cell.replace(dialects.PLACEHOLDER, self._long_delimiter) for cell in written]
        stored = written
        if self._has_marks and spreadsheets.is_marked(dict(zip(self._header, written, strict=False))):
            stored = list(map(spreadsheets.unescaped, written))
        cells = stored
        if not "".join(stored).strip() or tuple(stored) == self._header:  # Joined files repeat their header.
            cells = []
        elif not SHEET_ERRORS.isdisjoint(stored):
            cells = ["" if cell in SHEET_ERRORS else cell for cell in stored]
        return Row(line, self._header, cells, stored=stored, delimiter=self._delimiter, was_escaped=stored != written)
