"""From `--input` values to the files that they name."""

import dataclasses
import functools
import glob
import hashlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ctrl_ft.data.reading.schema import Schema
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.settings.inputs import InMemory
from ctrl_ft.storage import formats
from ctrl_ft.storage.text import STDIN

_HELD_OUT_SPLITS = "validation", "valid", "val", "test"
SPLITS = "train", "dev", *_HELD_OUT_SPLITS
_TYPED_SUFFIXES = ".parquet", ".xlsx"
_JSON_SUFFIXES = ".json", ".jsonl", ".ndjson"
_TABLE_SUFFIXES = ".csv", ".tsv", *_JSON_SUFFIXES, *_TYPED_SUFFIXES
_OPENING_OF_OUR_FILES = b'{\n "format_version": '
_LISTED = 20  # Skipped files. Any more are only counted.


def _suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@dataclass(frozen=True, eq=False)
class Source:
    """A file or a table in memory, and how to read it."""

    path: Path
    code: str | None  # None where the table's own column gives it.
    is_table: bool | None  # None if it is one only should it have a column of text.
    named: bool = True  # False if it was found in a folder or by a glob.
    rows: Iterable[Any] | None = None  # Of a table in memory, whose path is only a name.
    schema: Schema = field(default_factory=Schema)
    name: str = ""  # For messages, where the path is only that of a copy.

    def __str__(self) -> str:
        return self.name or str(self.path)

    @functools.cached_property
    def suffix(self) -> str:
        """The suffix that tells its format, in lower case and without any .gz."""
        return _suffix_of(self.path)

    @property
    def is_file(self) -> bool:
        """Whether it is a regular file, which can be read twice."""
        return self.rows is None and str(self.path) != STDIN and self.path.is_file()

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.is_file else 0

    @property
    def is_typed(self) -> bool:
        return self.rows is not None or self.suffix in _TYPED_SUFFIXES

    @property
    def may_lack_header(self) -> bool:
        return self.rows is None and self.suffix not in (*_JSON_SUFFIXES, ".parquet")


def rereadable(source: Source, folder: Path) -> Source:
    """Return a source that can be read many times. A pipe is copied into `folder`, and an iterator into a list."""
    if source.rows is not None:
        return source if isinstance(source.rows, Sized) else dataclasses.replace(source, rows=list(source.rows))
    if source.is_file:
        return source
    is_stdin = str(source.path) == STDIN
    with tempfile.NamedTemporaryFile(suffix=source.suffix, dir=folder, delete=False) as copy:
        if is_stdin:
            shutil.copyfileobj(sys.stdin.buffer, copy)
        else:
            with source.path.open("rb") as pipe:
                shutil.copyfileobj(pipe, copy)
    return dataclasses.replace(source, path=Path(copy.name), name="standard input" if is_stdin else str(source))


def _matches(pattern: str) -> list[Path]:
    """Return the paths that a path or a glob names."""
    pattern = os.path.expanduser(pattern)  # The shell leaves a ~ after "CODE=" alone.
    if pattern == STDIN or os.path.exists(pattern):
        return [Path(pattern)]
    return sorted(map(Path, glob.glob(pattern, recursive=True)))


def _code_and_pattern(value: str) -> tuple[str | None, str]:
    """Split CODE=PATH. Both a code and a path may hold "=", so take the split whose path exists."""
    signs = [sign.start() for sign in re.finditer(r"(?<!\\)=", value)]
    if not signs or _matches(value):
        return None, value
    sign = next((sign for sign in signs if _matches(value[sign + 1 :])), signs[0])
    return value[:sign].replace(r"\=", "="), value[sign + 1 :]


def _walk(folder: Path, hidden: list[Path]) -> Iterator[Path]:
    """Yield the files under a folder, and add to `hidden` what is passed over."""
    for path in sorted(folder.iterdir()):
        is_a_real_folder = path.is_dir() and not path.is_symlink()
        if path.name.startswith(".") or not (is_a_real_folder or path.is_file()):
            hidden.append(path)
        elif is_a_real_folder:
            yield from _walk(path, hidden)
        else:
            yield path


def _expanded(value: str, pattern: str, hidden: list[Path]) -> list[Path]:
    """Return every file that a path or a glob names, with those in its folders."""
    matches = _matches(pattern)
    if not matches:
        hint = " From Python, pass texts as api.Texts([...])." if " " in pattern and "/" not in pattern else ""
        what = console.excerpt(pattern, 200) or "the path"
        given = flag("input", console.excerpt(value, 200))
        raise InputError(f"{given}: {what} does not exist. Check the path.{hint}")
    paths: list[Path] = []
    for match in matches:
        paths += _walk(match, hidden) if match.is_dir() else [match]
    return list(dict.fromkeys(paths))


def _is_ours(folder: Path) -> bool:
    """Return whether a folder is a run, records, or a model. A user's own files may have the same names."""
    marks = (folder / kind.file for kind in (formats.RUN, formats.RECORDS, formats.MODEL))
    return any(mark.is_file() and mark.read_bytes().startswith(_OPENING_OF_OUR_FILES) for mark in marks)


def _outside_our_folders(paths: list[Path], named: Path, hidden: list[Path]) -> list[Path]:
    """Drop the files of runs, records and models, unless the user has `named` a path within one."""
    is_ours = functools.cache(_is_ours)
    ours = {folder for path in paths for folder in path.parents[: len(path.parts) - 1] if is_ours(folder)}
    ours = {folder for folder in ours if not named.is_relative_to(folder)}
    hidden += sorted(folder for folder in ours if ours.isdisjoint(folder.parents))
    return [path for path in paths if ours.isdisjoint(path.parents)]


def list_skipped(why: str, paths: Sequence[Path]) -> None:
    """Tell the user which files are not read, if there are any."""
    if paths:
        more = f" and {len(paths) - _LISTED} more" if len(paths) > _LISTED else ""
        console.say(f"Skipped ({why}): {', '.join(map(str, paths[:_LISTED]))}{more}")


def _split_names(path: Path, root: Path) -> set[str]:
    """Return the words of a path that may name a split: its folders under `root`, and those of a table's name."""
    *folders, name = str(path.relative_to(root)).lower().split(os.sep)
    words = re.split(r"[\W_]+", name) if _suffix_of(path) in _TABLE_SUFFIXES else []
    return {*folders, *words}


def _of_the_split(value: str, paths: list[Path], split: str | None) -> list[Path]:
    """Return the files of --split. Without it, raise if a data set's test text would be learned with the rest."""
    root = Path(os.path.commonpath(paths))
    names = {path: _split_names(path, root) for path in paths}
    if split and any(split.lower() in own for own in names.values()):
        return [path for path in paths if split.lower() in names[path]]
    found = set(SPLITS) & set().union(*names.values())
    mixes_sides = "train" in found and not found.isdisjoint(_HELD_OUT_SPLITS)
    if mixes_sides or (split and len(found) > 1):
        listed = ", ".join(sorted(found))
        raise InputError(
            f"{flag('input', value)} has the splits {listed}. Pass {flag('split', 'train')}, or name the files."
        )
    return paths


def _by_folder(paths: list[Path]) -> list[Source]:
    """Return texts whose folders are their codes, or nothing unless there are several such folders."""
    root = Path(os.path.commonpath(paths))
    codes = {path: path.relative_to(root).parts[0] for path in paths if root not in (path, path.parent)}
    if len(set(codes.values())) < 2:
        return []
    list_skipped("in no code's folder", [path for path in paths if path not in codes])
    return [Source(path, code, False, named=False) for path, code in codes.items()]


def _of_one_file(path: Path, code: str | None, schema: Schema) -> Source:
    is_table = code is None or _suffix_of(path) in _TABLE_SUFFIXES or bool(schema.columns)
    source = Source(path, code, is_table)
    if source.is_file and not source.size:
        raise InputError(f"{source} is empty. Put text in it, or leave it out.")
    return source


def _of_many_files(value: str, paths: list[Path], code: str | None, schema: Schema, split: str | None) -> list[Source]:
    """Return the files of a folder or a glob, as tables or as plain text."""
    # Beside Parquet files, a data set has JSON ones that only describe it.
    parquet = [path for path in paths if _suffix_of(path) == ".parquet"]
    tables = parquet or [path for path in paths if _suffix_of(path) in _TABLE_SUFFIXES]
    if not tables and schema.columns:
        tables = paths
    if code is None and not tables:
        return _by_folder(_of_the_split(value, paths, split))

    flags = schema.columns, schema.template, schema.prompt_template, schema.prompt_column
    names_columns = any(flags) or schema.text_column != Schema.text_column
    if code is None or parquet or (names_columns and tables):
        list_skipped("not tables", sorted(set(paths) - set(tables)))
        return [Source(path, code, True, named=False) for path in _of_the_split(value, tables, split)]
    is_table = None if tables == paths else False
    if split:
        paths = _of_the_split(value, paths, split)
    return [Source(path, code, is_table, named=False) for path in paths]


def _of_value(value: str, schema: Schema, split: str | None, hidden: list[Path]) -> list[Source]:
    """Return the sources that one value of --input names."""
    code, pattern = _code_and_pattern(value)
    paths = _expanded(value, pattern, hidden)
    if code is not None and not code.strip():
        raise InputError(f"{flag('input', value)} has no code before the =. Write CODE={pattern}.")
    named = Path(os.path.expanduser(pattern))
    if paths == [named]:
        return [_of_one_file(named, code, schema)]
    paths = _outside_our_folders(paths, named, hidden)
    found = _of_many_files(value, paths, code, schema, split) if paths else []
    if not found:
        with_a_code = flag("input", f"CODE={pattern}")
        what = "files" if code else f"tables. For plain text, give it a code: {with_a_code}"
        raise InputError(f"{flag('input', value)} holds no {what}.")
    return found


def find(values: Sequence[str | InMemory], settings: config.Reading, schema: Schema | None = None) -> list[Source]:
    """Return the sources that the values of --input name, each with `schema`, or else with that of the flags."""
    schema = schema or Schema.of(vars(settings))
    sources: list[Source] = []
    hidden: list[Path] = []
    for value in values:
        if isinstance(value, InMemory):
            sources.append(Source(Path("the table in memory"), value.code, True, rows=value.rows))
        else:
            sources += _of_value(value, schema, settings.split, hidden)
    list_skipped("hidden, links to folders, or made by ctrl-ft", hidden)
    return [dataclasses.replace(source, schema=schema) for source in sources]


def signature(sources: Sequence[Source]) -> str | None:
    """Return a hash of the files' codes and bytes, or None if one of them can be read only once."""
    digest = hashlib.sha256()
    for source in sources:
        if not source.is_file or not os.access(source.path, os.R_OK):
            return None
        digest.update(repr((source.code, source.size)).encode())
        with source.path.open("rb") as file:
            digest.update(source.suffix.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
