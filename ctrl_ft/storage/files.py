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

_TEMPORARY = re.compile(r"\..*\.[0-9a-f]{8}\.partial")


def _temporary(path: Path) -> Path:
    """A hidden name beside `path`, which holds this process's number. What a dead process left there is removed."""
    for old in filter(is_partial, path.parent.glob(f".{glob.escape(path.name[:100])}.*")):
        if (owner := int(old.name.split(".")[-2], 16)) == os.getpid() or not psutil.pid_exists(owner % 2**31):
            _remove(old)
    return path.with_name(f".{path.name[:100]}.{os.getpid():08x}.partial")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def _contents(folder: Path) -> list[Path]:
    """A new volume is empty, though it has a lost+found."""
    return [path for path in folder.iterdir() if not is_partial(path) and path.name != "lost+found"]


def _sync(path: Path) -> None:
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
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def require_unused(path: Path) -> None:
    """Refuse an output path that holds anything, or that cannot be written."""
    if path.exists() and (not path.is_dir() or _contents(path)):
        raise InputError(f"{path} already holds something, and is never overwritten. Choose another --output.")
    parent = _existing_parent(path)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot create {path}: {parent} is not a writable folder. Choose another --output.")


def _existing_parent(path: Path) -> Path:
    return next(parent for parent in (path, *path.absolute().parents) if parent.exists())


def _size(count: float) -> str:
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if count >= pair[0]), (1e3, "kB"))
    return f"{count / unit:,.1f} {name}"


def require_disk(path: Path, needed: float) -> None:
    free = shutil.disk_usage(_existing_parent(path)).free
    if free < needed:
        raise InputError(
            f"{path} needs {_size(needed)} of disk, and {_size(free)} is free. "
            "Free some, or choose an --output on another disk."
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
    """Rename first, so that a kill cannot leave half a folder under its real name."""
    shutil.rmtree(path.rename(_temporary(path)))


def is_partial(path: Path) -> bool:
    return bool(_TEMPORARY.fullmatch(path.name))


def remove_partials(folder: Path) -> None:
    """Delete what a killed process left half-written in a folder that we hold the lock of."""
    for path in filter(is_partial, folder.glob(".*")):
        _remove(path)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} ({error}). Restore it from a copy.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object. Restore it from a copy.")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps(content, indent=1, ensure_ascii=False) + "\n")
