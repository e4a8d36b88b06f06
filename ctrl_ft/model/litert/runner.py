"""A converted model, which the decoder and the scorer call as they call a `Transformer`."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import psutil
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from ctrl_ft.messages.streams import native_stderr_silenced
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.cache import KVCache
from ctrl_ft.model.litert.conversion import cache_names
from ctrl_ft.runtime import machine

_REACH_STEP = 16  # The past grows by so many tokens at a time, since a new shape takes as long as a token.
_UNUSED = 2**30  # As the position of a key, which no token then sees.
_MOST_THREADS = 8  # More would only wait for the memory.


class _Decode:
    """The file's first graph, which is the one whose inputs LiteRT lets us write in place.

    A signature's runner would copy every input at every call, and the cache is most of them. The interpreter refuses
    to run while a runner or a view of its memory exists, so neither is ever kept.
    """

    def __init__(self, interpreter: Interpreter) -> None:
        runner, self._interpreter = interpreter.get_signature_runner("decode"), interpreter
        ends = runner.get_input_details() | runner.get_output_details()
        self._indices, self._shapes = {name: end["index"] for name, end in ends.items()}, dict[str, Sequence[int]]()

    def reshape(self, shapes: Mapping[str, Sequence[int]]) -> None:
        if shapes != self._shapes:
            for name, shape in shapes.items():
                self._interpreter.resize_tensor_input(self._indices[name], shape)
            self._interpreter.allocate_tensors()
            self._shapes = dict(shapes)

    def input(self, name: str) -> np.ndarray:
        """LiteRT's own memory, which keeps its values until the next `reshape`."""
        view: np.ndarray = self._interpreter.tensor(self._indices[name])()
        return view

    def run(self, results: Sequence[str], **inputs: np.ndarray) -> list[np.ndarray]:
        for name, values in inputs.items():
            self.input(name)[:] = values
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(self._indices[name]) for name in results]


def _places(positions: np.ndarray, reach: int) -> dict[str, np.ndarray]:
    past = np.arange(reach, dtype=np.int32)
    return {"positions": positions, "past_positions": np.where(past < positions[:, :1], past, _UNUSED)}


class HostPool:
    """The keys and values of every block, as `[2 * layers, rows, kv_heads, capacity, head_width]`."""

    def __init__(self, architecture: Architecture) -> None:
        self.variables: Sequence[tf.Variable] = ()
        self.held = np.zeros((2 * architecture.layers, 0, architecture.kv_heads, 0, architecture.head_width), "f")
        self.changes = 0

    def resize(self, rows: int, capacity: int) -> None:
        kept = self.held[:, :rows, :, :capacity]
        self.held = np.zeros((len(kept), rows, kept.shape[2], capacity, kept.shape[4]), np.float32)
        self.held[:, : kept.shape[1], :, : kept.shape[3]] = kept
        self.changes += 1

    def copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        for source, target in zip(sources, targets, strict=True):
            self.held[:, target] = self.held[:, source]
        self.changes += 1

    def read(self, row: int, length: int) -> Sequence[np.ndarray]:
        return list(self.held[:, row, :, :length].copy())

    def write(self, row: int, states: Sequence[np.ndarray], length: int) -> None:
        for held, state in zip(self.held, states, strict=True):
            held[row, :, :length] = state[:, :length]
        self.changes += 1


class _Softmax:
    def __init__(self, interpreter: Interpreter, vocabulary: int) -> None:
        self._interpreter, self._vocabulary = interpreter, vocabulary

    def run(self, hidden: np.ndarray) -> np.ndarray:
        logits: np.ndarray = self._interpreter.get_signature_runner("logits")(hidden=hidden)["logits"]
        return logits

    def logits(self, hidden: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.numpy_function(self.run, [hidden], tf.float32), [None, self._vocabulary])


class LiteModel:
    precision = "float32"

    def __init__(self, architecture: Architecture, file: bytes) -> None:
        self.architecture, self.pool, self.bytes_held = architecture, HostPool(architecture), 3 * len(file)
        threads = min(machine.usable_cores(), psutil.cpu_count(logical=False) or _MOST_THREADS, _MOST_THREADS)
        with native_stderr_silenced():
            self._interpreter = Interpreter(model_content=file, num_threads=threads)
            self._interpreter.allocate_tensors()
        self._decode, self.softmax = _Decode(self._interpreter), _Softmax(self._interpreter, architecture.vocabulary)
        self._past, self._new = cache_names(architecture, "past"), cache_names(architecture, "new")
        self._in_decode: object = None  # What the inputs of `decode` hold.
        self._try_out()

    def _try_out(self) -> None:
        """Run each graph once, so that one that LiteRT cannot run fails now, and not in the middle of a request."""
        token = np.zeros((1, 1), np.int32)
        self.pool.resize(1, 1)
        self._prefill_row(token, token, 0)
        self.softmax.run(self._decode_step(token, token, 0)[0])
        self.pool.resize(0, 0)

    def hidden(self, ids: tf.Tensor, positions: tf.Tensor | None = None, *, cache: KVCache | None = None) -> tf.Tensor:
        """As `Transformer.hidden`. `cache` only says which rows of the pool to use."""
        if positions is None:
            positions = tf.broadcast_to(tf.range(tf.shape(ids)[1]), tf.shape(ids))
        if cache is None:
            states = tf.numpy_function(self._without_a_cache, [ids, positions], tf.float32)
        else:
            states = tf.numpy_function(self._with_the_pool, [ids, positions, cache.first], tf.float32)
        return tf.ensure_shape(states, [*ids.shape, self.architecture.width])

    def _prefill(self, ids: np.ndarray, positions: np.ndarray, past: np.ndarray) -> list[np.ndarray]:
        """The states of one row, and then its new keys and values."""
        inputs = _places(positions, past.shape[3]) | dict(zip(self._past, past, strict=True))
        results = self._interpreter.get_signature_runner("prefill")(ids=ids, **inputs)
        return [results["hidden"][None], *(results[name] for name in self._new)]

    def _without_a_cache(self, ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        layers, _, heads, _, head_width = self.pool.held.shape
        past, rows = np.zeros((layers, 1, heads, 1, head_width), np.float32), zip(ids, positions, strict=True)
        return np.concatenate([self._prefill(row[None], places[None], past)[0] for row, places in rows])

    def _with_the_pool(self, ids: np.ndarray, positions: np.ndarray, first: np.ndarray) -> np.ndarray:
        if ids.shape[1] == 1:
            return self._decode_step(ids, positions, int(first))
        self.pool.changes += 1
        rows = zip(ids[:, None], positions[:, None], itertools.count(int(first)))
        return np.concatenate([self._prefill_row(*row) for row in rows])

    def _prefill_row(self, ids: np.ndarray, positions: np.ndarray, row: int) -> np.ndarray:
        start, held = int(positions[0, 0]), self.pool.held[:, row : row + 1]
        hidden, *new = self._prefill(ids, positions, held[:, :, :, : max(1, start)])
        for whole, part in zip(held, new, strict=True):
            whole[:, :, start : start + ids.shape[1]] = part
        return hidden

    def _load_decode(self, past: np.ndarray, reach: int) -> None:
        program, (_, rows, heads, _, head_width) = self._decode, past.shape
        shapes: dict[str, Sequence[int]] = {"ids": (rows, 1), "positions": (rows, 1), "past_positions": (rows, reach)}
        program.reshape(shapes | dict.fromkeys(self._past, (rows, heads, reach, head_width)))
        for name, held in zip(self._past, past[:, :, :, :reach], strict=True):
            program.input(name)[:, :, : held.shape[2]], program.input(name)[:, :, held.shape[2] :] = held, 0

    def _decode_step(self, ids: np.ndarray, positions: np.ndarray, first: int) -> np.ndarray:
        """The program keeps its own copy of these rows from token to token, and both get what is new."""
        reach, held = (
            (int(positions.max()) // _REACH_STEP + 1) * _REACH_STEP,
            self.pool.held[:, first : first + len(ids)],
        )
        if self._in_decode != (state := (first, len(ids), reach, self.pool.changes)):
            self._load_decode(held, reach)
            self._in_decode = state
        hidden, *new = self._decode.run(["hidden", *self._new], ids=ids, **_places(positions, reach))
        rows, places, stacked = np.arange(len(ids)), positions[:, 0], np.stack(new)[:, :, :, 0]
        held[:, rows, :, places] = stacked.swapaxes(0, 1)
        for name, part in zip(self._past, stacked, strict=True):
            self._decode.input(name)[rows, :, places] = part
        return hidden[:, None]
