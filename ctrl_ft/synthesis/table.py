"""The table that `synthesize` writes. It holds the journal's rows, and one that a user has changed is left alone."""

import csv
import io
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ctrl_ft.control.conditions import value_of
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError, needs_extra
from ctrl_ft.storage import files, spreadsheets
from ctrl_ft.synthesis.journal import Journal, Row
from ctrl_ft.weights.pretrained import Pretrained

_ORIGIN = {spreadsheets.ORIGIN_COLUMN: "model"}


class Table:
    def __init__(self, path: Path, model: Pretrained) -> None:
        self.path, self._kind, self._codes = path, path.suffix.lower(), model.codes
        if self._kind not in (".jsonl", ".csv", ".parquet"):
            raise InputError(f"--output must end in .jsonl, .csv or .parquet, and {path} does not.")
        if self._kind == ".parquet":
            needs_extra("pyarrow", "tables", "Writing Parquet")
        stored = model.history.get("settings", {}).get("code_column", "code")
        self._columns = list(model.codes.columns) or ([stored] if isinstance(stored, str) else stored)

    def _cells(self, row: Row) -> dict[str, Any]:
        cells: dict[str, Any] = {"text": row.text}
        for name in self._columns:
            column = self._codes.columns.get(name)
            values = [value_of(name, code) for code in row.codes if code in column.codes] if column else list(row.codes)
            cells[name] = values if column and column.most > 1 else next(iter(values), "")
        return _ORIGIN | cells if _ORIGIN.keys() & cells else cells | _ORIGIN

    def _lines(
        self, rows: Sequence[Row], start: int = 0, escape: Callable[[str], str] = spreadsheets.as_text
    ) -> list[bytes]:
        """One for each row from `start` on. A CSV file's header is part of its first."""
        lines = []
        for number, record in enumerate(map(self._cells, rows[start:]), start):
            text = io.StringIO()
            if self._kind == ".jsonl":
                print(json.dumps(record, ensure_ascii=False), file=text)
            else:
                cells = [json.dumps(cell) if isinstance(cell, list) else cell for cell in record.values()]
                csv.writer(text).writerows(map(escape, line) for line in ([cells] if number else [record, cells]))
            lines.append(text.getvalue().encode())
        return lines

    def _rows_held(self, journal: Journal) -> int | None:
        """How many of the journal's rows the file has, or None if it holds anything else."""
        if self._kind == ".parquet":
            import pyarrow.parquet

            try:
                held = pyarrow.parquet.read_table(self.path).to_pylist()
            except (pyarrow.ArrowException, OSError):
                raise InputError(
                    f"{self.path} is damaged, or is not Parquet. Move it, and the same command writes it again."
                ) from None
            return len(held) if held == list(map(self._cells, journal.rows[: len(held)])) else None
        content = self.path.read_bytes()
        for lines in (self._lines(journal.rows), self._lines(journal.rows, escape=str)):  # Version 1 escaped nothing.
            if b"".join(lines).startswith(content):
                begun, size = 0, len(content)
                while size > 0:  # A row that is cut short was being written, and was not deleted.
                    begun, size = begun + 1, size - len(lines[begun])
                return begun
        return None

    def require_unchanged(self, journal: Journal) -> None:
        if not self.path.exists():
            if journal.written:
                console.say(f"{self.path} is gone, so its {journal.written:,} rows are written again from its journal.")
            return
        held = self._rows_held(journal)
        if held is None or held < journal.written:
            how = "has been changed" if held is None else f"lacks {journal.written - held:,} rows that it once had"
            raise InputError(f"{self.path} {how}, and is never overwritten. Choose another --output for more rows.")
        if held < len(journal.rows) and self._kind != ".parquet":
            console.say(
                f"{self.path} lacks the last {len(journal.rows) - held:,} rows of its journal, which are added."
            )

    def write(self, journal: Journal) -> None:
        """All the rows, in place of what is there."""
        if not journal.rows:
            return
        with files.replacing(self.path) as temporary:
            if self._kind == ".parquet":
                import pyarrow.parquet

                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(map(self._cells, journal.rows))), temporary)
            else:
                temporary.write_bytes(b"".join(self._lines(journal.rows)))
        journal.note_written()

    def append(self, journal: Journal) -> None:
        """The rows that it lacks. Parquet cannot be appended to, and waits for `write`."""
        if self._kind != ".parquet" and (lines := self._lines(journal.rows, journal.written)):
            with self.path.open("ab") as file:
                file.writelines(lines)
                file.flush()
                os.fsync(file.fileno())
            journal.note_written()
