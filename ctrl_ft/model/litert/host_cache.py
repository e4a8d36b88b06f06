"""The KV cache of a model that LiteRT runs, in NumPy arrays."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ctrl_ft.model.architecture import Architecture


class HostPool:
    """The keys and values of every block, each as `[rows, kv_heads, capacity, head_width]`, and the tokens' ids."""

    def __init__(self, architecture: Architecture) -> None:
        self.variables: Sequence[tf.Variable] = ()
        empty = np.zeros((0, architecture.kv_heads, 0, architecture.head_width), np.float32)
        self._held = [empty] * (2 * architecture.layers)
        self._held.append(np.zeros((0, 1, 0, 1), np.int32))  # In the same form, the ids go wherever their states do.

    def resize(self, rows: int, capacity: int) -> None:
        # One by one, so that the old and the new are never both whole.
        for index, held in enumerate(self._held):
            kept = held[:rows, :, :capacity]
            kept_rows, heads, kept_tokens, head_width = kept.shape
            self._held[index] = np.zeros((rows, heads, capacity, head_width), held.dtype)
            self._held[index][:kept_rows, :, :kept_tokens] = kept

    def copy(self, sources: np.ndarray, targets: np.ndarray) -> None:
        for held in self._held:
            for source, target in zip(sources, targets, strict=True):
                held[target] = held[source]

    def read(self, row: int, length: int) -> Sequence[np.ndarray]:
        return [held[row, :, :length].copy() for held in self._held]

    def write(self, row: int, states: Sequence[np.ndarray], length: int) -> None:
        for held, state in zip(self._held, states, strict=True):
            held[row, :, :length] = state[:, :length]

    def of_block(self, block: int, rows: slice) -> list[np.ndarray]:
        """Return views of the keys and of the values that some rows have in a block."""
        return [held[rows] for held in self._held[2 * block : 2 * block + 2]]

    def ids(self, rows: slice) -> np.ndarray:
        """Return a `[rows, capacity]` view of the ids of the tokens that some rows hold."""
        return self._held[-1][rows, 0, :, 0]
