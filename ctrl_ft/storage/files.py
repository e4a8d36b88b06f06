"""Writes that either happen whole or not at all."""

import contextlib
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ctrl_ft.messages.errors import InputError

_TEMPORARY = re.compile(r"\..*\.[0-9a-f]{8}\.partial")


def _temporary(path: Path) -> Path:
    return path.with_name(f".{path.name[:100]}.{secrets.token_hex(4)}.partial")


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
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already holds something, and is never overwritten. Choose another --output.")
    parent = _existing_parent(path)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot create {path}: {parent} is not a writable folder. Choose another --output.")


def _existing_parent(path: Path) -> Path:
    return next(parent for parent in (path, *path.absolute().parents) if parent.exists())


def require_disk(path: Path, needed: float) -> None:
    free = shutil.disk_usage(_existing_parent(path)).free
    if free < needed:
        raise InputError(
            f"{path} needs {needed / 1e9:.1f} GB of disk, and {free / 1e9:.1f} GB is free. "
            "Free some, or choose an --output on another disk."
        )


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a hidden folder to fill, which becomes `path` only if the block succeeds."""
    require_unused(path)
    path = path.resolve()
    temporary = _temporary(path)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for written in (*temporary.rglob("*"), temporary):
            _sync(written)
        if path.exists():
            path.rmdir()
        temporary.rename(path)
        _sync(path.parent)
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
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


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
