"""Attention in NumPy, which reads a KV cache where it lies. TensorFlow and LiteRT would copy it first."""

import numpy as np


def mask_bias(positions: np.ndarray, window: int | None) -> np.ndarray:
    """Return what to add to the scores of tokens at `[rows, length]` positions, as `[rows, 1, 1, length, keys]`.

    The keys are those from position 0 to the last of `positions`.
    """
    distance = positions[:, None, None, :, None] - np.arange(positions.max() + 1)
    sees = distance >= 0
    if window is not None:
        sees &= distance < window
    return np.where(sees, np.float32(0), np.float32(-1e30))


def attend(queries: np.ndarray, keys: np.ndarray, values: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Compute what `kernels.plain` does. `bias` is from `mask_bias`, and keys past its end are not read."""
    rows, kv_heads, _, head_width = keys.shape
    length, reach = bias.shape[-2:]
    # Heads that share keys are stacked as if they were one longer text.
    stacked = queries.reshape(rows, kv_heads, -1, head_width) * head_width**-0.5
    scores = stacked @ keys[:, :, :reach].mT
    by_head = scores.reshape(rows, kv_heads, -1, length, reach)
    by_head += bias
    scores -= scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores, out=scores)
    mixed = (weights @ values[:, :, :reach]) / weights.sum(axis=-1, keepdims=True)
    return np.reshape(mixed, queries.shape)
