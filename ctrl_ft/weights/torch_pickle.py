"""Read PyTorch's `.bin` files, in the zip and the legacy layout, without torch and without running anything in them.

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
_LEGACY_COUNT_BYTES = 8  # Before each storage of a legacy file: its number of elements.
_MAX_DIMENSIONS = 8
_ZIP_HEADER_BYTES = 30  # The fixed part of a member's header. It ends with the lengths of the two parts that follow.
_ZIP_LENGTHS = struct.Struct("<HH")
_TYPES = {
    "Float": "<f4",
    "Half": "<f2",
    "BFloat16": ml_dtypes.bfloat16,
    "Double": "<f8",
    "Long": "<i8",
    "Int": "<i4",
    "Byte": "u1",
    "Bool": "?",
}

_Spans = dict[str, tuple[int, int]]  # For each storage, its first byte in the file and its length in bytes.


@dataclass(frozen=True)
class _Storage:
    """A flat array of `size` elements, which the file holds under `key`."""

    dtype: np.dtype[Any]
    key: str
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class _Tensor:
    """A view of a storage. Its offset and strides count elements."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _tensor(storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> _Tensor:
    """Describe a tensor, after checking that it lies within its storage. It replaces torch's `_rebuild_tensor_v2`."""
    if not all(type(number) is int and number >= 0 for number in (storage.size, offset, *shape, *strides)):
        raise ValueError("a tensor has a negative or fractional size")
    last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    ends_outside = all(shape) and last >= storage.size  # An empty tensor has no last element.
    if len(shape) > _MAX_DIMENSIONS or ends_outside or math.prod(shape) > storage.size:
        raise ValueError("a tensor reaches outside its storage")
    return _Tensor(storage, offset, shape, strides)


def _by_name(pairs: Iterable[Any]) -> dict[str, Any]:
    """A dict of the pairs whose key is a string. Other keys are dropped: hashing nested tuples can take for ever."""
    return {key: value for key, value in pairs if isinstance(key, str)}


# The only globals that a pickle may name, and what takes the place of each.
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
    """Evaluate the next pickle in a file. Raise ValueError if it needs more than a state dict does."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def pop(start: int) -> list[Any]:
        """Remove and return `stack[start:]`."""
        items = stack[start:]
        del stack[start:]
        return items

    for opcode, argument, _ in pickletools.genops(file):
        match opcode.name:
            case name if name in _LITERALS:
                stack.append(argument)
            case name if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST":
                stack.append([])
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "MEMOIZE":
                memo[len(memo)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "TUPLE":
                items = pop(marks.pop())
                stack.append(tuple(items))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                length = int(opcode.name[-1])
                items = pop(-length)
                stack.append(tuple(items))
            case "APPEND" | "APPENDS":
                items = pop(marks.pop() if opcode.name == "APPENDS" else -1)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = pop(marks.pop() if opcode.name == "SETITEMS" else -2)
                pairs = zip(items[::2], items[1::2], strict=True)
                stack[-1].update(_by_name(pairs))
            case "GLOBAL" | "STACK_GLOBAL":
                module_and_name = argument or " ".join(pop(-2))
                stack.append(_allowed(module_and_name))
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
    """Turn any error in parsing a file into an InputError that names the file."""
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


def _index_zip(file: IO[bytes]) -> tuple[Any, _Spans]:
    """Read the state dict of a file in the zip layout, and find where its storages lie.

    torch stores its members uncompressed, so they can be read in place.
    """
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
        header_end = member.header_offset + _ZIP_HEADER_BYTES
        file.seek(header_end - _ZIP_LENGTHS.size)
        name_length, extra_length = _ZIP_LENGTHS.unpack(file.read(_ZIP_LENGTHS.size))
        start = header_end + name_length + extra_length
        spans[name.removeprefix("data/")] = start, member.file_size
    return state, spans


def _index_legacy(file: IO[bytes]) -> tuple[Any, _Spans]:
    """Read the state dict of a file in the legacy layout, and find where its storages lie.

    The file has five pickles, and then each storage after its number of elements.
    """
    head = io.BytesIO(file.read(_MAX_PICKLE_BYTES))
    if _unpickle(head) != _LEGACY_MAGIC:
        raise ValueError("it does not start like one")
    _unpickle(head)  # The version of the layout.
    _unpickle(head)  # The byte order and type sizes of the machine that wrote it.
    state = _unpickle(head)
    keys = _unpickle(head)  # Of the storages, in the order in which they follow.
    storages = {tensor.storage.key: tensor.storage for tensor in state.values() if isinstance(tensor, _Tensor)}
    spans = {}
    position = head.tell()
    for key in keys:
        start = position + _LEGACY_COUNT_BYTES
        length = storages[key].nbytes
        spans[key] = start, length
        position = start + length
    return state, spans


class TorchFiles:
    """The tensors of some PyTorch `.bin` files, by name. Each lookup reads one from disk."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._tensors: dict[str, tuple[Path, int, _Tensor]] = {}
        for path in paths:
            with _blaming(path), path.open("rb") as file:
                index = _index_zip if file.read(2) == b"PK" else _index_legacy
                file.seek(0)
                state, spans = index(file)
                for name, tensor in state.items():
                    start, length = spans[tensor.storage.key]
                    needed = tensor.storage.nbytes
                    if needed > length or start + needed > path.stat().st_size:
                        raise ValueError("it is cut off")
                    self._tensors[name] = path, start, tensor

    @property
    def names(self) -> set[str]:
        return set(self._tensors)

    def are_equal(self, first: str, second: str) -> bool:
        """Whether two tensors are equal. Tied ones lie in the same place, and need not be read."""
        return self._tensors[first] == self._tensors[second] or np.array_equal(self[first], self[second])

    def __getitem__(self, name: str) -> np.ndarray:
        path, start, tensor = self._tensors[name]
        with _blaming(path):
            storage = np.fromfile(path, tensor.storage.dtype, tensor.storage.size, offset=start)
            strides = [stride * storage.itemsize for stride in tensor.strides]
            offset = tensor.offset * storage.itemsize
            return np.ndarray(tensor.shape, storage.dtype, storage.view("u1"), offset, strides)
