"""The checksums of a folder's weights, in the form that `sha256sum --check` reads."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ctrl_ft.storage import files

FILE = "SHA256SUMS"
_WEIGHTS = ("*.safetensors",)


def _listing(folder: Path, patterns: Sequence[str]) -> str:
    """What the checksum file should hold, for the folder's files that match these patterns."""
    covered = sorted(path for pattern in patterns for path in folder.glob(pattern))
    with ThreadPoolExecutor() as pool:
        digests = pool.map(files.checksum, covered)
        return "".join(f"{digest}  {path.name}\n" for digest, path in zip(digests, covered, strict=True))


def _stored(folder: Path) -> str:
    return (folder / FILE).read_bytes().decode(errors="replace")


def write(folder: Path, patterns: Sequence[str] = _WEIGHTS) -> None:
    """Store the checksums of the folder's files that match these patterns."""
    (folder / FILE).write_bytes(_listing(folder, patterns).encode())


def match(folder: Path, patterns: Sequence[str] = _WEIGHTS) -> bool:
    """Whether the folder's files that match these patterns are those that the stored checksums list."""
    try:
        return _stored(folder) == _listing(folder, patterns)
    except OSError:
        return False


def lists(folder: Path, stem: str) -> bool:
    """Whether the stored checksums list a file whose name starts with `stem`."""
    return (folder / FILE).is_file() and f"  {stem}" in _stored(folder)


def drop(folder: Path, stem: str) -> None:
    """Take the files whose names start with `stem` out of the stored checksums, in one atomic write."""
    kept = [line for line in _stored(folder).splitlines(keepends=True) if f"  {stem}" not in line]
    with files.replacing(folder / FILE) as temporary:
        temporary.write_bytes("".join(kept).encode())
