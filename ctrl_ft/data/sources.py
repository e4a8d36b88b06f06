"""From `--input` values to the files that they name."""

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage.text import STDIN

_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson")


@dataclass(frozen=True)
class Source:
    path: Path
    code: str | None  # None where the table's own column gives it.
    is_table: bool
    named: bool = True  # False if it was found in a folder or by a glob.

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.is_file() else 0


def _looks_like_table(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(_TABLE_SUFFIXES)


def _matches(pattern: str) -> list[Path]:
    pattern = os.path.expanduser(pattern)  # The shell leaves a ~ after "CODE=" alone.
    if pattern == STDIN or os.path.exists(pattern):
        return [Path(pattern)]
    return sorted(map(Path, glob.glob(pattern, recursive=True)))


def _split(value: str) -> tuple[str | None, str]:
    """Both a code and a path may hold "=", so take the split whose path exists."""
    signs = [sign.start() for sign in re.finditer(r"(?<!\\)=", value)]
    if not signs or _matches(value):
        return None, value
    at = next((at for at in signs if _matches(value[at + 1 :])), signs[0])
    return value[:at].replace(r"\=", "="), value[at + 1 :]


def _walk(folder: Path, hidden: list[Path]) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or (path.is_dir() and path.is_symlink()) or not (path.is_dir() or path.is_file()):
            hidden.append(path)
        elif path.is_dir():
            yield from _walk(path, hidden)
        else:
            yield path


def list_skipped(why: str, paths: Sequence[Path]) -> None:
    if paths:
        more = f" and {len(paths) - 20} more" if len(paths) > 20 else ""
        console.say(f"Skipped ({why}): {', '.join(map(str, paths[:20]))}{more}")


def find(values: Sequence[str]) -> list[Source]:
    sources: list[Source] = []
    hidden: list[Path] = []
    for value in values:
        code, pattern = _split(value)
        matches = _matches(pattern)
        if not matches:
            raise InputError(f"--input {value}: {pattern or 'the path'} does not exist. Check the path.")
        if code is not None and not code.strip():
            raise InputError(f"--input {value} has no code before the =. Write CODE={pattern}.")
        named = matches == [Path(pattern).expanduser()] and not matches[0].is_dir()
        paths = list(
            dict.fromkeys(p for match in matches for p in (_walk(match, hidden) if match.is_dir() else [match]))
        )
        if code is None and not named:
            list_skipped("not tables", [path for path in paths if not _looks_like_table(path)])
            paths = list(filter(_looks_like_table, paths))
        if not paths:
            what = "files" if code else f"tables. For plain text, give it a code: --input CODE={pattern}"
            raise InputError(f"--input {value} holds no {what}.")
        if named and paths[0].is_file() and not paths[0].stat().st_size:
            raise InputError(f"{paths[0]} is empty. Put text in it, or leave it out.")
        sources += [Source(path, code, code is None or (named and _looks_like_table(path)), named) for path in paths]
    list_skipped("hidden, or links to folders", hidden)
    return sources


def signature(sources: Sequence[Source]) -> str:
    """Notices changed input without reading it all: the size of each file, and up to a megabyte of either end."""
    digest = hashlib.sha256()
    for source in sources:
        digest.update(repr((source.code, source.size)).encode())
        if source.path.is_file() and os.access(source.path, os.R_OK):
            with source.path.open("rb") as file:
                digest.update(file.read(1 << 20))
                file.seek(max(file.tell(), source.size - (1 << 20)))
                digest.update(file.read())
    return digest.hexdigest()[:16]
