"""Keep XLA's compiled programs on disk, so that the next run of a model starts without compiling.

TensorFlow ends a run if it cannot read or write one of its programs. So it works in a temporary folder of links to the
whole entries of the cache, and its new programs are copied from there. A full or damaged cache then only costs time.
"""

import atexit
import contextlib
import hashlib
import importlib.metadata
import os
import platform
import shutil
import tempfile
import time
from pathlib import Path

from ctrl_ft.storage import files

_FLAG = "--tf_xla_persistent_cache_directory"
_ROOM_BYTES = 10**8  # The free space that the temporary folder must have.
_KEPT_SECONDS = 30 * 86_400  # 30 days.
_opened: list[tuple[Path, Path]] = []  # Each temporary folder of this process, with its cache.


def _root() -> Path:
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "ctrl-ft", "programs")


def _folder() -> Path:
    """The cache folder for this processor, TensorFlow release and set of XLA flags.

    Each needs its own, since TensorFlow tells programs apart by their graphs alone.
    """
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = [line for line in lines if line.startswith(("flags", "Feat"))]
    cores = len(os.sched_getaffinity(0))
    about = features[:1], cores, importlib.metadata.version("tensorflow"), os.getenv("XLA_FLAGS")
    return _root() / hashlib.sha256(repr(about).encode()).hexdigest()[:16]


def _size_file(entry: Path) -> Path:
    """The file that holds the size of a complete cache entry. It is written after the entry."""
    return entry.with_suffix(".size")


def _drop_stale_entries() -> None:
    """Delete the cache entries that are incomplete or too old."""
    for entry in _root().glob("*/*.pb"):
        status = entry.stat()
        size_file = _size_file(entry)
        is_whole = size_file.exists() and size_file.read_bytes() == str(status.st_size).encode()
        if not is_whole or time.time() - status.st_mtime > _KEPT_SECONDS:
            size_file.unlink(missing_ok=True)
            entry.unlink()


def store() -> None:
    """Copy the programs that this process has compiled into the cache, as far as that can be written."""
    for temporary, cache in _opened:
        with contextlib.suppress(OSError):
            for program in temporary.glob("*.pb"):
                entry = cache / program.name
                if not program.is_symlink() and not _size_file(entry).exists():
                    with files.replacing(entry) as copy:
                        shutil.copyfile(program, copy)
                    files.write_text(_size_file(entry), str(program.stat().st_size))


def _open_working_folder() -> Path:
    """Create a temporary folder of links to the cache's entries. At exit, its new programs are stored."""
    cache = _folder()
    cache.mkdir(parents=True, exist_ok=True)
    _drop_stale_entries()
    temporary = Path(tempfile.mkdtemp(prefix="ctrl-ft-programs-"))
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    with tempfile.TemporaryFile(dir=temporary) as probe:  # Only writing shows a quota.
        os.posix_fallocate(probe.fileno(), 0, _ROOM_BYTES)
    for entry in cache.glob("*.pb"):
        (temporary / entry.name).symlink_to(entry)
    _opened.append((temporary, cache))
    atexit.register(store)
    return temporary


def flag() -> str:
    """Open the cache of compiled programs, and return the flag for TF_XLA_FLAGS that makes TensorFlow use it.

    Returns "" if the user has named a folder of their own, or if no cache can be kept.
    """
    if _FLAG in os.environ.get("TF_XLA_FLAGS", "") or platform.system() != "Linux":
        return ""
    try:
        temporary = _open_working_folder()
    except (OSError, RuntimeError, importlib.metadata.PackageNotFoundError):
        return ""
    return "" if " " in str(temporary) else f"{_FLAG}={temporary}"
