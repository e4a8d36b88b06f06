"""A converted model, which the decoder and the scorer call as they call a `Transformer`."""

import itertools
from collections.abc import Mapping, Sequence

import joblib
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from ctrl_ft.messages.streams import native_stderr_silenced
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.cache import KVCache
from ctrl_ft.model.litert.conversion import cache_names

_REACH_STEP = 16  # The past grows by so many tokens at a time, since a new shape takes as long as a token.
_UNUSED = 2**30  # As the position of a key, which no token then sees.
_MOST_THREADS = 8  # More would only wait for the memory.


class _Program:
    """One signature. LiteRT's own runner would copy every input at every call, and the cache is most of them."""

    def __init__(self, interpreter: Interpreter, name: str) -> None:
        ends = interpreter._get_full_signature_list()[name]
        self._inputs, self._outputs, self._native = ends["inputs"], ends["outputs"], interpreter._interpreter
        self._graph, self._shapes = self._native.GetSubgraphIndexFromSignature(name), dict[str, Sequence[int]]()

    def reshape(self, shapes: Mapping[str, Sequence[int]]) -> None:
        if shapes != self._shapes:
            for name, shape in shapes.items():
                self._native.ResizeInputTensor(self._inputs[name], np.array(shape, np.int32), False, self._graph)
            self._native.AllocateTensors(self._graph)
            self._shapes = dict(shapes)

    def input(self, name: str) -> np.ndarray:
        """LiteRT's own memory, which keeps its values until the next `reshape`."""
        view: np.ndarray = self._native.tensor(self._native, self._inputs[name], self._graph)
        return view

    def run(self, results: Sequence[str], **inputs: np.ndarray) -> list[np.ndarray]:
        for name, values in inputs.items():
            self.input(name)[:] = values
        self._native.Invoke(self._graph)
        return [self._native.GetTensor(self._outputs[name], self._graph) for name in results]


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


class _Softmax:
    def __init__(self, program: _Program, vocabulary: int) -> None:
        self._program, self._vocabulary = program, vocabulary

    def _run(self, hidden: np.ndarray) -> np.ndarray:
        self._program.reshape({"hidden": hidden.shape})
        return self._program.run(["logits"], hidden=hidden)[0]

    def logits(self, hidden: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.numpy_function(self._run, [hidden], tf.float32), [None, self._vocabulary])


class LiteModel:
    precision = "float32"

    def __init__(self, architecture: Architecture, file: bytes) -> None:
        self.architecture, self.pool, self.bytes_held = architecture, HostPool(architecture), 3 * len(file)
        threads = min(joblib.cpu_count(only_physical_cores=True), _MOST_THREADS)
        with native_stderr_silenced():
            self._interpreter = Interpreter(model_content=file, num_threads=threads)
            self._interpreter.allocate_tensors()
        self._prefill, self._decode, logits = (_Program(self._interpreter, n) for n in ("prefill", "decode", "logits"))
        self.softmax = _Softmax(logits, architecture.vocabulary)
        self._past, self._new = cache_names(architecture, "past"), cache_names(architecture, "new")
        self._in_decode: object = None  # What the inputs of `decode` hold.

    def hidden(self, ids: tf.Tensor, positions: tf.Tensor | None = None, *, cache: KVCache | None = None) -> tf.Tensor:
        """As `Transformer.hidden`. `cache` only says which rows of the pool to use."""
        if positions is None:
            positions = tf.broadcast_to(tf.range(tf.shape(ids)[1]), tf.shape(ids))
        if cache is None:
            states = tf.numpy_function(self._without_a_cache, [ids, positions], tf.float32)
        else:
            states = tf.numpy_function(self._with_the_pool, [ids, positions, cache.first], tf.float32)
        return tf.ensure_shape(states, [*ids.shape, self.architecture.width])

    def _load(self, program: _Program, shape: Sequence[int], past: np.ndarray, reach: int) -> None:
        shapes = {"ids": shape, "positions": shape, "past_positions": (shape[0], reach)}
        program.reshape(shapes | dict.fromkeys(self._past, (*past.shape[1:3], reach, past.shape[4])))
        for name, held in zip(self._past, past[:, :, :, :reach], strict=True):
            program.input(name)[:, :, : held.shape[2]], program.input(name)[:, :, held.shape[2] :] = held, 0

    def _run(self, program: _Program, ids: np.ndarray, positions: np.ndarray, reach: int) -> list[np.ndarray]:
        """The states, and then the new keys and values."""
        past_positions = np.where(np.arange(reach) < positions[:, :1], np.arange(reach), _UNUSED)
        hidden, *new = program.run(["hidden", *self._new], ids=ids, positions=positions, past_positions=past_positions)
        return [hidden.reshape(*ids.shape, -1), *new]

    def _without_a_cache(self, ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
        layers, _, heads, _, head_width = self.pool.held.shape
        self._load(self._prefill, (1, ids.shape[1]), np.zeros((layers, 1, heads, 1, head_width), np.float32), 1)
        rows = zip(ids[:, None], positions[:, None], strict=True)
        return np.concatenate([self._run(self._prefill, *row, reach=1)[0] for row in rows])

    def _with_the_pool(self, ids: np.ndarray, positions: np.ndarray, first: np.ndarray) -> np.ndarray:
        if ids.shape[1] == 1:
            return self._decode_step(ids, positions, int(first))
        self.pool.changes += 1
        rows = zip(ids[:, None], positions[:, None], itertools.count(int(first)))
        return np.concatenate([self._prefill_row(*row) for row in rows])

    def _prefill_row(self, ids: np.ndarray, positions: np.ndarray, row: int) -> np.ndarray:
        start, held = int(positions[0, 0]), self.pool.held[:, row : row + 1]
        self._load(self._prefill, ids.shape, held, max(1, start))
        hidden, *new = self._run(self._prefill, ids, positions, max(1, start))
        for whole, part in zip(held, new, strict=True):
            whole[:, :, start : start + ids.shape[1]] = part
        return hidden

    def _decode_step(self, ids: np.ndarray, positions: np.ndarray, first: int) -> np.ndarray:
        """The program keeps its own copy of these rows from token to token, and both get what is new."""
        reach, held = (
            (int(positions.max()) // _REACH_STEP + 1) * _REACH_STEP,
            self.pool.held[:, first : first + len(ids)],
        )
        if self._in_decode != (state := (first, len(ids), reach, self.pool.changes)):
            self._load(self._decode, ids.shape, held, reach)
            self._in_decode = state
        hidden, *new = self._run(self._decode, ids, positions, reach)
        rows, places, stacked = np.arange(len(ids)), positions[:, 0], np.stack(new)[:, :, :, 0]
        held[:, rows, :, places] = stacked.swapaxes(0, 1)
        for name, part in zip(self._past, stacked, strict=True):
            self._decode.input(name)[rows, :, places] = part
        return hidden
