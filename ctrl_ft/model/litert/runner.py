"""A model that LiteRT runs in stages, which the decoder and the scorer call as they call a `Transformer`."""

import numpy as np
import psutil
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from threadpoolctl import ThreadpoolController

from ctrl_ft.messages.streams import native_stderr_silenced
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.cache import KVCache
from ctrl_ft.model.litert.host_attention import Starts, attend, mask_bias, shared_starts
from ctrl_ft.model.litert.host_cache import HostPool
from ctrl_ft.model.litert.stages import stage_name
from ctrl_ft.runtime import machine

_MOST_THREADS = 8  # More would only wait for the memory.
_THREAD_POOLS = ThreadpoolController()


class _Softmax:
    def __init__(self, interpreter: Interpreter, vocabulary: int) -> None:
        self._signature = interpreter.get_signature_runner("logits")
        self._vocabulary = vocabulary

    def run(self, hidden: np.ndarray) -> np.ndarray:
        logits: np.ndarray = self._signature(hidden=hidden)["logits"]
        return logits

    def logits(self, hidden: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.numpy_function(self.run, [hidden], tf.float32), [None, self._vocabulary])


def _by_row(flat: np.ndarray, rows: int) -> np.ndarray:
    """`[1, heads, rows * length, head_width]` as `[rows, heads, length, head_width]`."""
    _, heads, _, head_width = flat.shape
    return flat.reshape(heads, rows, -1, head_width).swapaxes(0, 1)


def _end_to_end(by_row: np.ndarray) -> np.ndarray:
    """The reverse of `_by_row`."""
    _, heads, _, head_width = by_row.shape
    return by_row.swapaxes(0, 1).reshape(1, heads, -1, head_width)


class LiteModel:
    precision = "float32"

    def __init__(self, architecture: Architecture, file: bytes) -> None:
        """`file` is what `stages.converted` returns."""
        self.architecture = architecture
        self.pool = HostPool(architecture)
        self.bytes_held = 2 * len(file)  # XNNPACK packs a copy of each matrix.
        threads = min(machine.usable_cores(), psutil.cpu_count(logical=False) or _MOST_THREADS, _MOST_THREADS)
        with native_stderr_silenced():
            interpreter = Interpreter(model_content=file, num_threads=threads)
            interpreter.allocate_tensors()
        self._stages = [interpreter.get_signature_runner(stage_name(at)) for at in range(architecture.layers + 1)]
        self.softmax = _Softmax(interpreter, architecture.vocabulary)

        # A graph that LiteRT cannot run fails now, and not in the middle of a request.
        token = np.zeros((1, 1), np.int32)
        self.softmax.run(self._hidden(token, token)[0])

    def hidden(self, ids: tf.Tensor, positions: tf.Tensor | None = None, *, cache: KVCache | None = None) -> tf.Tensor:
        """As `Transformer.hidden`. `cache` only says which rows of the pool to use."""
        if positions is None:
            positions = tf.broadcast_to(tf.range(tf.shape(ids)[1]), tf.shape(ids))
        arguments = [ids, positions] if cache is None else [ids, positions, cache.first]
        states = tf.numpy_function(self._hidden, arguments, tf.float32)
        return tf.ensure_shape(states, [*ids.shape, self.architecture.width])

    @_THREAD_POOLS.wrap(limits=1, user_api="blas")  # NumPy's threads and LiteRT's would spin against each other.
    def _hidden(self, ids: np.ndarray, positions: np.ndarray, first: int | None = None) -> np.ndarray:
        """Run the stages, with attention between them. With `first`, use the pool's rows from that one on."""
        rows = len(ids)
        row_indices = np.arange(rows)[:, None]
        blocks = self.architecture.blocks
        biases = {window: mask_bias(positions, window) for window in {block.window for block in blocks}}
        flat_positions = positions.reshape(1, -1)
        starts = Starts()
        if first is not None:
            held_ids = self.pool.ids(slice(first, first + rows))
            held_ids[row_indices, positions] = ids
            starts = shared_starts(held_ids[:, : positions.min()])

        results = self._stages[0](ids=ids.reshape(1, -1), positions=flat_positions)
        for index, block in enumerate(blocks):
            queries, *states = (_by_row(results[name], rows) for name in ("queries", "keys", "values"))
            if first is not None:
                cached = self.pool.of_block(index, slice(first, first + rows))
                for held, new in zip(cached, states, strict=True):
                    held[row_indices, :, positions] = new.swapaxes(1, 2)
                states = cached
            keys, values = states
            mixed = attend(queries, keys, values, biases[block.window], starts)
            results = self._stages[index + 1](x=results["x"], mixed=_end_to_end(mixed), positions=flat_positions)
        return np.reshape(results["hidden"], (*ids.shape, -1))
