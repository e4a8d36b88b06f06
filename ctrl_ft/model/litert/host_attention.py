"""Attention in NumPy, which reads a KV cache where it lies. TensorFlow and LiteRT would copy it first.

For one new token in each row, the time goes to reading the cache. So rows that start alike, as those under one system
message do, read that start from one of them.
"""

from typing import NamedTuple

import numpy as np

_SHARED_STEP = 16  # A shared start is a multiple of so many tokens.
_LEAST_SPARED = 64  # Tokens that each group of rows must spare, on average, to be worth its own products.


class Starts(NamedTuple):
    """Groups of rows, which together are all of them. The rows of a group have the same first `length` tokens."""

    length: int = 0
    groups: tuple[np.ndarray, ...] = ()


def shared_starts(ids: np.ndarray) -> Starts:
    """Group the rows of `[rows, length]` ids by their start, at the length that spares the most reading."""
    best = Starts()
    most_spared = 0
    group_of = np.zeros(len(ids), np.int64)
    for length in range(_SHARED_STEP, ids.shape[1] + 1, _SHARED_STEP):
        traits = np.column_stack([group_of, ids[:, length - _SHARED_STEP : length]])
        distinct, group_of = np.unique(traits, axis=0, return_inverse=True)
        count = len(distinct)
        if count == len(ids):
            break
        spared = (len(ids) - count) * length
        if spared > max(most_spared, _LEAST_SPARED * count):
            most_spared = spared
            best = Starts(length, tuple(np.flatnonzero(group_of == group) for group in range(count)))
    return best


def mask_bias(positions: np.ndarray, window: int | None) -> np.ndarray:
    """Return what to add to the scores of tokens at `[rows, length]` positions, as `[rows, 1, 1, length, keys]`.

    The keys are those from position 0 to the last of `positions`.
    """
    distance = positions[:, None, None, :, None] - np.arange(positions.max() + 1)
    sees = distance >= 0
    if window is not None:
        sees &= distance < window
    return np.where(sees, np.float32(0), np.float32(-1e30))


def _by_group(left: np.ndarray, right: np.ndarray, starts: Starts) -> np.ndarray:
    """Return `left @ right` for arrays of `[rows, kv_heads]` matrices, if a group's rows are equal in `right`."""
    _, kv_heads, count, inner = left.shape
    product = np.empty((*left.shape[:3], right.shape[3]), np.float32)
    for rows in starts.groups:
        together = left[rows].swapaxes(0, 1).reshape(kv_heads, -1, inner) @ right[rows[0]]
        product[rows] = together.reshape(kv_heads, len(rows), count, -1).swapaxes(0, 1)
    return product


def attend(queries: np.ndarray, keys: np.ndarray, values: np.ndarray, bias: np.ndarray, starts: Starts) -> np.ndarray:
    """Compute what `kernels.plain` does. `bias` is from `mask_bias`, and keys past its end are not read."""
    rows, kv_heads, _, head_width = keys.shape
    length, reach = bias.shape[-2:]
    shared = slice(starts.length)
    own = slice(starts.length, reach)
    # Heads that share keys are stacked as if they were one longer text.
    stacked = queries.reshape(rows, kv_heads, -1, head_width) * head_width**-0.5

    scores = stacked @ keys[:, :, own].mT
    if starts.length:
        scores = np.concatenate([_by_group(stacked, keys[:, :, shared].mT, starts), scores], axis=-1)
    by_head = scores.reshape(rows, kv_heads, -1, length, reach)
    by_head += bias
    scores -= scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores, out=scores)

    mixed = weights[..., own] @ values[:, :, own]
    if starts.length:
        mixed += _by_group(weights[..., shared], values[:, :, shared], starts)
    return np.reshape(mixed / weights.sum(axis=-1, keepdims=True), queries.shape)
