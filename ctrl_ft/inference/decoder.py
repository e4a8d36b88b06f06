"""Cached decoding as graphs, which the library, the server and the SavedModel all run.

A *sample* is one text being written. It takes one *row* of the model for each code that it mixes: two with guidance,
more in a blend. The graphs take any shapes, and are traced once. `decode` also has a form that XLA compiles, once for
each size of the pool. That one has no branch and a fixed number of steps, so a GPU never waits for the host within it.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ctrl_ft.inference import sampling
from ctrl_ft.inference.language_model import LanguageModel
from ctrl_ft.inference.pool import Pool
from ctrl_ft.inference.sampling import SamplingParams
from ctrl_ft.messages import console
from ctrl_ft.model.cache import KVCache
from ctrl_ft.model.plausibility import keep_plausible
from ctrl_ft.runtime.graphs import compiled, is_compiling, skipping, traced, writing
from ctrl_ft.tokenizers.base import Tokenizer

MAX_DECODE_STEPS, COMPILED_STEPS = 32, 8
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
    frequency_penalty: tf.Tensor
    presence_penalty: tf.Tensor
    seen: tf.Tensor  # `[samples, any]`: the text in each window, padded with -1.
    written: tf.Tensor  # The count of tokens so far.
    min_tokens: tf.Tensor
    is_healed: tf.Tensor  # Whether its first token must begin with a space.
    forbidden: tf.Tensor  # `[samples, any]`: whether a constraint rules out each token. It may have no columns.
    steps: tf.Tensor  # The most to add in this call.


class Offsets(NamedTuple):
    """Biases and penalty counts for single tokens."""

    places: tf.Tensor  # `[any, 2]`: a sample and a token.
    values: tf.Tensor  # To add.
    counts: tf.Tensor  # How often the token was written before this call, for the frequency and presence penalties.


NO_OFFSETS = Offsets(np.zeros((0, 2), np.int32), *np.zeros((2, 0), np.float32))


class Decoded(NamedTuple):
    tokens: tf.Tensor  # `[samples, most steps]`, and -1 from where the call stopped.
    hidden: tf.Tensor  # `[samples, most steps, width]`, without guidance.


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
    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, pool: Pool, answers_prompts: bool = False) -> None:
        """For a model that `answers_prompts`, a text opens after its prompt. For another, the prompt opens it."""
        self._model, self.pool, self._answers_prompts = model, pool, answers_prompts
        self._ends = tokenizer.ends
        # A conversation holds the end of every turn, so penalizing those would keep an answer from ending.
        self._spared = [*tokenizer.ends, *([] if tokenizer.newline is None else [tokenizer.newline])]
        # New codes lie outside the softmax. That leaves special tokens, and any rows that pad the vocabulary.
        ids = np.arange(model.architecture.vocabulary)
        banned = (ids >= len(tokenizer)) | np.isin(ids, tokenizer.banned)
        self._banned, self._unspaced = banned, ~np.isin(ids, tokenizer.spaced)
        self._is_end = np.isin(ids, tokenizer.ends)

        params = SamplingParams(_FLOATS, _INTS, _FLOATS, _FLOATS, _FLOATS, tf.TensorSpec([None], tf.uint32))
        mask = tf.TensorSpec([None, None], tf.bool)
        inputs = [
            Rows(_INTS, _INTS, _INTS, _FLOATS, _FLOATS),
            Samples(params, _FLOATS, _FLOATS, _FLOATS, _TABLE, _INTS, _INTS, _FLAGS, mask, _INTS),
            Offsets(tf.TensorSpec([None, 2], tf.int32), _FLOATS, _FLOATS),
        ]
        self.seeds = traced(sampling.sample_seeds, input_signature=[_INTS, _TABLE, _INTS])
        self.prefill = traced(self._prefill, input_signature=[_TABLE, _INTS, _COUNT, _COUNT])
        self.decode = traced(self._decode, input_signature=inputs)
        self.programs: dict[tuple[int, ...], Callable[..., Decoded]] = {}
        self._no_mask = functools.cache(lambda count: tf.zeros([count, len(tokenizer)], tf.bool))

    def compiled_decode(self, rows: Rows, samples: Samples, offsets: Offsets) -> Decoded:
        """`decode` as one call to the device, for a caller that keeps to a few shapes."""
        size = (*samples.seen.shape, len(offsets.values))
        if not samples.forbidden.size:  # This one stays on the device.
            samples = samples._replace(forbidden=self._no_mask(size[0]))
        is_new = size not in self.programs
        program = self.programs.setdefault(size, compiled(self._decode))
        with writing(self.pool.variables), console.waiting("Compiling the decoder") if is_new else nullcontext():
            return program(rows, samples, offsets)

    def _keep(self, tensors: Tensors) -> None:
        for variable, tensor in zip(self.pool.variables, tensors, strict=True):
            variable.assign(tensor, read_value=False)

    def _prefill(self, ids: tf.Tensor, lengths: tf.Tensor, first: tf.Tensor, chunk: tf.Tensor) -> None:
        """Into the rows of the pool from `first` on."""
        cache = KVCache(list(map(tf.identity, self.pool.variables)), tf.shape(ids)[1], first)
        self._keep(self.read(cache, ids, lengths, chunk))

    def _decode(self, rows: Rows, samples: Samples, offsets: Offsets) -> Decoded:
        tensors, (count, capacity) = list(map(tf.identity, self.pool.variables)), samples.seen.shape
        if is_compiling():
            tensors = [tf.ensure_shape(held, [count, None, held.shape[2] or capacity, None]) for held in tensors]
        decoded, tensors = self.write(KVCache(tensors, tf.shape(samples.seen)[1]), rows, samples, offsets)
        self._keep(tensors)
        return decoded

    def read(self, cache: KVCache, ids: tf.Tensor, lengths: tf.Tensor, chunk: tf.Tensor) -> Tensors:
        """Put the first `lengths` of `[rows, any]` ids into the cache, `chunk` at a time, and return its tensors."""

        def read_chunk(at: tf.Tensor, tensors: Tensors) -> tuple[tf.Tensor, Tensors]:
            part = ids[:, at : at + chunk]
            so_far = cache.holding(tensors, reach=at + tf.shape(part)[1], ends=lengths)
            self._model.hidden(part, tf.broadcast_to(at + tf.range(tf.shape(part)[1]), tf.shape(part)), cache=so_far)
            return at + chunk, so_far.tensors

        start = 0, cache.tensors
        return list(tf.while_loop(lambda at, _: at < tf.shape(ids)[1], read_chunk, start, parallel_iterations=1)[1])

    def write(self, cache: KVCache, rows: Rows, samples: Samples, offsets: Offsets) -> tuple[Decoded, Tensors]:
        """Until every sample has had its steps or has ended its text. The cache must have room."""
        model, params, count = self._model, samples.params, tf.size(samples.steps)
        # Logits are linear in the hidden state, so rows are mixed before the largest product and not after it.
        is_own = tf.range(count)[:, None] == rows.sample
        guided, plain = tf.where(is_own, rows.weight, 0.0), tf.where(is_own, rows.plain_weight, 0.0)
        penalty = tf.where(params.penalty == 0, 1.0, params.penalty)  # The original CTRL's way to turn it off.
        is_floored, is_penalized = tf.reduce_any(samples.plausibility > 0), tf.reduce_any(penalty != 1)

        is_counted = tf.reduce_any((samples.frequency_penalty != 0) | (samples.presence_penalty != 0))
        is_biased = is_counted | (tf.size(offsets.values) > 0)

        opens_plainly = (samples.plausibility > 0) & (tf.reduce_all(samples.seen < 0, 1) | self._answers_prompts)

        # These go before the floor, which could otherwise rule out every token that a constraint allows.
        unlisted = len(self._banned) - tf.shape(samples.forbidden)[1]
        forbidden = tf.pad(samples.forbidden, [[0, 0], [0, unlisted]]) | self._banned

        ends = rows.position + tf.gather(samples.steps, rows.sample)  # A compiled call runs on past these.

        def logits_of(hidden: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
            banned = ((samples.is_healed & (number == 0))[:, None] & self._unspaced) | forbidden
            banned |= (number < samples.min_tokens)[:, None] & self._is_end

            def unfloored() -> tf.Tensor:
                return tf.where(banned, -1e30, model.softmax.logits(tf.matmul(guided, hidden)))

            def floored() -> tf.Tensor:
                both = model.softmax.logits(tf.matmul(tf.concat([guided, plain], 0), hidden))
                halves = tf.where(banned, -1e30, both[:count]), tf.where(banned, -1e30, both[count:])
                return keep_plausible(*halves, samples.plausibility, opens_plainly & (number == 0))

            return skipping(is_floored, floored, unfloored)

        def adjusted(raw: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
            def penalized() -> tf.Tensor:
                seen = tf.concat([samples.seen, tokens], 1)
                return sampling.penalize(raw, tf.where(is_among(seen, self._spared), -1, seen), penalty)

            def biased() -> tf.Tensor:
                counts = sampling.counts_of(tokens, tf.shape(raw))
                counts = tf.tensor_scatter_nd_add(counts, offsets.places, offsets.counts)
                frequency, presence = samples.frequency_penalty[:, None], samples.presence_penalty[:, None]
                lowered = logits - frequency * counts - presence * tf.sign(counts)
                return tf.tensor_scatter_nd_add(lowered, offsets.places, offsets.values)

            logits = skipping(is_penalized, penalized, lambda: raw)
            return skipping(is_biased, biased, lambda: logits)

        def step(index: tf.Tensor, token: tf.Tensor, so_far: Decoded, tensors: Tensors) -> tuple[Any, ...]:
            held, number = cache.holding(tensors, ends=ends), samples.written + index
            hidden = model.hidden(token[:, None], (rows.position + index)[:, None], cache=held)[:, 0]
            drawn = sampling.sample(adjusted(logits_of(hidden, number), so_far.tokens), params, number)
            is_now = tf.range(most) == index
            decoded = Decoded(
                tf.where(is_now, drawn[:, None], so_far.tokens),
                tf.where(is_now[:, None], tf.matmul(plain, hidden)[:, None], so_far.hidden),
            )
            state = tf.gather(drawn, rows.sample), decoded, held.tensors
            return index + 1, *tf.nest.map_structure(
                lambda x, like: tf.ensure_shape(x, like.shape), state, (token, so_far, tensors)
            )

        def going(index: tf.Tensor, token: tf.Tensor, so_far: Decoded, tensors: Tensors) -> tf.Tensor:
            if is_compiling():
                return index < COMPILED_STEPS
            return tf.reduce_any((index < samples.steps) & ~tf.reduce_any(is_among(so_far.tokens, self._ends), 1))

        most = COMPILED_STEPS if is_compiling() else tf.reduce_max(samples.steps)
        start = Decoded(tf.fill([count, most], -1), tf.zeros([count, most, model.architecture.width]))
        *_, decoded, tensors = tf.while_loop(going, step, (0, rows.token, start, cache.tensors), parallel_iterations=1)
        return decoded, tensors
