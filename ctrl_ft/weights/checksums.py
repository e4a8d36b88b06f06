"""The checksums of a folder's weights, in the form that `sha256sum --check` reads."""

from pathlib import Path

from ctrl_ft.storage import files

FILE = "SHA256SUMS"


def _listing(folder: Path, others: tuple[str, ...]) -> bytes:
    """What the checksum file should hold, for the folder's safetensors files and the files named in `others`."""
    covered = sorted([*folder.glob("*.safetensors"), *(folder / name for name in others)])
    return "".join(f"{files.checksum(path)}  {path.name}\n" for path in covered).encode()


def write(folder: Path, *others: str) -> None:
    """Store the checksums of the folder's safetensors files, and of the files named in `others`."""
    (folder / FILE).write_bytes(_listing(folder, others))


def match(folder: Path, *others: str) -> bool:
    """Whether the folder's safetensors files, and those named in `others`, match the stored checksums."""
    try:
        return (folder / FILE).read_bytes() == _listing(folder, others)
    except OSError:
        return False
