"""Cached decoding as two graphs, which the library, the server and the SavedModel all run.

A *sample* is one text being written. It takes one *row* of the model for each code that it mixes: two with guidance,
more in a blend. Every dimension is dynamic, so each graph is traced once, whatever is asked of it.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ctrl_ft.inference import sampling
from ctrl_ft.inference.sampling import Knobs
from ctrl_ft.model.transformer import Memory, Transformer
from ctrl_ft.tokenizers.base import Tokenizer

_CAPACITY_STEP = 32
_INTS, _FLOATS = tf.TensorSpec([None], tf.int32), tf.TensorSpec([None], tf.float32)


class Rows(NamedTuple):
    """`[rows]` each."""

    token: tf.Tensor  # The newest token, which the cache does not hold yet.
    position: tf.Tensor
    sample: tf.Tensor
    weight: tf.Tensor  # Of this row's logits in its sample's.


def window_start(length: Any, room: int) -> Any:
    """Where the window starts in a text of `length` tokens, as an int or a tensor.

    It slides by half its size at a time, so the cache is rebuilt rarely, and at moments that no other sample affects.
    """
    stride = max(1, room // 2)
    excess = length - room + stride - 1
    return (excess + abs(excess)) // 2 // stride * stride  # max(excess, 0), in a form that tensors have too.


def resized(cache: list[Memory], capacity: tf.Tensor | int) -> list[Memory]:
    def resize(held: tf.Tensor) -> tf.Tensor:
        held = held[:, :, :capacity]
        return tf.pad(held, [[0, 0], [0, 0], [0, capacity - tf.shape(held)[2]], [0, 0]])

    return list(tf.nest.map_structure(resize, cache))


class Decoder:
    def __init__(self, model: Transformer, tokenizer: Tokenizer) -> None:
        self._model, shape = model, model.architecture
        self._end = -1 if tokenizer.end_of_text is None else tokenizer.end_of_text
        self._spared = -1 if tokenizer.newline is None else tokenizer.newline
        # New codes lie outside the softmax. That leaves <unk>, and any rows that pad the vocabulary.
        banned = (np.arange(shape.vocabulary) >= len(tokenizer)) | (np.arange(shape.vocabulary) == tokenizer.unknown)
        self._bans = np.where(banned, -1e30, 0).astype(np.float32) if banned.any() else None

        held = tf.TensorSpec([None, shape.heads, None, shape.width // shape.heads])
        self.cache_spec = [Memory(held, held) for _ in range(shape.layers)]
        table, count = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([], tf.int32)
        rows = Rows(_INTS, _INTS, _INTS, _FLOATS)
        knobs = Knobs(_FLOATS, _INTS, _FLOATS, _FLOATS, tf.TensorSpec([None], tf.uint32))
        self.prefill = tf.function(self._prefill, [table, _INTS], autograph=False)
        self.advance = tf.function(
            self._advance, [self.cache_spec, rows, knobs, table, _INTS, count, count], autograph=False
        )

    def _prefill(self, ids: tf.Tensor, lengths: tf.Tensor) -> list[Memory]:
        """The cache for the first `lengths` of `[rows, length]` ids."""
        is_text = tf.sequence_mask(lengths, tf.shape(ids)[1], tf.float32)[:, None, :, None]
        return list(tf.nest.map_structure(lambda held: held * is_text, self._model(ids)[1]))

    def _advance(
        self,
        cache: list[Memory],
        rows: Rows,
        knobs: Knobs,
        seen: tf.Tensor,
        written: tf.Tensor,
        steps: tf.Tensor,
        shown: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor, list[Memory]]:
        """Write up to `steps` more tokens for each sample, stopping once all have ended their text.

        `seen` is the text in each window, padded with -1, and `written` counts each sample's tokens so far. Returns
        the tokens `[samples, steps]`, the `shown` likeliest `[samples, steps, shown]`, and the cache.
        """
        samples = tf.shape(seen)[0]
        penalized = tf.reduce_any(knobs.penalty != 1)

        def step(
            index: tf.Tensor, token: tf.Tensor, cache: list[Memory], new: tf.Tensor, top: tf.Tensor
        ) -> tuple[Any, ...]:
            hidden, cache = self._model(token[:, None], (rows.position + index)[:, None], cache)
            # Logits are linear in the hidden state, so rows are mixed before the largest product and not after it.
            mixed = tf.math.unsorted_segment_sum(hidden[:, 0] * rows.weight[:, None], rows.sample, samples)
            raw = self._model.embedding.logits(mixed)
            raw = raw if self._bans is None else raw + self._bans

            def with_penalty() -> tf.Tensor:
                repeats = tf.concat([seen, new], 1)
                return sampling.penalize(raw, tf.where(repeats == self._spared, -1, repeats), knobs.penalty)

            logits = tf.cond(penalized, with_penalty, lambda: raw)
            drawn = sampling.sample(logits, knobs, written + index)
            top = tf.concat([top, tf.math.top_k(logits, shown).indices[:, None]], 1)
            return index + 1, tf.gather(drawn, rows.sample), cache, tf.concat([new, drawn[:, None]], 1), top

        def going(index: tf.Tensor, _: tf.Tensor, cache: list[Memory], new: tf.Tensor, top: tf.Tensor) -> tf.Tensor:
            return (index < steps) & ~tf.reduce_all(tf.reduce_any(new == self._end, 1))

        capacity = -(-(tf.reduce_max(rows.position) + steps) // _CAPACITY_STEP) * _CAPACITY_STEP
        cache = tf.cond(capacity == tf.shape(cache[0].keys)[2], lambda: cache, lambda: resized(cache, capacity))
        start = 0, rows.token, cache, tf.zeros([samples, 0], tf.int32), tf.zeros([samples, 0, shown], tf.int32)
        scalar, vector, matrix, cube = (tf.TensorShape([None] * rank) for rank in range(4))
        invariants = scalar, vector, self.cache_spec, matrix, cube
        _, _, cache, new, top = tf.while_loop(going, step, start, invariants, parallel_iterations=1)
        return new, top, cache
