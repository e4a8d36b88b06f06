"""Generate a batch within one TensorFlow graph: what `Engine` does in Python around the calls of its decoder."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ctrl_ft.control.codes import Codes
from ctrl_ft.exports.saved_model.graph_codes import GraphCodes
from ctrl_ft.inference import sampling
from ctrl_ft.inference.decoder import MAX_DECODE_STEPS, NO_OFFSETS, Rows, Samples, Tensors, is_among, window_start
from ctrl_ft.inference.engine import Engine
from ctrl_ft.model.cache import KVCache, resized

_PREFILL_CHUNK = 256  # Tokens of a prompt that are prefilled at once.

# The kinds of prefix that a row can have, in the order in which `_guided_rows` stacks them.
_PLAIN = 0
_BASELINE = 1
_DISTILLED = 2


class Batch(NamedTuple):
    """The samples that a caller asks for."""

    ids: tf.Tensor  # `[samples, length]`: the prompts, padded with -1.
    control_code: tf.Tensor  # `[samples]`, as the caller spelled them.
    conditions: tf.RaggedTensor  # Those codes, as `GraphCodes.find` returns them.
    is_healed: tf.Tensor  # `[samples]`: whether the first new token must begin with a space.


class _GuidedRows(NamedTuple):
    """The rows that the model runs: for each sample one under its code and one under its baseline, or only one."""

    is_distilled: tf.Tensor  # `[samples]`
    guidance: tf.Tensor  # `[samples]`
    weights: tf.Tensor  # `[2 * samples]`: of each possible row's logits in its sample's.
    plain_weights: tf.Tensor  # The same without guidance.
    is_used: tf.Tensor  # `[2 * samples]`: a row whose weight is zero is not run.
    sample: tf.Tensor  # `[rows]`: the sample that each row that is run belongs to.
    prefixes: tf.RaggedTensor  # `[rows, length]`: the ids of its codes.


def _interleaved(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.stack([first, second], 1), [-1])


def _guided_rows(
    codes: Codes, graph_codes: GraphCodes, conditions: tf.RaggedTensor, asked_guidance: tf.Tensor, count: tf.Tensor
) -> _GuidedRows:
    """Settle the guidance of `count` samples, and lay out their rows. A negative guidance asks for the default."""
    has_code = conditions.row_lengths() > 0
    is_default = asked_guidance < 0
    is_distilled = is_default & graph_codes.are_distilled(conditions)
    guidance = tf.where(is_default, codes.default_guidance, asked_guidance)
    guidance = tf.where(is_distilled, 1.0, guidance)
    guidance = tf.where(has_code, guidance, 0.0)
    unguided = tf.cast(has_code, tf.float32)
    weights = _interleaved(guidance, 1 - guidance)
    plain_weights = _interleaved(unguided, 1 - unguided)
    is_used = weights != 0
    sample = tf.repeat(tf.range(count), 2)[is_used]

    no_code = codes.window(None)
    baselines = graph_codes.baseline(conditions)
    prefixes_by_kind = [
        graph_codes.window(conditions, no_code),
        graph_codes.window(baselines, no_code),
        graph_codes.window(conditions, no_code, distilled=True),
    ]
    stacked = tf.concat(prefixes_by_kind, 0)
    kinds = _interleaved(tf.where(is_distilled, _DISTILLED, _PLAIN), tf.fill([count], _BASELINE))
    prefixes = tf.gather(stacked, kinds[is_used] * count + sample)
    return _GuidedRows(is_distilled, guidance, weights, plain_weights, is_used, sample, prefixes)


def _prompts(ids: tf.Tensor, guided: _GuidedRows, opening: int, count: tf.Tensor) -> tf.RaggedTensor:
    """The prompts without their padding. One gets the token `opening` if a row of it would else have no token."""
    prompts = tf.ragged.boolean_mask(ids, ids >= 0)
    shortest_prefix = tf.math.segment_min(guided.prefixes.row_lengths(), guided.sample)
    is_bare = prompts.row_lengths() + shortest_prefix == 0
    openings = tf.ragged.boolean_mask(tf.fill([count, 1], opening), is_bare[:, None])
    return tf.concat([prompts, openings], 1)


def _earlier_copies(batch: Batch, count: tf.Tensor) -> tf.Tensor:
    """For each sample, how many before it have the same prompt and code. Such copies need different seeds."""
    same_ids = tf.reduce_all(batch.ids[:, None] == batch.ids, 2)
    same_code = batch.control_code[:, None] == batch.control_code
    same_healing = batch.is_healed[:, None] == batch.is_healed
    is_earlier = tf.range(count)[:, None] > tf.range(count)
    return tf.reduce_sum(tf.cast(same_ids & same_code & same_healing & is_earlier, tf.int32), 1)


def generate(engine: Engine, graph_codes: GraphCodes, batch: Batch, scalars: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """Sample a continuation of each prompt. Return `[samples, new tokens]` ids, with -1 from an end token onward.

    `scalars` are the sampling settings. A text that outgrows the context slides through it, and keeps its codes.
    """
    source = engine.source
    ends = source.tokenizer.ends
    room = source.architecture.context - source.codes.longest
    count = tf.shape(batch.ids)[0]
    guided = _guided_rows(source.codes, graph_codes, batch.conditions, scalars["guidance"], count)
    prompts = _prompts(batch.ids, guided, source.opening, count)

    seeds = sampling.sample_seeds(scalars["seed"], prompts.to_tensor(-1), _earlier_copies(batch, count))
    settings = {name: tf.fill([count], scalars[name]) for name in ("temperature", "top_k", "top_p", "penalty")}
    min_p = tf.where(guided.is_distilled, source.codes.distilled_min_p, 0.0)
    params = sampling.SamplingParams(**settings, min_p=min_p, seed=seeds)
    plausibility = tf.where(guided.guidance > 1, source.codes.default_plausibility, 0.0)
    cache_specs = KVCache.spec(source.architecture, engine.model.precision)

    def decode(new: tf.Tensor, cached_starts: tf.Tensor, cache: Tensors) -> tuple[Any, ...]:
        """Add some tokens to `new`. `cached_starts` is where in each text the window in the cache begins."""
        ids = tf.concat([prompts, new], 1)
        generated = tf.shape(new)[1]
        starts = window_start(ids.row_lengths(), room)
        texts = tf.ragged.boolean_mask(ids, tf.ragged.range(ids.row_lengths()) >= starts[:, None])
        windows = tf.concat([guided.prefixes, tf.gather(texts, guided.sample)], 1)
        table = windows.to_tensor()
        seen = texts.to_tensor(-1)
        last = tf.cast(windows.row_lengths(), tf.int32) - 1

        def prefill() -> Tensors:
            row_count, length = tf.unstack(tf.shape(table))
            return engine.decoder.read(KVCache.empty(cache_specs, row_count, length), table, last, _PREFILL_CHUNK)

        is_cache_valid = tf.reduce_all(starts == cached_starts)
        cache = tf.cond(is_cache_valid, lambda: cache, prefill)
        rows = Rows(
            token=tf.gather(table, last, batch_dims=1),
            position=last,
            sample=guided.sample,
            weight=guided.weights[guided.is_used],
            plain_weight=guided.plain_weights[guided.is_used],
        )
        until_window_slides = room + 1 - tf.shape(seen)[1]
        steps = tf.reduce_min([MAX_DECODE_STEPS, until_window_slides, scalars["max_tokens"] - generated])
        capacity = tf.reduce_max(last) + steps
        samples = Samples(
            params,
            plausibility,
            frequency_penalty=tf.zeros([count]),
            presence_penalty=tf.zeros([count]),
            seen=seen,
            written=tf.fill([count], generated),
            min_tokens=tf.fill([count], 0),
            is_healed=batch.is_healed,
            forbidden=tf.zeros([count, 0], tf.bool),
            steps=tf.fill([count], steps),
        )
        grown = [resized(part, spec, tf.size(last), capacity) for part, spec in zip(cache, cache_specs, strict=True)]
        decoded, cache = engine.decoder.write(KVCache(grown, capacity), rows, samples, NO_OFFSETS)
        return tf.concat([new, decoded.tokens], 1), starts, cache

    def is_unfinished(new: tf.Tensor, *_: Any) -> tf.Tensor:
        has_tokens_left = tf.shape(new)[1] < scalars["max_tokens"]
        has_ended = tf.reduce_any(is_among(new, ends), 1)
        return has_tokens_left & ~tf.reduce_all(has_ended)

    empty_cache = [tf.zeros([size or 0 for size in spec.shape], spec.dtype) for spec in cache_specs]
    no_tokens = tf.zeros([count, 0], tf.int32)
    nothing_cached = tf.fill([count], np.int64(-1))  # No window starts there, so the first pass prefills.
    start = (no_tokens, nothing_cached, empty_cache)
    shapes = (tf.TensorShape([None, None]), tf.TensorShape([None]), cache_specs)
    new, _, _ = tf.while_loop(is_unfinished, decode, start, shapes, parallel_iterations=1)
    is_before_end = tf.cumsum(tf.cast(is_among(new, ends), tf.int32), 1) == 0
    return tf.where(is_before_end, new, -1)
