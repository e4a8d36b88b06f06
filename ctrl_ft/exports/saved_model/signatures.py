"""What a SavedModel offers: text in and text out, through the library's own decoder and scorer."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from ctrl_ft.exports.saved_model.graph_codes import GraphCodes
from ctrl_ft.exports.saved_model.graph_tokenizer import GraphTokenizer
from ctrl_ft.inference import sampling
from ctrl_ft.inference.decoder import MAX_DECODE_STEPS, NO_OFFSETS, Rows, Samples, Tensors, is_among, window_start
from ctrl_ft.inference.engine import Engine
from ctrl_ft.model.cache import KVCache, resized
from ctrl_ft.settings import config

_CHUNK = 256  # Of a prompt, read at once.
SCALARS = {"max_tokens": tf.int32, "top_k": tf.int32, "seed": tf.int32}
SCALARS |= dict.fromkeys(("temperature", "top_p", "penalty", "guidance"), tf.float32)
MODELS_OWN = -1.0  # As a guidance: the distilled codes where there are some, and else the model's default.
Outputs = dict[str, tf.Tensor]


class Signatures:
    """The methods on ids take and give `[batch, length]`, padded with -1. Those on text need `tokenizer`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._source = engine, engine.source
        self.codes = GraphCodes(engine.source.codes)
        self.defaults = vars(config.Sampling(seed=0)) | {"guidance": MODELS_OWN}

    @functools.cached_property
    def tokenizer(self) -> GraphTokenizer:
        return GraphTokenizer(self._source.tokenizer)

    def generate(self, prompt: tf.Tensor, control_code: tf.Tensor, **scalars: tf.Tensor) -> Outputs:
        is_healed = tf.strings.substr("." + prompt, -1, 1) == " "
        is_healed &= self._source.layout.heals
        spaces = tf.cast(is_healed, tf.int32)
        given = tf.strings.substr(prompt, spaces * 0, tf.strings.length(prompt) - spaces)
        new = self._generate(self.tokenizer.encode(given).to_tensor(-1), control_code, is_healed, scalars)
        text = self.tokenizer.decode(tf.ragged.boolean_mask(new, new >= 0), prompt)
        text = tf.where(is_healed, tf.strings.regex_replace(text, "^ ", ""), text)
        return {"text": tf.strings.regex_replace(text, r"\x{fffd}+$", "")}

    def score(self, text: tf.Tensor, control_code: tf.Tensor) -> Outputs:
        return self.score_ids(self.tokenizer.encode(text).to_tensor(-1), control_code)

    def _codes(self, control_code: tf.Tensor, ids: tf.Tensor) -> tf.RaggedTensor:
        check = tf.Assert(tf.shape(ids)[0] == tf.size(control_code), ["Pass one control_code for each text."])
        with tf.control_dependencies([check]):
            return self.codes.find(tf.identity(control_code))

    def generate_ids(self, ids: tf.Tensor, control_code: tf.Tensor, **scalars: tf.Tensor) -> Outputs:
        return {"ids": self._generate(ids, control_code, tf.zeros_like(control_code, tf.bool), scalars)}

    def _generate(self, ids: tf.Tensor, control_code: tf.Tensor, is_healed: tf.Tensor, scalars: Outputs) -> tf.Tensor:
        source, decoder, count = self._source, self._engine.decoder, tf.shape(ids)[0]
        codes, room = (
            self._codes(self.codes.or_default(control_code), ids),
            source.architecture.context - source.codes.longest,
        )
        ends, precision = source.tokenizer.ends, self._engine.model.precision

        # Each sample has a row under its code and one under its baseline, unless that row's weight is zero.
        has_code = codes.row_lengths() > 0
        is_own = scalars["guidance"] < 0
        is_distilled = is_own & self.codes.are_distilled(codes)
        guidance = tf.where(is_distilled, 1.0, tf.where(is_own, source.codes.default_guidance, scalars["guidance"]))
        guidance, plain = tf.where(has_code, guidance, 0.0), tf.cast(has_code, tf.float32)
        weights, plain_weights = (
            tf.reshape(tf.stack([strength, 1 - strength], 1), [-1]) for strength in (guidance, plain)
        )
        used = weights != 0
        sample = tf.repeat(tf.range(count), 2)[used]
        no_code = source.codes.window(None)
        plain_windows = [self.codes.window(each, no_code) for each in (codes, self.codes.baseline(codes))]
        choices = tf.concat([*plain_windows, self.codes.window(codes, no_code, distilled=True)], 0)
        kinds = tf.reshape(tf.stack([tf.where(is_distilled, 2, 0), tf.ones([count], tf.int32)], 1), [-1])
        prefixes = tf.gather(choices, kinds[used] * count + sample)

        prompts = tf.ragged.boolean_mask(ids, ids >= 0)
        is_bare = prompts.row_lengths() + tf.math.segment_min(prefixes.row_lengths(), sample) == 0
        openings = tf.ragged.boolean_mask(tf.fill([count, 1], source.opening), is_bare[:, None])
        prompts = tf.concat([prompts, openings], 1)
        same = (
            tf.reduce_all(ids[:, None] == ids, 2)
            & (control_code[:, None] == control_code)
            & (is_healed[:, None] == is_healed)
            & (tf.range(count)[:, None] > tf.range(count))
        )
        seeds = sampling.sample_seeds(scalars["seed"], prompts.to_tensor(-1), tf.reduce_sum(tf.cast(same, tf.int32), 1))
        each = {name: tf.fill([count], scalars[name]) for name in ("temperature", "top_k", "top_p", "penalty")}
        min_p = tf.where(is_distilled, source.codes.distilled_min_p, 0.0)
        params = sampling.SamplingParams(**each, min_p=min_p, seed=seeds)
        plausibility = tf.where(guidance > 1, source.codes.default_plausibility, 0.0)

        def decode(new: tf.Tensor, cached_starts: tf.Tensor, cache: Tensors) -> tuple[Any, ...]:
            ids, written = tf.concat([prompts, new], 1), tf.shape(new)[1]
            starts = window_start(ids.row_lengths(), room)
            texts = tf.ragged.boolean_mask(ids, tf.ragged.range(ids.row_lengths()) >= starts[:, None])
            windows = tf.concat([prefixes, tf.gather(texts, sample)], 1)
            table, seen = windows.to_tensor(), texts.to_tensor(-1)
            last = tf.cast(windows.row_lengths(), tf.int32) - 1

            def read() -> Tensors:
                return decoder.read(KVCache.empty(specs, *tf.unstack(tf.shape(table))), table, last, _CHUNK)

            cache = tf.cond(tf.reduce_all(starts == cached_starts), lambda: cache, read)
            rows = Rows(tf.gather(table, last, batch_dims=1), last, sample, weights[used], plain_weights[used])
            steps = tf.reduce_min([MAX_DECODE_STEPS, room + 1 - tf.shape(seen)[1], scalars["max_tokens"] - written])
            capacity = tf.reduce_max(last) + steps
            samples = Samples(
                params,
                plausibility,
                frequency_penalty=tf.zeros([count]),
                presence_penalty=tf.zeros([count]),
                seen=seen,
                written=tf.fill([count], written),
                min_tokens=tf.fill([count], 0),
                is_healed=is_healed,
                forbidden=tf.zeros([count, 0], tf.bool),
                steps=tf.fill([count], steps),
            )
            grown = KVCache(
                [resized(*pair, tf.size(last), capacity) for pair in zip(cache, specs, strict=True)], capacity
            )
            decoded, cache = decoder.write(grown, rows, samples, NO_OFFSETS)
            return tf.concat([new, decoded.tokens], 1), starts, cache

        def going(new: tf.Tensor, *_: Any) -> tf.Tensor:
            return (tf.shape(new)[1] < scalars["max_tokens"]) & ~tf.reduce_all(tf.reduce_any(is_among(new, ends), 1))

        specs = KVCache.spec(source.architecture, precision)
        empty = [tf.zeros([size or 0 for size in spec.shape], spec.dtype) for spec in specs]
        start = tf.zeros([count, 0], tf.int32), tf.fill([count], np.int64(-1)), empty
        shapes = tf.TensorShape([None, None]), tf.TensorShape([None]), specs
        new = tf.while_loop(going, decode, start, shapes, parallel_iterations=1)[0]
        before_end = tf.cumsum(tf.cast(is_among(new, ends), tf.int32), 1) == 0
        return tf.where(before_end, new, -1)

    def score_ids(self, ids: tf.Tensor, control_code: tf.Tensor) -> Outputs:
        scorer, codes = self._engine.scorer, self._codes(control_code, ids)
        ids = tf.ragged.boolean_mask(ids, ids >= 0)
        prefixes = self.codes.window(codes, scorer.prefix(None))
        lengths = tf.cast(ids.row_lengths(), tf.int32)

        def add_window(at: tf.Tensor, totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            windows = tf.concat([prefixes, ids[:, at : at + scorer.room]], 1)
            spans = (tf.cast(part.row_lengths(), tf.int32) for part in (prefixes, windows))
            return at + scorer.room, totals + scorer.windows(windows.to_tensor(), *spans)

        start, shapes = (0, tf.zeros_like(lengths, tf.float32)), (tf.TensorShape([]), tf.TensorShape([None]))
        totals = tf.while_loop(
            lambda at, _: at < tf.reduce_max(lengths), add_window, start, shapes, parallel_iterations=1
        )[1]
        return {"log_probability": totals, "token_count": lengths}
