"""A table's rows as they are, each beside what training would have read in it."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ctrl_ft.control.codes import DEFAULT_CODE, clean_name, plain_number
from ctrl_ft.control.conditions import spelled, value_of
from ctrl_ft.data.reading import labels, numbers, sources
from ctrl_ft.data.reading.matching import Matcher, Needs
from ctrl_ft.data.reading.schema import Schema
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables.bad_rows import BadRows
from ctrl_ft.data.reading.tables.layout import Document
from ctrl_ft.data.reading.tables.opening import is_in_split, origin_of, read_rows
from ctrl_ft.data.reading.tables.rows import Row
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.tables import frames
from ctrl_ft.tables.output import Cells
from ctrl_ft.weights.pretrained import Pretrained

_CACHED_LABELS = 4096  # A column that is full of different texts must not fill the memory.


class Line(NamedTuple):
    source: Source
    row: Row
    titles: Mapping[str, str]  # By the keys of `cells`.
    cells: Cells  # As the table has them.
    document: Document
    codes: list[str]  # As the model spells them, or as the row does if the model has no such code.
    has_codes: bool  # Whether the table has all the columns that held them in training.

    @property
    def origin(self) -> str:
        return origin_of(self.source, self.row)


@functools.lru_cache
def _keyed(header: tuple[str, ...], width: int) -> dict[str, str]:
    """Return the titles of `width` or more columns by unique keys. A title that repeats gets its column's number."""
    titles = [*header, *[""] * (width - len(header))]
    taken = set(titles)
    keyed: dict[str, str] = {}
    for number, title in enumerate(titles, 1):
        key = title
        while key in keyed or (key != title and key in taken):
            key = f"{key}_{number}"
        keyed[key] = title
    return keyed


def _without_padding_lines(source: Source, rows: Iterable[Row]) -> Iterator[Row]:
    """Drop the empty lines that are no rows. One is a row only between others, in a sheet or a file of one column."""
    gaps: list[Row] = []
    for row in rows:
        cells = len(row.stored or ())
        is_short = cells <= 1 < len(row.header) and not source.is_typed
        if row.is_blank and is_short:
            continue
        if row.is_blank and not cells:
            gaps.append(row)
            continue
        if gaps and gaps[0].sheet == row.sheet:
            yield from gaps
        gaps.clear()
        yield row


class Table:
    """The input of a table command, which can be read any number of times.

    `folder` takes a copy of whatever can be read only once.
    """

    def __init__(self, settings: config.Table, model: Pretrained, needs: Needs, folder: Path) -> None:
        if not settings.input:
            raise InputError(f"Pass {flag('input')}, the table to read.")
        self._settings = settings
        self._codes = model.codes
        self._needs = needs
        matcher = Matcher(Schema.of_model(model.history, model.codes), model.codes, settings, needs)
        found = sources.find(settings.input, settings, matcher.schema)
        self.sources = [matcher.matched(sources.rereadable(frames.framed(source), folder)) for source in found]
        self._layout = functools.lru_cache(needs.layout)
        self._code = functools.lru_cache(_CACHED_LABELS)(self._find_code)

    def __iter__(self) -> Iterator[Line]:
        for source in self.sources:
            yield from self._lines_of(source)

    def _lines_of(self, source: Source) -> Iterator[Line]:
        splitter = labels.Labels(config.Text.of(**vars(source.schema)))
        bad_rows = BadRows(str(source), self._settings.skip_bad_rows)
        count = 0
        for row in _without_padding_lines(source, read_rows(source, self._settings, self._needs.codes)):
            if not is_in_split(row, self._settings.split):
                continue
            count += 1
            try:
                line = self._line(source, row, splitter)
            except (ValueError, RecursionError) as error:
                bad_rows.add(origin_of(source, row), error)
            else:
                yield line
        bad_rows.report(count)

    def _line(self, source: Source, row: Row, splitter: labels.Labels) -> Line:
        """Read one row, in which absent cells are empty. Raises ValueError if it is bad."""
        if row.error:
            raise ValueError(row.error)
        layout = self._layout(source, row.header)
        padding = [""] * (len(row.header) - len(row.cells))
        document = layout.documents([*row.cells, *padding])[0]
        codes = self._codes_in(document, source.schema.attributes, splitter, origin_of(source, row))
        stored = row.cells if row.stored is None else row.stored
        titles = _keyed(row.header, len(stored))
        cells = dict(zip(titles, stored, strict=False))
        return Line(source, row, titles, cells, document, codes, has_codes=not layout.missing)

    def _codes_in(self, document: Document, columns: Sequence[str], splitter: labels.Labels, origin: str) -> list[str]:
        """Return a row's own codes. A label such as "n/a" is none, unless the model has it as a code."""
        codes = []
        for index, (column, cell) in enumerate(zip(columns, document.labels, strict=False)):
            for label in splitter.split(index, cell, origin):
                is_a_gap = numbers.is_missing(label) or label == DEFAULT_CODE
                if not is_a_gap or label in self._codes.prefixes:
                    codes.append(self._code(column, label))
        return codes

    def _find_code(self, column: str, label: str) -> str:
        """Return the model's code for a label. Slips of typing are ignored, unless two codes differ by no more."""
        name = plain_number(clean_name(label))
        if column in self._codes.numbers:
            number = next(map(spelled, numbers.readings(label).values()), name)
            return f"{column}={number}"
        by_value = {value_of(column, code): code for code in self._codes.competing.get(column) or self._codes.prefixes}
        if name in by_value:
            return by_value[name]
        alike = [code for value, code in by_value.items() if labels.essence(value) == labels.essence(name)]
        return alike[0] if len(alike) == 1 else name
