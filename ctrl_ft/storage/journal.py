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
from ctrl_ft.messages.flags import flag
from ctrl_ft.storage import files, formats

_NOTHING: Mapping[str, Any] = {}


def seed_for(given: int | None) -> int:
    """Return the given seed, or a random one."""
    return secrets.randbelow(2**31) if given is None else given


def require_absent(output: Path) -> None:
    """Raise if something is at the path of an output file."""
    if output.exists():
        raise InputError(f"{output} already exists, and is never overwritten. Choose another {flag('output')}.")


class Journal:
    """A file whose first line says what was asked for, and in which each later line is an entry.

    A seed that is None is chosen once. `assumed` has the options that an earlier release's journal may lack.
    """

    def __init__(self, output: Path, asked: Mapping[str, Any], assumed: Mapping[str, Any] = _NOTHING) -> None:
        self.path = output.with_name(f"{output.name}.journal")
        self._output = output
        if not self.path.exists():
            require_absent(output)
            self._header = {**asked, "seed": seed_for(asked["seed"])}
            self.replace([])
        with self.path.open("r+b") as file:
            file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))  # A kill can cut the last short.
        self._header = {**assumed, **formats.JOURNAL.migrated(next(self._lines(), {}), self.path)}
        self.seed: int = self._header["seed"]
        self._require_the_same({**asked, "seed": self.seed if asked["seed"] is None else asked["seed"]})

    def _require_the_same(self, asked: Mapping[str, Any]) -> None:
        """Raise unless the journal was begun with these options."""
        now = json.loads(json.dumps(asked))
        changed = [name for name in now if now[name] != self._header.get(name)]
        if not changed:
            return
        if self._header.keys().isdisjoint(changed):
            flags = " and ".join(flag(name) for name in changed)
            raise InputError(
                f"{self._output} was begun by an earlier release, which did not record {flags}, so its rows could "
                f"differ from the rest. Finish it with that release, or delete {self.path} to start again."
            )
        flags = " and ".join(flag(name) for name in changed if name in self._header)
        raise InputError(
            f"{self._output} was begun with another {flags}, as {self.path} tells. "
            f"Go back to that to go on with it, or choose another {flag('output')}."
        )

    def _lines(self) -> Iterator[Any]:
        with self.path.open("rb") as file:
            try:
                yield from map(json.loads, file)
            except ValueError:
                problem = f"{self.path} is damaged, so {self._output} cannot go on."
                raise InputError(f"{problem} Choose another {flag('output')}.") from None

    def __iter__(self) -> Iterator[Any]:
        lines = self._lines()
        next(lines)
        return lines

    def append(self, entry: object) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            print(json.dumps(entry), file=file, flush=True)
            os.fsync(file.fileno())

    def replace(self, entries: Iterable[object]) -> None:
        lines = formats.JOURNAL.stamped(self._header), *entries
        files.write_text(self.path, "".join(json.dumps(line) + "\n" for line in lines))


@contextlib.contextmanager
def opened(output: Path, asked: Mapping[str, Any], assumed: Mapping[str, Any] = _NOTHING) -> Iterator[Journal]:
    """Yield the journal of an output file, and keep other processes from it meanwhile."""
    lock = output.with_name(f".{output.name}.lock")
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(lock, timeout=0):
            yield Journal(output, asked, assumed)
            lock.unlink()
    except filelock.Timeout:
        raise InputError(f"Another process is writing {output}. Stop it, or choose another {flag('output')}.") from None
