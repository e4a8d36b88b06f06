"""A table as it is, and beside each row what training would have read in it."""

import contextlib
import dataclasses
import functools
import itertools
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ctrl_ft.control.codes import DEFAULT_CODE, clean_name, plain_number
from ctrl_ft.control.conditions import spelled, value_of
from ctrl_ft.data.reading import labels, numbers, sources
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables.documents import with_fields
from ctrl_ft.data.reading.tables.layout import Document, Layout, Missing
from ctrl_ft.data.reading.tables.opening import read_rows
from ctrl_ft.data.reading.tables.rows import Row, fold
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.storage.text import STDIN
from ctrl_ft.weights.pretrained import Pretrained

_OF_TEXTS = "text_column", "template", "prompt_column", "prompt_template"
_OF_CODES = "code_column", "number_column", "label_columns", "label_names", "code_separator"
_OF_THE_FILE = "columns", "delimiter", "quote_char"
_TEXT_FLAGS, _PROMPT_FLAGS = _OF_TEXTS[:2], _OF_TEXTS[2:]
_SEARCHED_ROWS = 200


class Line(NamedTuple):
    origin: str
    row: Row
    cells: dict[str, Any]  # As the table has them.
    document: Document
    codes: list[str]  # As the model spells them, or as the row does if the model has no such code.
    has_codes: bool  # Whether the table has all the columns that held them in training.


def titles(row: Row) -> dict[str, str]:
    """A key for every cell, with its column's title. Columns that share a title get keys of their own."""
    keys: dict[str, str] = {}
    for title in [*row.header, *[""] * (len(row.stored or ()) - len(row.header))]:
        keys[f"{title}_{len(keys) + 1}" if title in keys else title] = title
    return keys


def _readings(settings: config.Table, model: Pretrained) -> Iterator[config.Text]:
    """The flags to try in turn: those of training, then also those of its file's format, and then neither."""
    trained = {"code_column": [*model.codes.columns] or None, "number_column": [*model.codes.numbers]}
    trained |= model.history.get("settings", {})
    given = {name: value for name, value in settings.only(config.Table).items() if value not in (None, ())}
    given.pop("output", None)
    replaced = [name for group in (_TEXT_FLAGS, _PROMPT_FLAGS) if given.keys() & group for name in group]
    for names in (_OF_TEXTS + _OF_CODES, _OF_TEXTS + _OF_CODES + _OF_THE_FILE, _OF_CODES):
        yield config.Text.of(**{name: trained.get(name) for name in names if name not in replaced} | given)


def _twice_readable(source: Source, stack: contextlib.ExitStack) -> Source:
    if source.rows is not None:
        return source if hasattr(source.rows, "__len__") else dataclasses.replace(source, rows=list(source.rows))
    if source.is_file:
        return source
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "standard input")
    with copy.open("wb") as file:
        shutil.copyfileobj(
            sys.stdin.buffer if str(source) == STDIN else stack.enter_context(source.path.open("rb")), file
        )
    return dataclasses.replace(source, path=copy)


class Table:
    """It can be read any number of times. With `for_prompts`, a row needs a prompt or a code, and no text."""

    def __init__(
        self, settings: config.Table, model: Pretrained, stack: contextlib.ExitStack, for_prompts: bool
    ) -> None:
        if not settings.input:
            raise InputError("Pass --input, the table to read.")
        self._model, self._for_prompts, readings = model, for_prompts, list(_readings(settings, model))
        self.sources = [_twice_readable(source, stack) for source in sources.find(settings.input, readings[0])]
        self._needs_a_code = for_prompts and getattr(settings, "control_code", None) is None
        self._readings = [self._choose(source, readings) for source in self.sources]
        self._layout, self._code = functools.lru_cache(self._new_layout), functools.lru_cache(4096)(self._find_code)

    def _choose(self, source: Source, readings: Sequence[config.Text]) -> config.Text:
        problems = []
        for reading in readings:
            try:
                with console.silenced():
                    rows = [row for row in itertools.islice(read_rows(source, reading), _SEARCHED_ROWS) if row.header]
                if not rows:
                    raise InputError(f"{source} has no rows with columns. Check --input.")
                headers = {with_fields(row, reading).header for row in rows}
                lacking = [self._new_layout(source, reading, header)[2] for header in headers]
                if not all(lacking):
                    return reading
                found, missing = (
                    console.listing([console.excerpt(title, 30) for title in rows[0].header], 12),
                    lacking[0],
                )
                fix = f"Pass --{missing.flag}, or --columns if it has no header."
                problems.append(InputError(f'{source} has no column "{missing.column}" (it has: {found}). {fix}'))
            except InputError as error:
                problems.append(error)
        raise problems[0]

    def _new_layout(self, source: Source, reading: config.Text, header: tuple[str, ...]) -> tuple[Layout, int, Any]:
        """A column that is absent reads as empty. Also returns how many are, and the first `Missing` that is needed."""
        folded, absent = set(map(fold, header)), list[Missing]()
        if self._for_prompts and not (reading.prompt_column or reading.prompt_template):
            is_prompted = self._model.taught.form != "text" and folded.isdisjoint(
                ["messages", "conversations", "conversation"]
            )
            reading = dataclasses.replace(
                reading, prompt_column="prompt" if is_prompted or "prompt" in folded else None
            )
        while True:
            try:
                whole = [*header, *(each.column for each in absent)]
                layout = Layout(str(source), whole, reading, source.code, needs_answers=False)
                break
            except Missing as missing:
                absent.append(missing)
        needed: tuple[str, ...] = _PROMPT_FLAGS if self._for_prompts else _TEXT_FLAGS
        if self._needs_a_code and not layout.is_prompted:
            needed = ("code_column",)
        return layout, len(absent), next((each for each in absent if each.flag in needed), None)

    def _find_code(self, column: str, label: str) -> str:
        """Slips of typing make no difference, unless the model has two codes that differ by no more."""
        codes, name = self._model.codes, plain_number(clean_name(label))
        if column in codes.numbers:
            return f"{column}={next(map(spelled, numbers.readings(label).values()), name)}"
        names = {value_of(column, code): code for code in codes.rivals.get(column) or codes.prefixes}
        alike = [code for value, code in names.items() if labels.essence(value) == labels.essence(name)]
        return names.get(name) or (alike[0] if len(alike) == 1 else name)

    def _line(self, source: Source, reading: config.Text, splitter: labels.Labels, row: Row) -> Line:
        origin = f"{source}, {'row' if source.is_typed else 'line'} {row.line}"
        cells = dict(zip(titles(row), row.cells if row.stored is None else row.stored, strict=False))
        try:
            if row.error:
                raise ValueError(row.error)
            read = with_fields(row, reading)
            layout, absent, _ = self._layout(source, reading, read.header)
            width = len(read.header)
            document = layout.documents([*read.cells[:width], *[""] * (width - len(read.cells) + absent)])[0]
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{origin}, {error}.") from None
        codes = [
            self._code(column, label)
            for at, (column, cell) in enumerate(zip(reading.attributes, document.labels, strict=False))
            for label in splitter.split(at, cell, origin)
            if not numbers.is_missing(label) or label in self._model.codes.prefixes
            if label != DEFAULT_CODE or label in self._model.codes.prefixes
        ]
        return Line(origin, row, cells, document, codes, not absent)

    def __iter__(self) -> Iterator[Line]:
        """An empty line is a row only between others, and only in a sheet or a file of one column."""
        for source, reading in zip(self.sources, self._readings, strict=True):
            line_of, gaps = functools.partial(self._line, source, reading, labels.Labels(reading)), list[Row]()
            for row in read_rows(source, reading):
                is_one_cell_of_many = len(row.stored or ()) <= 1 < len(row.header) and not source.is_typed
                if row.is_blank and (not row.stored or is_one_cell_of_many):
                    gaps += [row] * (not is_one_cell_of_many)
                    continue
                yield from map(line_of, [*gaps, row])
                gaps.clear()
