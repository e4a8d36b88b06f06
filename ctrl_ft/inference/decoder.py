"""Cached decoding as graphs, which the library, the server and the SavedModel all run.

A *sample* is one text being generated. It takes one *row* of the model for each code that it mixes: two with guidance,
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

MAX_DECODE_STEPS = 32  # Tokens that one call of `decode` adds to a sample.
COMPILED_STEPS = 8  # The same for the compiled form, which always runs them all.
_MASKED = -1e30  # The logit of a token that must not be sampled.

Tensors = list[tf.Tensor]
_SCALAR = tf.TensorSpec([], tf.int32)
_INTS = tf.TensorSpec([None], tf.int32)
_FLOATS = tf.TensorSpec([None], tf.float32)
_BOOLS = tf.TensorSpec([None], tf.bool)
_IDS = tf.TensorSpec([None, None], tf.int32)


class Rows(NamedTuple):
    """The state of each row of the model at the start of a call. Every field is `[rows]`."""

    token: tf.Tensor  # The newest token, which the cache does not hold yet.
    position: tf.Tensor  # Of that token.
    sample: tf.Tensor  # The index of the sample that the row belongs to.
    weight: tf.Tensor  # Of this row's logits in its sample's.
    plain_weight: tf.Tensor  # The same without guidance.


class Samples(NamedTuple):
    """The settings and the progress of each sample. Every field is `[samples]`, except `seen` and `forbidden`."""

    params: SamplingParams
    plausibility: tf.Tensor  # A min-p on the distribution without guidance.
    frequency_penalty: tf.Tensor
    presence_penalty: tf.Tensor
    seen: tf.Tensor  # `[samples, length]`: the text in each window, padded with -1.
    written: tf.Tensor  # How many tokens have been generated so far.
    min_tokens: tf.Tensor
    is_healed: tf.Tensor  # Whether its first token must begin with a space.
    forbidden: tf.Tensor  # `[samples, vocabulary]`: whether a constraint rules out each token. It may have no columns.
    steps: tf.Tensor  # The most tokens to add in this call.


class Offsets(NamedTuple):
    """Logit biases and penalty counts, as a sparse list with an entry for each sample and token that has one."""

    places: tf.Tensor  # `[entries, 2]`: a sample and a token.
    values: tf.Tensor  # To add to the logit.
    counts: tf.Tensor  # How often the token was generated before this call, for the frequency and presence penalties.


NO_OFFSETS = Offsets(np.zeros((0, 2), np.int32), np.zeros(0, np.float32), np.zeros(0, np.float32))

_DECODE_SIGNATURE = [
    Rows(token=_INTS, position=_INTS, sample=_INTS, weight=_FLOATS, plain_weight=_FLOATS),
    Samples(
        SamplingParams(
            temperature=_FLOATS,
            top_k=_INTS,
            top_p=_FLOATS,
            min_p=_FLOATS,
            penalty=_FLOATS,
            seed=tf.TensorSpec([None], tf.uint32),
        ),
        plausibility=_FLOATS,
        frequency_penalty=_FLOATS,
        presence_penalty=_FLOATS,
        seen=_IDS,
        written=_INTS,
        min_tokens=_INTS,
        is_healed=_BOOLS,
        forbidden=tf.TensorSpec([None, None], tf.bool),
        steps=_INTS,
    ),
    Offsets(places=tf.TensorSpec([None, 2], tf.int32), values=_FLOATS, counts=_FLOATS),
]


class Decoded(NamedTuple):
    """What one call of the decoder generated."""

    tokens: tf.Tensor  # `[samples, steps]`, and -1 from where the call stopped.
    hidden: tf.Tensor  # `[samples, steps, width]`: the states that predicted them, without guidance.


def window_start(length: Any, room: int) -> Any:
    """Return where a sliding window of `room` tokens starts in a text of `length` tokens, as an int or a tensor.

    It slides by half its size at a time, so the cache is rebuilt rarely, and at moments that no other sample affects.
    """
    stride = max(1, room // 2)
    excess = length - room + stride - 1
    excess = (excess + abs(excess)) // 2  # max(excess, 0), in a form that tensors have too.
    return excess // stride * stride


def is_among(ids: tf.Tensor, few: Sequence[int]) -> tf.Tensor:
    """Return whether each of `ids` is in the short list `few`, as `np.isin` would."""
    return functools.reduce(tf.logical_or, (ids == index for index in few), tf.zeros_like(ids, tf.bool))


class Decoder:
    """The graphs that prefill a KV cache and generate tokens from it.

    `read` and `write` work on any cache. `prefill` and `decode` are their traced forms, which use the one in `pool`.
    """

    def __init__(self, model: LanguageModel, tokenizer: Tokenizer, pool: Pool, answers_prompts: bool = False) -> None:
        """`answers_prompts` says that a new text begins after the prompt. Otherwise the prompt is the text's start."""
        self.pool = pool
        self._model = model
        self._answers_prompts = answers_prompts
        self._ends = tokenizer.ends
        # A conversation holds the end of every turn, so penalizing those would keep an answer from ending.
        self._never_penalized = list(tokenizer.ends)
        if tokenizer.newline is not None:
            self._never_penalized.append(tokenizer.newline)

        ids = np.arange(model.architecture.vocabulary)
        # New codes lie outside the softmax. That leaves special tokens to ban, and any rows that pad the vocabulary.
        self._is_banned = (ids >= len(tokenizer)) | np.isin(ids, tokenizer.banned)
        self._is_unspaced = ~np.isin(ids, tokenizer.spaced)
        self._is_end = np.isin(ids, tokenizer.ends)

        self.seeds = traced(sampling.sample_seeds, input_signature=[_INTS, _IDS, _INTS])
        self.prefill = traced(self._prefill, input_signature=[_IDS, _INTS, _SCALAR, _SCALAR, _SCALAR])
        self.decode = traced(self._decode, input_signature=_DECODE_SIGNATURE)
        self.programs: dict[tuple[int, ...], Callable[..., Decoded]] = {}
        self._no_mask = functools.cache(lambda count: tf.zeros([count, len(tokenizer)], tf.bool))

    def compiled_decode(self, rows: Rows, samples: Samples, offsets: Offsets) -> Decoded:
        """Run `decode` as one XLA program. Each new shape compiles another, so the caller must keep to a few."""
        count, capacity = samples.seen.shape
        size = (count, capacity, len(offsets.values))
        if not samples.forbidden.size:
            samples = samples._replace(forbidden=self._no_mask(count))  # That mask stays on the device.
        is_new = size not in self.programs
        program = self.programs.setdefault(size, compiled(self._decode))
        notice = console.waiting("Compiling the decoder") if is_new else nullcontext()
        with writing(self.pool.variables), notice:
            return program(rows, samples, offsets)

    def _pool_tensors(self) -> Tensors:
        return [tf.identity(variable) for variable in self.pool.variables]

    def _store_in_pool(self, tensors: Tensors) -> None:
        for variable, tensor in zip(self.pool.variables, tensors, strict=True):
            variable.assign(tensor, read_value=False)

    def _prefill(
        self, ids: tf.Tensor, lengths: tf.Tensor, first: tf.Tensor, chunk: tf.Tensor, start: tf.Tensor
    ) -> None:
        """Prefill `[rows, length]` ids into the rows of the pool from row `first` on, which hold `start` of them."""
        cache = KVCache(self._pool_tensors(), tf.shape(ids)[1], first)
        self._store_in_pool(self.read(cache, ids, lengths, chunk, start))

    def _decode(self, rows: Rows, samples: Samples, offsets: Offsets) -> Decoded:
        """Generate the next tokens of each sample from the cache in the pool, and update the pool."""
        tensors = self._pool_tensors()
        if is_compiling():
            count, capacity = samples.seen.shape
            tensors = [tf.ensure_shape(held, [count, None, held.shape[2] or capacity, None]) for held in tensors]
        cache = KVCache(tensors, tf.shape(samples.seen)[1])
        decoded, tensors = self.write(cache, rows, samples, offsets)
        self._store_in_pool(tensors)
        return decoded

    def read(self, cache: KVCache, ids: tf.Tensor, lengths: tf.Tensor, chunk: tf.Tensor, start: Any = 0) -> Tensors:
        """Prefill the cache with the first `lengths` of `[rows, length]` ids, `chunk` at a time. Return its tensors.

        The cache must hold the first `start` tokens of each row already.
        """

        def has_more(at: tf.Tensor, tensors: Tensors) -> tf.Tensor:
            return at < tf.shape(ids)[1]

        def read_chunk(at: tf.Tensor, tensors: Tensors) -> tuple[tf.Tensor, Tensors]:
            part = ids[:, at : at + chunk]
            so_far = cache.with_context(tensors, reach=at + tf.shape(part)[1], ends=lengths)
            positions = tf.broadcast_to(at + tf.range(tf.shape(part)[1]), tf.shape(part))
            self._model.hidden(part, positions, cache=so_far)
            return at + chunk, so_far.tensors

        _, tensors = tf.while_loop(has_more, read_chunk, (start, cache.tensors), parallel_iterations=1)
        return list(tensors)

    def write(self, cache: KVCache, rows: Rows, samples: Samples, offsets: Offsets) -> tuple[Decoded, Tensors]:
        """Generate until every sample has had its steps or has ended. Return the tokens and the cache's new tensors.

        The cache must have room for them.
        """
        count = tf.size(samples.steps)
        # Logits are linear in the hidden state, so rows are mixed before the largest product and not after it.
        is_own_row = tf.range(count)[:, None] == rows.sample
        guided = tf.where(is_own_row, rows.weight, 0.0)
        plain = tf.where(is_own_row, rows.plain_weight, 0.0)
        masked_logits = self._masked_logits_function(samples, guided, plain, count)
        with_penalties = self._penalties_function(samples, offsets)
        ends = rows.position + tf.gather(samples.steps, rows.sample)  # A compiled call runs on past these.
        max_steps = COMPILED_STEPS if is_compiling() else tf.reduce_max(samples.steps)

        def step(index: tf.Tensor, token: tf.Tensor, so_far: Decoded, tensors: Tensors) -> tuple[Any, ...]:
            held = cache.with_context(tensors, ends=ends)
            generated = samples.written + index
            hidden = self._model.hidden(token[:, None], (rows.position + index)[:, None], cache=held)[:, 0]
            logits = with_penalties(masked_logits(hidden, generated), so_far.tokens)
            sampled = sampling.sample(logits, samples.params, generated)

            is_this_step = tf.range(max_steps) == index
            decoded = Decoded(
                tokens=tf.where(is_this_step, sampled[:, None], so_far.tokens),
                hidden=tf.where(is_this_step[:, None], tf.matmul(plain, hidden)[:, None], so_far.hidden),
            )
            before = (token, so_far, tensors)
            after = (tf.gather(sampled, rows.sample), decoded, held.tensors)
            return index + 1, *tf.nest.map_structure(lambda new, old: tf.ensure_shape(new, old.shape), after, before)

        def has_more(index: tf.Tensor, token: tf.Tensor, so_far: Decoded, tensors: Tensors) -> tf.Tensor:
            if is_compiling():
                return index < COMPILED_STEPS
            has_steps_left = index < samples.steps
            has_ended = tf.reduce_any(is_among(so_far.tokens, self._ends), 1)
            return tf.reduce_any(has_steps_left & ~has_ended)

        empty = Decoded(tf.fill([count, max_steps], -1), tf.zeros([count, max_steps, self._model.architecture.width]))
        start = (0, rows.token, empty, cache.tensors)
        *_, decoded, tensors = tf.while_loop(has_more, step, start, parallel_iterations=1)
        return decoded, tensors

    def _masked_logits_function(
        self, samples: Samples, guided: tf.Tensor, plain: tf.Tensor, count: tf.Tensor
    ) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
        """Return a function that gives guided `[samples, vocabulary]` logits, with banned and implausible ones masked.

        It takes `[rows, width]` hidden states, and how many tokens each sample has generated. `guided` and `plain` are
        `[samples, rows]` mixing weights. What is the same at every step is computed here, outside the loop.
        """
        softmax = self._model.softmax
        has_cutoff = tf.reduce_any(samples.plausibility > 0)
        starts_a_text = tf.reduce_all(samples.seen < 0, 1) | self._answers_prompts
        starts_unguided = (samples.plausibility > 0) & starts_a_text
        # These go before the plausibility cutoff, which could otherwise rule out every token that a constraint allows.
        unlisted = len(self._is_banned) - tf.shape(samples.forbidden)[1]
        forbidden = tf.pad(samples.forbidden, [[0, 0], [0, unlisted]]) | self._is_banned

        def masked_logits(hidden: tf.Tensor, generated: tf.Tensor) -> tf.Tensor:
            needs_a_space = samples.is_healed & (generated == 0)
            banned = (needs_a_space[:, None] & self._is_unspaced) | forbidden
            banned |= (generated < samples.min_tokens)[:, None] & self._is_end

            def without_cutoff() -> tf.Tensor:
                return tf.where(banned, _MASKED, softmax.logits(tf.matmul(guided, hidden)))

            def with_cutoff() -> tf.Tensor:
                both = softmax.logits(tf.matmul(tf.concat([guided, plain], 0), hidden))
                guided_logits = tf.where(banned, _MASKED, both[:count])
                plain_logits = tf.where(banned, _MASKED, both[count:])
                is_opening = starts_unguided & (generated == 0)
                return keep_plausible(guided_logits, plain_logits, samples.plausibility, is_opening)

            return skipping(has_cutoff, with_cutoff, without_cutoff)

        return masked_logits

    def _penalties_function(self, samples: Samples, offsets: Offsets) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
        """Return a function that applies the repetition, frequency and presence penalties and the logit biases.

        It takes `[samples, vocabulary]` logits, and the `[samples, steps]` tokens of this call so far. What is the same
        at every step is computed here, outside the loop.
        """
        # A penalty of 0 is the original CTRL's way to turn it off.
        penalty = tf.where(samples.params.penalty == 0, 1.0, samples.params.penalty)
        is_penalized = tf.reduce_any(penalty != 1)
        is_counted = tf.reduce_any((samples.frequency_penalty != 0) | (samples.presence_penalty != 0))
        is_biased = is_counted | (tf.size(offsets.values) > 0)

        def with_repetition_penalty(logits: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
            seen = tf.concat([samples.seen, tokens], 1)
            seen = tf.where(is_among(seen, self._never_penalized), -1, seen)
            return sampling.penalize(logits, seen, penalty)

        def with_biases(logits: tf.Tensor, tokens: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
            counts = sampling.counts_of(tokens, shape)
            counts = tf.tensor_scatter_nd_add(counts, offsets.places, offsets.counts)
            frequency = samples.frequency_penalty[:, None]
            presence = samples.presence_penalty[:, None]
            lowered = logits - frequency * counts - presence * tf.sign(counts)
            return tf.tensor_scatter_nd_add(lowered, offsets.places, offsets.values)

        def with_penalties(raw: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
            logits = skipping(is_penalized, lambda: with_repetition_penalty(raw, tokens), lambda: raw)
            return skipping(is_biased, lambda: with_biases(logits, tokens, tf.shape(raw)), lambda: logits)

        return with_penalties
