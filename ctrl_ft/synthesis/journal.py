"""What has been drawn and kept so far, round by round, in a file beside the table."""

import collections
import contextlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from ctrl_ft.control.conditions import Condition
from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import files, formats


class Row(NamedTuple):
    codes: Condition
    text: str


class Journal:
    """Its first line says what was asked for. Each later one is a round, or the number of rows that the table has."""

    def __init__(self, path: Path, table: Path, asked: Mapping[str, Any]) -> None:
        self._path = path
        self._clear()
        if not path.exists():
            if table.exists():
                raise InputError(f"{table} already exists, and is never overwritten. Choose another --output.")
            seed = secrets.randbelow(2**31) if asked["seed"] is None else asked["seed"]
            files.write_text(path, json.dumps(formats.JOURNAL.stamped({**asked, "seed": seed})) + "\n")
        *lines, torn = path.read_bytes().split(b"\n")
        try:
            header, *rounds = map(json.loads, lines)
        except ValueError:
            raise InputError(f"{path} is damaged, so {table} cannot go on. Choose another --output.") from None
        was = formats.JOURNAL.migrated(header, path)
        self.seed: int = was["seed"]
        now = json.loads(json.dumps({**asked, "seed": self.seed if asked["seed"] is None else asked["seed"]}))
        if changes := [f"--{name}" for name in now if now[name] != was.get(name)]:
            raise InputError(
                f"{table} was begun with another {' and '.join(changes)}, as {path} tells. "
                "Go back to that to go on with it, or choose another --output."
            )
        if torn or header != formats.JOURNAL.stamped(was):
            files.write_text(path, "".join(json.dumps(line) + "\n" for line in (formats.JOURNAL.stamped(was), *rounds)))
        self._header, self._rounds = was, [entry for entry in rounds if isinstance(entry, list)]
        for draws in self._rounds:
            self._count(draws)
        self.written = max((entry for entry in rounds if isinstance(entry, int)), default=0)

    def _clear(self) -> None:
        self.rows, self.written = list[Row](), 0
        self.drawn, self.kept = collections.Counter[Condition](), collections.Counter[Condition]()
        self.rejected = collections.Counter[tuple[Condition, str]]()

    def _append(self, entry: object) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps(entry), file=file, flush=True)
            os.fsync(file.fileno())

    def note_written(self) -> None:
        if self.written != len(self.rows):
            self._append(len(self.rows))
            self.written = len(self.rows)

    def reject(self, rejections: Mapping[str, str]) -> None:
        """Take back the rows that have these texts. Call it before any new round."""
        self._rounds = [
            [
                (codes, None, rejections[text]) if text in rejections else (codes, text, rejection)
                for codes, text, rejection in draws
            ]
            for draws in self._rounds
        ]
        lines = [formats.JOURNAL.stamped(self._header), *self._rounds]
        files.write_text(self._path, "".join(json.dumps(line) + "\n" for line in lines))
        self._clear()
        for draws in self._rounds:
            self._count(draws)

    def add(self, draws: Sequence[tuple[Condition, str | None, str | None]]) -> None:
        """Each is a condition, its text if that is kept, and its rejection if it has one."""
        self._append(draws)
        self._count(draws)

    def _count(self, draws: Sequence[tuple[Any, ...]]) -> None:
        for listed, text, rejection in draws:
            codes = tuple(listed)
            self.drawn[codes] += 1
            if rejection:
                self.rejected[codes, rejection] += 1
            if text:
                self.kept[codes] += 1
                self.rows.append(Row(codes, text))


@contextlib.contextmanager
def opened(table: Path, asked: Mapping[str, Any]) -> Iterator[Journal]:
    table.parent.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(table.with_name(f".{table.name}.lock"), timeout=0):
            yield Journal(table.with_name(f"{table.name}.journal"), table, asked)
    except filelock.Timeout:
        raise InputError(f"Another process is writing {table}. Stop it, or choose another --output.") from None
