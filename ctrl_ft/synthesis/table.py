"""The table that `synthesize` writes. It holds the journal's rows, and one that a user has changed is left alone."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ctrl_ft.control.conditions import Labelled, value_of
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import files, spreadsheets
from ctrl_ft.synthesis.draws import Draws
from ctrl_ft.tables import writing
from ctrl_ft.weights.pretrained import Pretrained

_ORIGIN = {spreadsheets.ORIGIN_COLUMN: "model"}


class Table:
    def __init__(self, path: Path, model: Pretrained) -> None:
        self.path, self._kind, self._codes = path, writing.kind_of(path), model.codes
        stored = model.history.get("settings", {}).get("code_column", "code")
        self._columns = list(model.codes.columns) or ([stored] if isinstance(stored, str) else stored)

    def cells(self, row: Labelled) -> dict[str, Any]:
        cells: dict[str, Any] = {"text": row.text}
        for name in self._columns:
            column = self._codes.columns.get(name)
            values = [value_of(name, code) for code in row.codes if code in column.codes] if column else list(row.codes)
            cells[name] = values if column and column.most > 1 else next(iter(values), "")
        return _ORIGIN | cells if _ORIGIN.keys() & cells else cells | _ORIGIN

    def _lines(
        self, rows: Sequence[Labelled], start: int = 0, escape: Callable[[str], str] = spreadsheets.as_text
    ) -> list[bytes]:
        """One for each row from `start` on. A CSV file's header is part of its first."""
        records = list(map(self.cells, rows[start:]))
        if self._kind == ".jsonl":
            return list(map(writing.json_line, records))

        def line(cells: Iterable[Any]) -> bytes:
            texts = (json.dumps(cell) if isinstance(cell, list) else cell for cell in cells)
            return writing.delimited_line(map(escape, texts), "\t" if self._kind == ".tsv" else ",")

        return [line(record) * (not number) + line(record.values()) for number, record in enumerate(records, start)]

    def _rows_held(self, draws: Draws) -> int | None:
        """How many of the journal's rows the file has, or None if it holds anything else."""
        if self._kind == ".parquet":
            import pyarrow.parquet

            try:
                held = pyarrow.parquet.read_table(self.path).to_pylist()
            except (pyarrow.ArrowException, OSError):
                raise InputError(
                    f"{self.path} is damaged, or is not Parquet. Move it, and the same command writes it again."
                ) from None
            return len(held) if held == list(map(self.cells, draws.rows[: len(held)])) else None
        content = self.path.read_bytes()
        for lines in (self._lines(draws.rows), self._lines(draws.rows, escape=str)):  # Version 1 escaped nothing.
            if b"".join(lines).startswith(content):
                begun, size = 0, len(content)
                while size > 0:  # A row that is cut short was being written, and was not deleted.
                    begun, size = begun + 1, size - len(lines[begun])
                return begun
        return None

    def require_unchanged(self, draws: Draws) -> None:
        if not self.path.exists():
            if draws.written:
                console.say(f"{self.path} is gone, so its {draws.written:,} rows are written again from its journal.")
            return
        held = self._rows_held(draws)
        if held is None or held < draws.written:
            how = "has been changed" if held is None else f"lacks {draws.written - held:,} rows that it once had"
            raise InputError(f"{self.path} {how}, and is never overwritten. Choose another --output for more rows.")
        if held < len(draws.rows) and self._kind != ".parquet":
            console.say(f"{self.path} lacks the last {len(draws.rows) - held:,} rows of its journal, which are added.")

    def write(self, draws: Draws) -> None:
        """All the rows, in place of what is there."""
        if not draws.rows:
            return
        with files.replacing(self.path) as temporary:
            if self._kind == ".parquet":
                rows = list(map(self.cells, draws.rows))
                writing.write_parquet(temporary, writing.arrow_tables(rows.copy, list(rows[0]), {}))
            else:
                temporary.write_bytes(b"".join(self._lines(draws.rows)))
        draws.note_written()

    def append(self, draws: Draws) -> None:
        """The rows that it lacks. Parquet cannot be appended to, and waits for `write`."""
        if self._kind != ".parquet" and (lines := self._lines(draws.rows, draws.written)):
            with self.path.open("ab") as file:
                file.writelines(lines)
                file.flush()
                os.fsync(file.fileno())
            draws.note_written()
