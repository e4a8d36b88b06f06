"""The table that `synthesize` writes. It only ever grows."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ctrl_ft.control.conditions import value_of
from ctrl_ft.messages.errors import InputError, needs_extra
from ctrl_ft.storage import files
from ctrl_ft.synthesis.journal import Row
from ctrl_ft.weights.pretrained import Pretrained

_ORIGIN = {"labelled_by": "model"}


class Table:
    def __init__(self, path: Path, model: Pretrained) -> None:
        self.path, self._kind, self._codes = path, path.suffix.lower(), model.codes
        if self._kind not in (".jsonl", ".csv", ".parquet"):
            raise InputError(f"--output must end in .jsonl, .csv or .parquet, and {path} does not.")
        if self._kind == ".parquet":
            needs_extra("pyarrow", "tables", "Writing Parquet")
        stored = model.history.get("settings", {}).get("code_column", "code")
        self._columns = list(model.codes.columns) or ([stored] if isinstance(stored, str) else stored)
        self._written: int | None = None

    def _cells(self, row: Row) -> dict[str, Any]:
        cells: dict[str, Any] = {"text": row.text}
        for name in self._columns:
            column = self._codes.columns.get(name)
            own = [value_of(name, code) for code in row.codes if code in column.codes] if column else list(row.codes)
            cells[name] = own if column and column.most > 1 else next(iter(own), "")
        return _ORIGIN | cells if _ORIGIN.keys() & cells else cells | _ORIGIN

    def _rendered(self, rows: Sequence[Row], start: int) -> bytes:
        records = list(map(self._cells, rows[start:]))
        if self._kind == ".jsonl":
            return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerows(records[:1] if not start else [])
        writer.writerows([json.dumps(c) if isinstance(c, list) else c for c in record.values()] for record in records)
        return text.getvalue().encode()

    def _changed(self) -> InputError:
        return InputError(
            f"{self.path} has been changed, and is never overwritten. Move it, or choose another --output."
        )

    def catch_up(self, rows: Sequence[Row]) -> None:
        """Append those that the file lacks. Parquet cannot be appended to, and waits for `finish`."""
        if self._kind == ".parquet":
            return
        new = self._rendered(rows, self._written or 0)
        if self._written is None and self.path.exists():
            if not new.startswith(old := self.path.read_bytes()):
                raise self._changed()
            new = new[len(old) :]
        if new:
            with self.path.open("ab") as file:
                file.write(new)
        self._written = len(rows)

    def finish(self, rows: Sequence[Row]) -> None:
        if self._kind == ".parquet" and rows:
            import pyarrow.parquet

            records = list(map(self._cells, rows))
            old = pyarrow.parquet.read_table(self.path).to_pylist() if self.path.exists() else []
            if old != records[: len(old)]:
                raise self._changed()
            with files.replacing(self.path) as temporary:
                pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), temporary)
