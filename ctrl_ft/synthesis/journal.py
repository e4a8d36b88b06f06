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
    """Its first line says what was asked for. Each later one is a round, and a kill can lose only the last."""

    def __init__(self, path: Path, table: Path, asked: Mapping[str, Any]) -> None:
        self._path, self.rows = path, list[Row]()
        self.drawn, self.kept = collections.Counter[Condition](), collections.Counter[Condition]()
        self.rejected = collections.Counter[tuple[Condition, str]]()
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
        os.truncate(path, path.stat().st_size - len(torn))
        for draws in rounds:
            self._count([(tuple(codes), *rest) for codes, *rest in draws])

    def add(self, draws: Sequence[tuple[Condition, str | None, str | None]]) -> None:
        """Each is a condition, its text if that is kept, and its fault if it has one."""
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps(draws), file=file, flush=True)
            os.fsync(file.fileno())
        self._count(draws)

    def _count(self, draws: Sequence[tuple[Any, ...]]) -> None:
        for codes, text, fault in draws:
            self.drawn[codes] += 1
            if fault:
                self.rejected[codes, fault] += 1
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
