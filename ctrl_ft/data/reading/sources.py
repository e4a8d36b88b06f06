"""From `--input` values to the files that they name."""

import functools
import glob
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.settings.inputs import InMemory
from ctrl_ft.storage import formats
from ctrl_ft.storage.text import STDIN

SPLITS = "train", "validation", "valid", "val", "dev", "test"
_TYPED = ".parquet", ".xlsx"
_TABLE_SUFFIXES = ".csv", ".tsv", ".json", ".jsonl", ".ndjson", *_TYPED


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True, eq=False)
class Source:
    path: Path
    code: str | None  # None where the table's own column gives it.
    is_table: bool | None  # None if it is one only should it have a column of text.
    named: bool = True  # False if it was found in a folder or by a glob.
    rows: Iterable[Any] | None = None  # Of a table in memory, whose path is only a name.

    def __str__(self) -> str:
        return str(self.path)

    @property
    def is_file(self) -> bool:
        """Whether it can be read twice."""
        return self.rows is None and str(self.path) != STDIN and self.path.is_file()

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.is_file else 0

    @property
    def is_typed(self) -> bool:
        return self.rows is not None or suffix_of(self.path) in _TYPED

    @property
    def may_lack_header(self) -> bool:
        return self.rows is None and suffix_of(self.path) not in (".json", ".jsonl", ".ndjson", ".parquet")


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


def _is_ours(folder: Path) -> bool:
    """Whether it is a run, records, or a model. A user's own files may have the same names."""
    marks = (folder / kind.file for kind in (formats.RUN, formats.RECORDS, formats.MODEL))
    return any(mark.is_file() and b'{\n "format_version": ' in mark.read_bytes()[:24] for mark in marks)


def list_skipped(why: str, paths: Sequence[Path]) -> None:
    if paths:
        more = f" and {len(paths) - 20} more" if len(paths) > 20 else ""
        console.say(f"Skipped ({why}): {', '.join(map(str, paths[:20]))}{more}")


def _expanded(value: str, pattern: str, hidden: list[Path]) -> list[Path]:
    matches = _matches(pattern)
    if not matches:
        hint = " From Python, pass texts as api.Texts([...])." if " " in pattern and "/" not in pattern else ""
        what = console.excerpt(pattern, 200) or "the path"
        raise InputError(f"--input {console.excerpt(value, 200)}: {what} does not exist. Check the path.{hint}")
    return list(dict.fromkeys(p for match in matches for p in (_walk(match, hidden) if match.is_dir() else [match])))


def _splits_in(path: Path, root: Path) -> set[str]:
    """The folders that it lies in under `root`, and the words of a table's name. Any of them may name a split."""
    *folders, name = str(path.relative_to(root)).lower().split(os.sep)
    return {*folders, *(re.split(r"[\W_]+", name) if suffix_of(path) in _TABLE_SUFFIXES else ())}


def _of_the_split(value: str, paths: list[Path], split: str | None) -> list[Path]:
    """A data set often has a file or a folder for each split, and its test text must not be learned."""
    root = Path(os.path.commonpath(paths))
    found = sorted(
        {name for path in paths for name in _splits_in(path, root)} & {*SPLITS, (split or "").lower()} - {""}
    )
    if split and split.lower() in found:
        return [path for path in paths if split.lower() in _splits_in(path, root)]
    if len(found) > 1 and (split or ("train" in found and {"test", "validation", "val", "valid"}.intersection(found))):
        raise InputError(f"--input {value} has the splits {', '.join(found)}. Pass --split train, or name the files.")
    return paths


def _by_folder(paths: list[Path]) -> list[Source]:
    """Texts in a folder for each code. It is empty unless there are several such folders."""
    root = Path(os.path.commonpath(paths))
    inside = {path: path.relative_to(root).parts[0] for path in paths if path.parent != root and path != root}
    if len(set(inside.values())) < 2:
        return []
    list_skipped("in no code's folder", [path for path in paths if path not in inside])
    return [Source(path, code, False, named=False) for path, code in inside.items()]


def _of_value(value: str, settings: config.Text, hidden: list[Path]) -> list[Source]:
    code, pattern = _split(value)
    paths = _expanded(value, pattern, hidden)
    if code is not None and not code.strip():
        raise InputError(f"--input {value} has no code before the =. Write CODE={pattern}.")
    flags = settings.columns, settings.template, settings.prompt_template, settings.prompt_column
    names_columns = any(flags) or settings.text_column != config.Text.text_column
    if paths == [Path(os.path.expanduser(pattern))]:
        source = Source(
            paths[0], code, code is None or suffix_of(paths[0]) in _TABLE_SUFFIXES or bool(settings.columns)
        )
        if source.is_file and not source.size:
            raise InputError(f"{source} is empty. Put text in it, or leave it out.")
        return [source]

    is_ours = functools.cache(_is_ours)
    ours = {folder for path in paths for folder in path.parents[: len(path.parts) - 1] if is_ours(folder)}
    ours = {folder for folder in ours if not Path(os.path.expanduser(pattern)).is_relative_to(folder)}
    hidden += sorted(folder for folder in ours if ours.isdisjoint(folder.parents))
    paths = [path for path in paths if ours.isdisjoint(path.parents)]
    # Beside Parquet files, a data set has JSON ones that only describe it.
    parquet = [path for path in paths if suffix_of(path) == ".parquet"]
    tables = parquet or [path for path in paths if suffix_of(path) in _TABLE_SUFFIXES]
    tables = tables or (paths if settings.columns else [])
    if code is None and not tables and paths and (texts := _by_folder(_of_the_split(value, paths, settings.split))):
        return texts
    is_table: bool | None = code is None or bool(parquet) or (names_columns and bool(tables))
    if is_table:
        list_skipped("not tables", sorted(set(paths) - set(tables)))
        paths = tables and _of_the_split(value, tables, settings.split)
    elif tables == paths:
        is_table = None
    if paths and settings.split and not is_table:
        paths = _of_the_split(value, paths, settings.split)
    if not paths:
        what = "files" if code else f"tables. For plain text, give it a code: --input CODE={pattern}"
        raise InputError(f"--input {value} holds no {what}.")
    return [Source(path, code, is_table, named=False) for path in paths]


def find(values: Sequence[str | InMemory], settings: config.Text) -> list[Source]:
    sources: list[Source] = []
    hidden: list[Path] = []
    for value in values:
        if isinstance(value, InMemory):
            sources.append(Source(Path("the table in memory"), value.code, True, rows=value.rows))
        else:
            sources += _of_value(value, settings, hidden)
    list_skipped("hidden, links to folders, or made by ctrl-ft", hidden)
    return sources


def signature(sources: Sequence[Source]) -> str | None:
    """Of the files' bytes. None if something can be read only once."""
    digest = hashlib.sha256()
    for source in sources:
        if not source.is_file or not os.access(source.path, os.R_OK):
            return None
        digest.update(repr((source.code, source.size)).encode())
        with source.path.open("rb") as file:
            digest.update(suffix_of(source.path).encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
