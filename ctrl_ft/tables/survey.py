"""The first reading of a table, which checks it, and against which every later reading is checked."""

import codecs
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables.dialects import CSV_DELIMITERS
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.storage import spreadsheets
from ctrl_ft.tables.output import batches
from ctrl_ft.tables.reading import Line, Table
from ctrl_ft.tables.task import Task
from ctrl_ft.tables.writing import writer, xlsx

BATCH_ROWS = 128  # The most work that an interruption loses.


def _what_the_model_reads(line: Line) -> bytes:
    return ascii((line.document.text, line.document.prompt, line.codes)).encode()


def _checksum(batch: Sequence[Line]) -> bytes:
    """Return a hash of some rows. Objects in memory may print differently each time, so only their keys count."""
    digest = hashlib.sha256()
    for line in batch:
        digest.update(_what_the_model_reads(line))
        digest.update(ascii(line.cells if line.source.is_file else line.titles).encode())
    return digest.digest()


def _has_a_bom(source: Source) -> bool:
    if not source.is_file:
        return False
    with source.path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


class Survey:
    """A table that has been read once, and found fit for its task and its output."""

    def __init__(self, table: Table, task: Task, output: Path | None, split: str | None) -> None:
        self.sources = table.sources
        self.rows = 0
        self.titles: dict[str, str] = {}
        self.has_bom = any(map(_has_a_bom, table.sources))
        self._table = table
        self._checksums: list[bytes] = []
        self._delimiters: set[str] = set()
        self._was_escaped = False
        is_for_a_sheet = output is not None and writer.format_of(output) == ".xlsx"
        digest = hashlib.sha256()
        for batch in batches(table, BATCH_ROWS):
            self._checksums.append(_checksum(batch))
            for line in batch:
                task.check(line)
                self._count(line)
                digest.update(_what_the_model_reads(line))
                if is_for_a_sheet:
                    xlsx.require_room(self.rows, [*line.cells.values(), *task.added])
        self.digest = digest.hexdigest()  # Of all that the added cells depend on.

        if not self.rows:
            raise InputError(f"The table has no rows. Check {flag('split' if split else 'input')}.")
        if taken := [title for title in task.added if title in self.titles]:
            raise InputError(f'The table already has a column "{taken[0]}", which would be lost. Rename it.')

    def _count(self, line: Line) -> None:
        self.rows += 1
        self.titles |= line.titles
        self._delimiters.add(line.row.delimiter)
        self._was_escaped |= line.row.was_escaped

    @property
    def delimiter(self) -> str:
        """The delimiter for an output in CSV: the input's own, if that is a usual one."""
        return min(self._delimiters & CSV_DELIMITERS, default=",")

    @property
    def is_unescaped_csv(self) -> bool:
        """Whether all the input is CSV or TSV whose cells the reader has left as they are."""
        return "" not in self._delimiters and not self._was_escaped and spreadsheets.ESCAPED_COLUMN not in self.titles

    def batches(self) -> Iterator[list[Line]]:
        """Read the table again, and raise in place of the first batch that is not what it was."""
        again = batches(self._table, BATCH_ROWS)
        for expected in [*self._checksums, _checksum([])]:
            with console.silenced():
                batch = next(again, [])
            if _checksum(batch) != expected:
                names = console.listing(list(map(str, self.sources)), 4)
                raise InputError(
                    f"{names} has changed while this command ran, so its rows no longer match their results. "
                    f"Put it back as it was to go on, or start again with another {flag('output')}."
                )
            if batch:
                yield batch

    def lines(self) -> Iterator[Line]:
        """Read the table again, row by row, and raise if it has changed."""
        return itertools.chain.from_iterable(self.batches())
