"""Cached decoding as graphs, which the library, the server and the SavedModel all run.

A *sample* is one text being written. It takes one *row* of the model for each code that it mixes: two with guidance,
more in a blend. The graphs take any shapes, and are traced once. `decode` also has a form that XLA compiles, once for
each size of cache.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ctrl_ft.inference import sampling
from ctrl_ft.inference.sampling import SamplingParams
from ctrl_ft.messages import console
from ctrl_ft.model.cache import KVCache
from ctrl_ft.model.plausibility import keep_plausible
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.runtime.graphs import compiled, traced
from ctrl_ft.tokenizers.base import Tokenizer

MAX_DECODE_STEPS = 32
Tensors = list[tf.Tensor]
_INTS, _FLOATS = tf.TensorSpec([None], tf.int32), tf.TensorSpec([None], tf.float32)
_FLAGS = tf.TensorSpec([None], tf.bool)
_TABLE, _COUNT = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([], tf.int32)


class Rows(NamedTuple):
    """`[rows]` each."""

    token: tf.Tensor  # The newest token, which the cache does not hold yet.
    position: tf.Tensor
    sample: tf.Tensor
    weight: tf.Tensor  # Of this row's logits in its sample's.
    plain_weight: tf.Tensor  # The same without guidance.


class Samples(NamedTuple):
    """`[samples]` each, but `seen` and `forbidden`."""

    params: SamplingParams
    plausibility: tf.Tensor
    seen: tf.Tensor  # `[samples, any]`: the text in each window, padded with -1.
    written: tf.Tensor  # The count of tokens so far.
    min_tokens: tf.Tensor
    is_healed: tf.Tensor  # Whether its first token must begin with a space.
    forbidden: tf.Tensor  # `[samples, any]`: whether a constraint rules out each token. It may have no columns.
    steps: tf.Tensor  # The most to add in this call.


class Offsets(NamedTuple):
    """To add to some of the logits."""

    places: tf.Tensor  # `[any, 2]`: a sample and a token.
    values: tf.Tensor


NO_OFFSETS = Offsets(np.zeros((0, 2), np.int32), np.zeros(0, np.float32))


class Decoded(NamedTuple):
    tokens: tf.Tensor  # `[samples, MAX_DECODE_STEPS]`, and -1 from where the call stopped.
    hidden: tf.Tensor  # `[samples, width]`, of its last step and without guidance.
    cache: Tensors


def window_start(length: Any, room: int) -> Any:
    """Where the window starts in a text of `length` tokens, as an int or a tensor.

    It slides by half its size at a time, so the cache is rebuilt rarely, and at moments that no other sample affects.
    """
    stride = max(1, room // 2)
    excess = length - room + stride - 1
    return (excess + abs(excess)) // 2 // stride * stride  # max(excess, 0), in a form that tensors have too.


def is_among(ids: tf.Tensor, few: Sequence[int]) -> tf.Tensor:
    return functools.reduce(tf.logical_or, (ids == index for index in few), tf.zeros_like(ids, tf.bool))


class Decoder:
    def __init__(self, model: Transformer, tokenizer: Tokenizer) -> None:
        self._model = model
        self._ends = tokenizer.ends
        # A conversation holds the end of every turn, so penalizing those would keep an answer from ending.
        self._spared = [*tokenizer.ends, *([] if tokenizer.newline is None else [tokenizer.newline])]
        # New codes lie outside the softmax. That leaves special tokens, and any rows that pad the vocabulary.
        ids = np.arange(model.architecture.vocabulary)
        banned = (ids >= len(tokenizer)) | np.isin(ids, tokenizer.banned)
        self._banned, self._unspaced = banned, ~np.isin(ids, tokenizer.spaced)
        self._is_end = np.isin(ids, tokenizer.ends)

        self.cache_spec = cache = KVCache.spec(model.architecture, model.precision)
        params = SamplingParams(_FLOATS, _INTS, _FLOATS, _FLOATS, tf.TensorSpec([None], tf.uint32))
        inputs = [
            cache,
            Rows(_INTS, _INTS, _INTS, _FLOATS, _FLOATS),
            Samples(params, _FLOATS, _TABLE, _INTS, _INTS, _FLAGS, tf.TensorSpec([None, None], tf.bool), _INTS),
            Offsets(tf.TensorSpec([None, 2], tf.int32), _FLOATS),
        ]
        self.seeds = traced(sampling.sample_seeds, input_signature=[_INTS, _TABLE, _INTS])
        self.prefill = traced(self._prefill, input_signature=[_TABLE, _INTS, _COUNT])
        self.resize = traced(self._resize, input_signature=[cache, _INTS, _COUNT])
        self.join = traced(self._join, input_signature=[cache, cache])
        self.decode = traced(self._decode, input_signature=inputs)
        self.programs: dict[tuple[int, ...], Callable[..., Decoded]] = {}

    def compiled_decode(self, cache: Tensors, rows: Rows, samples: Samples) -> Decoded:
        """`decode` as one call to the device, for a caller that keeps to a few shapes."""
        size = (len(rows.token), *samples.seen.shape)
        if size in self.programs:
            return self.programs[size](cache, rows, samples)
        with console.waiting("Compiling the decoder"):
            program: Callable[..., Decoded] = compiled(functools.partial(self._decode, offsets=NO_OFFSETS))
            decoded = program(cache, rows, samples)
        self.programs[size] = program
        return decoded

    def _prefill(self, ids: tf.Tensor, lengths: tf.Tensor, chunk: tf.Tensor) -> Tensors:
        """The cache for the first `lengths` of `[rows, capacity]` ids. Only `chunk` of each row are read at a time."""

        def read(at: tf.Tensor, tensors: Tensors) -> tuple[tf.Tensor, Tensors]:
            cache, part = KVCache(tensors), ids[:, at : at + chunk]
            self._model.hidden(part, tf.broadcast_to(at + tf.range(tf.shape(part)[1]), tf.shape(part)), cache=cache)
            return at + chunk, cache.tensors

        empty = KVCache.empty(self._model.architecture, self._model.precision, *tf.unstack(tf.shape(ids))).tensors
        _, full = tf.while_loop(lambda at, _: at < tf.reduce_max(lengths), read, (0, empty), parallel_iterations=1)
        return KVCache(full).truncated(lengths).tensors

    def _resize(self, cache: Tensors, rows: tf.Tensor, capacity: tf.Tensor) -> Tensors:
        return KVCache(cache).resized(rows, capacity).tensors

    def _join(self, first: Tensors, second: Tensors) -> Tensors:
        return KVCache(first).joined(KVCache(second)).tensors

    def _decode(self, cache: Tensors, rows: Rows, samples: Samples, offsets: Offsets) -> Decoded:
        """Write until every sample has had its steps or has ended its text. The cache must have room."""
        model, params, count = self._model, samples.params, tf.size(samples.steps)
        # Logits are linear in the hidden state, so rows are mixed before the largest product and not after it.
        is_own = tf.range(count)[:, None] == rows.sample
        guided, plain = tf.where(is_own, rows.weight, 0.0), tf.where(is_own, rows.plain_weight, 0.0)
        penalty = tf.where(params.penalty == 0, 1.0, params.penalty)  # The original CTRL's way to turn it off.
        is_floored, is_penalized = tf.reduce_any(samples.plausibility > 0), tf.reduce_any(penalty != 1)

        # Guided, nearly every text from no prompt would open with the code's one most telling word.
        opens_plainly = (samples.plausibility > 0) & tf.reduce_all(samples.seen < 0, 1)

        # These go before the floor, which could otherwise rule out every token that a constraint allows.
        unlisted = len(self._banned) - tf.shape(samples.forbidden)[1]
        forbidden = tf.pad(samples.forbidden, [[0, 0], [0, unlisted]]) | self._banned

        def logits_of(hidden: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
            banned = ((samples.is_healed & (number == 0))[:, None] & self._unspaced) | forbidden
            banned |= (number < samples.min_tokens)[:, None] & self._is_end

            def unfloored() -> tf.Tensor:
                return tf.where(banned, -1e30, model.softmax.logits(tf.matmul(guided, hidden)))

            def floored() -> tf.Tensor:
                is_plain = opens_plainly & (number == 0)
                mixtures = tf.concat([tf.where(is_plain[:, None], plain, guided), plain], 0)
                both = model.softmax.logits(tf.matmul(mixtures, hidden))
                halves = tf.where(banned, -1e30, both[:count]), tf.where(banned, -1e30, both[count:])
                return keep_plausible(*halves, tf.where(is_plain, 0.0, samples.plausibility))

            return tf.cond(is_floored, floored, unfloored)

        def step(index: tf.Tensor, token: tf.Tensor, so_far: Decoded) -> tuple[tf.Tensor, tf.Tensor, Decoded]:
            cache = KVCache(so_far.cache)
            hidden = model.hidden(token[:, None], (rows.position + index)[:, None], cache=cache)[:, 0]
            raw = logits_of(hidden, samples.written + index)

            def penalized() -> tf.Tensor:
                seen = tf.concat([samples.seen, so_far.tokens], 1)
                return sampling.penalize(raw, tf.where(is_among(seen, self._spared), -1, seen), penalty)

            logits = tf.cond(is_penalized, penalized, lambda: raw)
            if offsets is not NO_OFFSETS:
                logits = tf.tensor_scatter_nd_add(logits, *offsets)
            drawn = sampling.sample(logits, params, samples.written + index)
            tokens = tf.where(tf.range(MAX_DECODE_STEPS) == index, drawn[:, None], so_far.tokens)
            state = tf.gather(drawn, rows.sample), Decoded(tokens, tf.matmul(plain, hidden), cache.tensors)
            return index + 1, *tf.nest.map_structure(
                lambda x, like: tf.ensure_shape(x, like.shape), state, (token, so_far)
            )

        def going(index: tf.Tensor, _: tf.Tensor, so_far: Decoded) -> tf.Tensor:
            return tf.reduce_any((index < samples.steps) & ~tf.reduce_any(is_among(so_far.tokens, self._ends), 1))

        start = Decoded(tf.fill([count, MAX_DECODE_STEPS], -1), tf.zeros([count, model.architecture.width]), cache)
        decoded: Decoded = tf.while_loop(going, step, (0, rows.token, start), parallel_iterations=1)[2]
        return decoded
