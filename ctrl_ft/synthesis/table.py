"""The table that `synthesize` writes. It holds the journal's rows, and one that a user has changed is left alone."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ctrl_ft.control.conditions import Labelled, value_of
from ctrl_ft.data.reading.schema import Schema
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables.cells import exact_text
from ctrl_ft.data.reading.tables.opening import read_rows
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.storage import spreadsheets
from ctrl_ft.synthesis.samples import Samples
from ctrl_ft.tables.output import Cells, Output
from ctrl_ft.tables.writing import writer
from ctrl_ft.weights.pretrained import Pretrained

_GROWTH = 1.1  # The table is written anew each time that it has grown so much, which keeps the total work linear.
# The quotes that keep a spreadsheet from taking a cell as a formula. Releases have differed in which cells get one.
_ESCAPE = re.compile(rb"'+(?=[=+\-@\t\r])")


class Table:
    """The file of synthetic rows, which has a column for the text, those of the codes, and one for the origin."""

    def __init__(self, path: Path, model: Pretrained, form: Mapping[str, Any]) -> None:
        """`form` is that of the table which the model was trained on, as far as its records tell."""
        self.path = path
        self._is_delimited = writer.format_of(path) in (".csv", ".tsv")
        self._codes = model.codes
        schema = Schema.of_model(model.history, model.codes)
        self._columns = list(model.codes.columns or form.get("code_column", schema.code_column))
        self._text_column = form.get("text_column", "text")
        self._delimiter = form.get("delimiter", ",")

    def require_unchanged(self, samples: Samples) -> None:
        """Raise unless the file holds the journal's first rows, and all those that were written to it."""
        if not self.path.exists():
            if samples.written:
                console.say(f"{self.path} is gone, so its {samples.written:,} rows are written again from its journal.")
            return
        held = self._rows_held(samples.rows)
        if held is None or held < samples.written:
            how = "has been changed" if held is None else f"lacks {samples.written - held:,} rows that it once had"
            raise InputError(
                f"{self.path} {how}, and is never overwritten. Choose another {flag('output')} for more rows."
            )

    def write(self, samples: Samples) -> None:
        """Write all of the journal's rows, in place of what is there."""
        if samples.rows:
            writer.write(self.path, self._output(samples.rows), may_replace=True)
            samples.note_written()

    def catch_up(self, samples: Samples) -> None:
        """Write the table again if the journal has many more rows by now. The user may have changed it meanwhile."""
        if len(samples.rows) > _GROWTH * samples.written:
            self.require_unchanged(samples)
            with console.silenced():
                self.write(samples)

    def _code_cell(self, row: Labelled, title: str) -> Any:
        """Return a row's value in one code column. It is a list if the column can hold several codes."""
        column = self._codes.columns.get(title)
        if column is None:
            return next(iter(row.codes), "")
        values = [value_of(title, code) for code in row.codes if code in column.codes]
        if column.most > 1:
            return json.dumps(values) if self._is_delimited else values
        return next(iter(values), "")

    def _cells(self, row: Labelled) -> Cells:
        """Return a row's cells by title. The origin comes last, unless a code column has its title and overrides it."""
        cells = {self._text_column: row.text} | {title: self._code_cell(row, title) for title in self._columns}
        origin = {spreadsheets.ORIGIN_COLUMN: spreadsheets.MARKS[spreadsheets.ORIGIN_COLUMN]}
        return origin | cells if spreadsheets.ORIGIN_COLUMN in cells else cells | origin

    def _output(self, rows: Sequence[Labelled]) -> Output:
        titles = {title: title for title in self._cells(Labelled((), ""))}
        return Output(titles, lambda: map(self._cells, rows), delimiter=self._delimiter)

    def _rows_held(self, rows: Sequence[Labelled]) -> int | None:
        """Return how many of these rows the file starts with, or None if it holds anything else."""
        expected = self._output(rows)
        return self._lines_held(expected) if writer.is_text(self.path) else self._typed_rows_held(expected)

    def _lines_held(self, expected: Output) -> int | None:
        """Return how many of the expected rows a text file holds, by its bytes, or None if it holds anything else.

        A last row that is cut short counts, since it was being written and not deleted.
        """
        content = _ESCAPE.sub(b"", self.path.read_bytes())
        position = 0
        held = 0
        for line in writer.lines(self.path, expected):
            if position >= len(content):
                break
            line = _ESCAPE.sub(b"", line)
            if not line.startswith(content[position : position + len(line)]):
                return None
            position += len(line)
            held += 1
        return held if position >= len(content) else None

    def _typed_rows_held(self, expected: Output) -> int | None:
        """Return how many of the expected rows a Parquet or xlsx file holds, or None if it holds anything else.

        Cells are compared, since these formats can spell the same table in many ways.
        """
        with console.silenced():
            held = list(read_rows(Source(self.path, None, is_table=True), config.Reading()))
        rows = iter(expected.rows())
        for row in held:
            cells = next(rows, {})
            has_the_cells = list(map(exact_text, row.stored or ())) == list(map(exact_text, cells.values()))
            if row.header != tuple(cells) or not has_the_cells:
                return None
        return len(held)
