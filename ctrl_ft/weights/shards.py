"""Write safetensors files a shard at a time, and read them a tensor at a time."""

import errno
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import bands

SHARD_BYTES = 200_000_000  # A shard is held in memory until it has this many, and is then written.

# A safetensors file is the length of its header, that header in JSON, and then the tensors' bytes.
_LENGTH_BYTES = 8
_FLOAT_TYPES = {"F32": np.dtype("float32"), "F16": np.dtype("float16"), "BF16": np.dtype(ml_dtypes.bfloat16)}


def save(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Write tensors to one safetensors file, which is as readable as its folder."""
    try:
        contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(errno.EIO, str(error), str(path)) from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # The library makes its files private, whatever the umask.


def _save_in_bands(path: Path, name: str, matrix: np.ndarray) -> None:
    """Write a safetensors file of one matrix, a band of rows at a time. The library would need all of it at once."""
    (type_name,) = (key for key, dtype in _FLOAT_TYPES.items() if dtype == matrix.dtype)
    entry = {"dtype": type_name, "shape": matrix.shape, "data_offsets": [0, matrix.nbytes]}
    header = json.dumps({"__metadata__": {"format": "pt"}, name: entry}).encode()
    header += b" " * (-len(header) % _LENGTH_BYTES)  # So that the data is aligned.
    with path.open("wb") as file:
        file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        for band in bands.of(matrix):
            file.write(band.tobytes())


def write(folder: Path, stem: str, tensors: Iterable[tuple[str, np.ndarray]]) -> dict[str, str]:
    """Write tensors to `STEM-00001.safetensors` and onward, and return the name of the file that each is in."""
    placed: dict[str, str] = {}
    shard: dict[str, np.ndarray] = {}

    def next_path() -> Path:
        number = len(set(placed.values())) + 1
        return folder / f"{stem}-{number:05}.safetensors"

    def flush() -> None:
        path = next_path()
        save(path, shard)
        placed.update(dict.fromkeys(shard, path.name))
        shard.clear()

    for name, tensor in tensors:
        if bands.is_lazy(tensor) and tensor.nbytes >= SHARD_BYTES:
            path = next_path()
            _save_in_bands(path, name, tensor)
            placed[name] = path.name
            continue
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

    def lazily(self, name: str) -> np.ndarray:
        """A matrix of floats as a `bands.LazyMatrix`, whose rows stay on disk. Any other tensor is read at once."""
        path = self._paths[name]
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            entry = json.loads(file.read(header_bytes))[name]
        if len(entry["shape"]) != 2 or entry["dtype"] not in _FLOAT_TYPES:
            return self[name]
        rows, width = entry["shape"]
        dtype = _FLOAT_TYPES[entry["dtype"]]
        first_byte = _LENGTH_BYTES + header_bytes + entry["data_offsets"][0]
        row_bytes = width * dtype.itemsize

        def read(start: int, stop: int) -> np.ndarray:
            raw = np.fromfile(path, np.uint8, (stop - start) * row_bytes, offset=first_byte + start * row_bytes)
            return np.reshape(raw.view(dtype), (stop - start, width))

        return bands.lazy((rows, width), dtype, read)

    def __getitem__(self, name: str) -> np.ndarray:
        with self._open(self._paths[name]) as file:
            tensor: np.ndarray = file.get_tensor(name)
            return tensor
