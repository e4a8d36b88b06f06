"""The work that has gone into a file so far, kept beside it, so that an interrupted command goes on from there."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import files, formats


def seed_for(given: int | None) -> int:
    return secrets.randbelow(2**31) if given is None else given


class Journal:
    """Its first line says what was asked for, and each later one is an entry. A seed that is None is drawn once."""

    def __init__(self, output: Path, asked: Mapping[str, Any]) -> None:
        self.path, self._output = output.with_name(f"{output.name}.journal"), output
        if not self.path.exists():
            if output.exists():
                raise InputError(f"{output} already exists, and is never overwritten. Choose another --output.")
            self._header = {**asked, "seed": seed_for(asked["seed"])}
            self.replace([])
        with self.path.open("r+b") as file:
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))  # A kill can cut the last short.
        self._header = formats.JOURNAL.migrated(next(self._lines(), {}), self.path)
        self.seed: int = self._header["seed"]
        now = json.loads(json.dumps({**asked, "seed": self.seed if asked["seed"] is None else asked["seed"]}))
        if changes := [f"--{name}" for name in now if now[name] != self._header.get(name)]:
            raise InputError(
                f"{output} was begun with another {' and '.join(changes)}, as {self.path} tells. "
                "Go back to that to go on with it, or choose another --output."
            )

    def _lines(self) -> Iterator[Any]:
        with self.path.open("rb") as file:
            try:
                yield from map(json.loads, file)
            except ValueError:
                problem = f"{self.path} is damaged, so {self._output} cannot go on."
                raise InputError(f"{problem} Choose another --output.") from None

    def __iter__(self) -> Iterator[Any]:
        next(lines := self._lines())
        return lines

    def append(self, entry: object) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            print(json.dumps(entry), file=file, flush=True)
            os.fsync(file.fileno())

    def replace(self, entries: Iterable[object]) -> None:
        lines = formats.JOURNAL.stamped(self._header), *entries
        files.write_text(self.path, "".join(json.dumps(line) + "\n" for line in lines))


@contextlib.contextmanager
def opened(output: Path, asked: Mapping[str, Any]) -> Iterator[Journal]:
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(lock := output.with_name(f".{output.name}.lock"), timeout=0):
            yield Journal(output, asked)
            lock.unlink()
    except filelock.Timeout:
        raise InputError(f"Another process is writing {output}. Stop it, or choose another --output.") from None
