"""Writes that either happen whole or not at all."""

import contextlib
import glob
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag

_TEMPORARY = re.compile(r"\..*\.[0-9a-f]{8}\.partial")  # .NAME.PID.partial, with the process id in hexadecimal.
_LONGEST_NAME = 100  # Characters of a name that its temporary one keeps, since file systems limit the length.


def _temporary(path: Path) -> Path:
    """A hidden path beside `path`, named with this process's id.

    Such paths that this process or a dead one has left there are removed first.
    """
    name = path.name[:_LONGEST_NAME]
    for old in filter(is_partial, path.parent.glob(f".{glob.escape(name)}.*")):
        owner = int(old.name.split(".")[-2], 16)
        if owner == os.getpid() or not psutil.pid_exists(owner % 2**31):
            _remove(old)
    return path.with_name(f".{name}.{os.getpid():08x}.partial")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def _contents(folder: Path) -> list[Path]:
    """A folder's entries, without half-written files and the lost+found that even a new volume has."""
    return [path for path in folder.iterdir() if not is_partial(path) and path.name != "lost+found"]


def _sync(path: Path) -> None:
    """Flush a file or a folder to disk. Windows cannot do that for a folder."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden file to write, which becomes `path` only if the block succeeds."""
    temporary = _temporary(path)
    try:
        yield temporary
        _sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    _sync(path.parent)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def require_unused(path: Path) -> None:
    """Raise `InputError` if an output path already holds anything, or cannot be written."""
    if path.exists() and (not path.is_dir() or _contents(path)):
        raise InputError(f"{path} already holds something, and is never overwritten. Choose another {flag('output')}.")
    parent = _existing_parent(path)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot create {path}: {parent} is not a writable folder. Choose another {flag('output')}.")


def _existing_parent(path: Path) -> Path:
    """The path itself if it exists, and otherwise its nearest ancestor that does."""
    return next(parent for parent in (path, *path.absolute().parents) if parent.exists())


def _size(count: float) -> str:
    """A number of bytes as text, such as `1.5 GB`."""
    if count >= 1e9:
        return f"{count / 1e9:,.1f} GB"
    if count >= 1e6:
        return f"{count / 1e6:,.1f} MB"
    return f"{count / 1e3:,.1f} kB"


def require_disk(path: Path, needed: float) -> None:
    """Raise `InputError` unless the disk that `path` is on has `needed` bytes free."""
    free = shutil.disk_usage(_existing_parent(path)).free
    if free < needed:
        raise InputError(
            f"{path} needs {_size(needed)} of disk, and {_size(free)} is free. "
            f"Free some, or choose an {flag('output')} on another disk."
        )


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill, which becomes `path` only if the block succeeds.

    A folder that exists may be a mount point or a shell's, and cannot be replaced. So it is filled from within, and
    the JSON files that say what it is come last.
    """
    require_unused(path)
    path = path.resolve()
    is_inside = path.exists()
    temporary = _temporary(path / "new" if is_inside else path)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for written in (*temporary.rglob("*"), temporary):
            _sync(written)
        if is_inside:
            require_unused(path)
            for written in sorted(temporary.iterdir(), key=lambda written: written.suffix == ".json"):
                written.rename(path / written.name)
        else:
            temporary.rename(path)
        _sync(temporary.parent)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def remove_folder(path: Path) -> None:
    """Delete a folder. It is renamed first, so that a kill cannot leave half of it under its real name."""
    shutil.rmtree(path.rename(_temporary(path)))


def is_partial(path: Path) -> bool:
    """Whether a path is one of our temporary files or folders, whose writing has not finished."""
    return bool(_TEMPORARY.fullmatch(path.name))


def remove_partials(folder: Path) -> None:
    """Delete what a killed process left half-written in a folder that we hold the lock of."""
    for path in filter(is_partial, folder.glob(".*")):
        _remove(path)


def checksum(path: Path) -> str:
    """A file's SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file. Raises `InputError` if the file is missing, damaged or holds something else."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} ({error}). Restore it from a copy.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore it from a copy.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write a JSON file atomically."""
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")
