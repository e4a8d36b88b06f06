"""PyTorch's `.bin` files, in the zip and the legacy layout, without torch and without running anything in them.

The pickle is walked by `pickletools`, which only parses, and evaluated by the few opcodes that a state dict needs.
Python's own unpickler, even with an allow-list, allocates whatever sizes a file claims.
"""

import contextlib
import io
import math
import pickletools
import struct
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from ctrl_ft.messages.errors import InputError

_MAX_PICKLE_BYTES = 16_000_000
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_TYPES = {"Float": "<f4", "Half": "<f2", "BFloat16": ml_dtypes.bfloat16, "Double": "<f8"}
_TYPES |= {"Long": "<i8", "Int": "<i4", "Byte": "u1", "Bool": "?"}


@dataclass(frozen=True)
class _Storage:
    dtype: np.dtype[Any]
    key: str
    size: int


@dataclass(frozen=True)
class _Tensor:
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _tensor(storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> _Tensor:
    if not all(type(number) is int and number >= 0 for number in (storage.size, offset, *shape, *strides)):
        raise ValueError("a tensor has a negative or fractional size")
    last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if len(shape) > 8 or (all(shape) and last >= storage.size) or math.prod(shape) > storage.size:
        raise ValueError("a tensor reaches outside its storage")
    return _Tensor(storage, offset, shape, strides)


def _by_name(pairs: Iterable[Any]) -> dict[str, Any]:
    """Only text is hashed: a tuple of nested tuples can take for ever."""
    return {key: value for key, value in pairs if isinstance(key, str)}


_ALLOWED: dict[str, Any] = {
    "collections OrderedDict": lambda items=(): _by_name(items),  # Python 2 passes the items here.
    "torch._utils _rebuild_tensor_v2": _tensor,
    "torch._utils _rebuild_parameter": lambda tensor, *_: tensor,
    **{f"torch {name}Storage": np.dtype(dtype) for name, dtype in _TYPES.items()},
}
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_LITERALS |= {"BINSTRING", "SHORT_BINSTRING", "INT"}  # Python 2's.
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def _allowed(name: str) -> Any:
    if name not in _ALLOWED:
        raise ValueError(f"it names {name[:80].replace(' ', '.')}, which is not part of a tensor, and was not run")
    return _ALLOWED[name]


def _unpickle(file: IO[bytes]) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(start: int) -> list[Any]:
        items = stack[start:]
        del stack[start:]
        return items

    for opcode, argument, _ in pickletools.genops(file):
        match opcode.name:
            case name if name in _LITERALS:
                stack.append(argument)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if opcode.name == "EMPTY_DICT" else [])
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(pop(marks.pop() if opcode.name == "TUPLE" else -int(opcode.name[-1]))))
            case "APPEND" | "APPENDS":
                items = pop(marks.pop() if opcode.name == "APPENDS" else -1)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop(marks.pop() if opcode.name == "SETITEMS" else -2)
                stack[-1].update(_by_name(zip(items[::2], items[1::2], strict=True)))
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_allowed(argument or " ".join(pop(-2))))
            case "REDUCE":
                function, arguments = pop(-2)
                stack.append(function(*arguments))
            case "BINPERSID":
                _, dtype, key, _, size, *_ = stack.pop()
                stack.append(_Storage(dtype, key, size))
            case "BUILD":
                stack.pop()  # A state dict's `_metadata`.
            case "PROTO" | "FRAME" | "STOP":
                pass
            case name:
                raise ValueError(f"it uses the pickle instruction {name}, which tensors do not need")
    return stack.pop()


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # pickletools warns of bad escapes.
            yield
    except MemoryError:
        raise
    except Exception as error:  # A damaged file can trip any step of the parsers.
        raise InputError(
            f"{path} is not a PyTorch file of plain tensors: {str(error)[:200] or type(error).__name__}. "
            "Download it again, or use the model's safetensors."
        ) from None


def _index_zip(file: IO[bytes]) -> tuple[Any, dict[str, tuple[int, int]]]:
    """The state dict, and each storage's first byte and length. torch stores its members uncompressed."""
    with zipfile.ZipFile(file) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise ValueError("it is a compressed archive")
        if "byteorder" in members and archive.open(members["byteorder"]).read(6) != b"little":
            raise ValueError("it is not little-endian")
        with archive.open(members["data.pkl"]) as pickled:
            state = _unpickle(io.BytesIO(pickled.read(_MAX_PICKLE_BYTES)))
    spans = {}
    for name, member in members.items():
        file.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        spans[name.removeprefix("data/")] = start, member.file_size
    return state, spans


def _index_legacy(file: IO[bytes]) -> tuple[Any, dict[str, tuple[int, int]]]:
    """Five pickles, then each storage after its count of elements."""
    head = io.BytesIO(file.read(_MAX_PICKLE_BYTES))
    if _unpickle(head) != _LEGACY_MAGIC:
        raise ValueError("it does not start like one")
    _, _, state, keys = (_unpickle(head) for _ in range(4))
    storages = {tensor.storage.key: tensor.storage for tensor in state.values() if isinstance(tensor, _Tensor)}
    spans, position = {}, head.tell()
    for key in keys:
        length = storages[key].size * storages[key].dtype.itemsize
        spans[key] = position + 8, length
        position += 8 + length
    return state, spans


class TorchFiles:
    def __init__(self, paths: Iterable[Path]) -> None:
        self._tensors: dict[str, tuple[Path, int, _Tensor]] = {}
        for path in paths:
            with _blaming(path), path.open("rb") as file:
                index = _index_zip if file.read(2) == b"PK" else _index_legacy
                file.seek(0)
                state, spans = index(file)
                for name, tensor in state.items():
                    start, length = spans[tensor.storage.key]
                    needed = tensor.storage.size * tensor.storage.dtype.itemsize
                    if needed > length or start + needed > path.stat().st_size:
                        raise ValueError("it is cut off")
                    self._tensors[name] = path, start, tensor

    @property
    def names(self) -> set[str]:
        return set(self._tensors)

    def are_equal(self, first: str, second: str) -> bool:
        """Tied tensors lie in the same place, and need not be read."""
        return self._tensors[first] == self._tensors[second] or np.array_equal(self[first], self[second])

    def __getitem__(self, name: str) -> np.ndarray:
        path, start, tensor = self._tensors[name]
        with _blaming(path):
            storage = np.fromfile(path, tensor.storage.dtype, tensor.storage.size, offset=start)
            strides = [stride * storage.itemsize for stride in tensor.strides]
            return np.ndarray(
                tensor.shape, storage.dtype, storage.view("u1"), tensor.offset * storage.itemsize, strides
            )
