"""Write safetensors files a shard at a time, and read them a tensor at a time."""

import errno
from collections.abc import Iterable, Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
import safetensors
import safetensors.numpy

from ctrl_ft.messages.errors import InputError

SHARD_BYTES = 200_000_000  # A shard is held in memory until it has this many, and is then written.


def save(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Write tensors to one safetensors file, which is as readable as its folder."""
    try:
        contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(errno.EIO, str(error), str(path)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library makes its files private, whatever the umask.


def write(folder: Path, stem: str, tensors: Iterable[tuple[str, np.ndarray]]) -> dict[str, str]:
    """Write tensors to `STEM-00001.safetensors` and onward, and return the name of the file that each is in."""
    placed: dict[str, str] = {}
    shard: dict[str, np.ndarray] = {}

    def flush() -> None:
        number = len(set(placed.values())) + 1
        path = folder / f"{stem}-{number:05}.safetensors"
        save(path, shard)
        placed.update(dict.fromkeys(shard, path.name))
        shard.clear()

    for name, tensor in tensors:
        shard[name] = np.ascontiguousarray(tensor)
        del tensor  # Or it would outlive its shard, while the next tensor is read.
        if sum(held.nbytes for held in shard.values()) >= SHARD_BYTES:
            flush()
    if shard:
        flush()
    return placed


class Shards:
    """The tensors of some safetensors files, by name. Each lookup reads one from disk."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths: dict[str, Path] = {}
        for path in paths:
            with self._open(path) as file:
                self._paths |= dict.fromkeys(file.keys(), path)

    @staticmethod
    def _open(path: Path) -> safetensors.safe_open:
        try:
            # The pages of a mapped file would count as memory that the model uses a second time.
            return safetensors.safe_open(path, "numpy", backend="pread")
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"{path} is missing or damaged ({error}). Copy or download it again.") from None

    @property
    def names(self) -> set[str]:
        return set(self._paths)

    def are_equal(self, first: str, second: str) -> bool:
        return np.array_equal(self[first], self[second])

    def __getitem__(self, name: str) -> np.ndarray:
        with self._open(self._paths[name]) as file:
            tensor: np.ndarray = file.get_tensor(name)
            return tensor
