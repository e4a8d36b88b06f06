"""The sampler. Settings are tensors with a value for each sample and shape nothing, so new ones compile nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from ctrl_ft.model import noise
from ctrl_ft.runtime.graphs import is_compiling, skipping

# The usual top-k fits in the first, and top-p nearly always ends in the second, which saves sorting the vocabulary.
_SHORTLISTS = 64, 256


class SamplingParams(NamedTuple):
    """`[samples]` each."""

    temperature: tf.Tensor
    top_k: tf.Tensor
    top_p: tf.Tensor
    min_p: tf.Tensor
    penalty: tf.Tensor
    seed: tf.Tensor


def sample_seeds(seed: tf.Tensor, prompts: tf.Tensor, repeats: tf.Tensor) -> tf.Tensor:
    """A sample's draws follow from the seed, its prompt (padded with -1), and how many equal requests came before."""
    places = tf.cast(tf.range(tf.shape(prompts)[1]) + 1, tf.int64)
    digest = tf.reduce_sum(tf.cast(prompts + 1, tf.int64) * places, axis=1)
    return noise.mix(noise.mix(noise.mix(seed, 0), digest), repeats)


def counts_of(ids: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """`[samples, any]` ids, or -1, to how often each sample has each token."""
    samples = tf.broadcast_to(tf.range(tf.shape(ids)[0])[:, None], tf.shape(ids))
    return tf.scatter_nd(tf.stack([samples, tf.maximum(ids, 0)], axis=2), tf.cast(ids >= 0, tf.float32), shape)


def penalize(logits: tf.Tensor, seen: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    """`seen` is `[samples, any]` ids, or -1. A negative logit is multiplied: dividing it would reward a repeat."""
    counts = counts_of(seen, tf.shape(logits))
    return tf.where(counts > 0, tf.where(logits < 0, logits * penalty[:, None], logits / penalty[:, None]), logits)


def _draw(weights: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    """The index at which the running sum of each row passes `uniform` of its total."""
    running = tf.cumsum(tf.cast(weights, tf.float64), axis=1)
    return tf.argmax(running > tf.cast(uniform, tf.float64)[:, None] * running[:, -1:], 1, tf.int32)


def sample(logits: tf.Tensor, params: SamplingParams, step: tf.Tensor) -> tf.Tensor:
    """`[samples, vocabulary]` to `[samples]`: temperature, top-k, top-p on what top-k leaves, then min-p."""
    vocabulary = logits.shape[1]
    # A GPU sorts the whole vocabulary for any top-k, and must not branch.
    counts = [*(count for count in _SHORTLISTS if count < vocabulary and not is_compiling()), vocabulary]
    greedy = params.temperature < 1e-5
    top_k = tf.where(greedy, 1, tf.where(params.top_k > 0, tf.minimum(params.top_k, vocabulary), vocabulary))
    temperature = tf.where(greedy, 1.0, params.temperature)[:, None]
    uniform = noise.uniform(params.seed, step)
    open_ended = top_k == vocabulary
    unfiltered = open_ended & (params.top_p >= 1)

    def weigh(values: tf.Tensor) -> tf.Tensor:
        return tf.exp((values - tf.reduce_max(values, 1, keepdims=True)) / temperature)

    def over_min_p(weights: tf.Tensor) -> tf.Tensor:
        return tf.where(weights >= params.min_p[:, None], weights, 0.0)  # The likeliest token weighs 1.

    def from_likeliest(counts: Sequence[int], whole: tf.Tensor) -> tf.Tensor:
        """A draw among the likeliest, taking the first of `counts` that holds all that every sample needs."""
        values, ids = tf.math.top_k(logits, counts[0])
        ranks = tf.range(counts[0])
        weights = tf.where(ranks < top_k[:, None], weigh(values), 0.0)
        held = tf.reduce_sum(weights, 1)
        wanted = params.top_p * tf.where(open_ended, whole, held)
        is_kept = (tf.cumsum(weights, axis=1, exclusive=True) < wanted[:, None]) | (ranks == 0)
        drawn = tf.gather(ids, _draw(tf.where(is_kept, over_min_p(weights), 0.0), uniform), batch_dims=1)
        if len(counts) == 1:
            return drawn
        is_enough = unfiltered | tf.where(open_ended, held >= wanted, top_k <= counts[0])
        return tf.cond(tf.reduce_all(is_enough), lambda: drawn, lambda: from_likeliest(counts[1:], whole))

    def with_whole_vocabulary() -> tf.Tensor:
        weights = weigh(logits)
        drawn = from_likeliest(counts[-2:], tf.reduce_sum(weights, 1))
        return skipping(
            tf.reduce_any(unfiltered),
            lambda: tf.where(unfiltered, _draw(over_min_p(weights), uniform), drawn),
            lambda: drawn,
        )

    is_short = tf.reduce_all(~open_ended & (top_k <= counts[0]))
    return skipping(~is_short, with_whole_vocabulary, lambda: from_likeliest(counts[:1], tf.zeros([])))
