"""The sampler. Settings are tensors with a value for each sample and shape nothing, so new ones compile nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from ctrl_ft.model import noise
from ctrl_ft.runtime.graphs import is_compiling, skipping

# The usual top-k fits in the first, and top-p nearly always ends in the second, which saves sorting the vocabulary.
_SHORTLISTS = (64, 256)
_GREEDY_TEMPERATURE = 1e-5  # Under this, the likeliest token is taken.


class SamplingParams(NamedTuple):
    """The sampler's settings for each sample. Every field is `[samples]`."""

    temperature: tf.Tensor
    top_k: tf.Tensor
    top_p: tf.Tensor
    min_p: tf.Tensor
    penalty: tf.Tensor
    seed: tf.Tensor


def sample_seeds(seed: tf.Tensor, prompts: tf.Tensor, repeats: tf.Tensor) -> tf.Tensor:
    """Return each sample's random seed: a hash of `seed`, its prompt, and how many equal requests came before it.

    `prompts` is `[samples, length]`, padded with -1, so nothing else in the batch affects a sample.
    """
    positions = tf.cast(tf.range(tf.shape(prompts)[1]) + 1, tf.int64)
    digest = tf.reduce_sum(tf.cast(prompts + 1, tf.int64) * positions, axis=1)
    return noise.mix(noise.mix(noise.mix(seed, 0), digest), repeats)


def counts_of(ids: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    """Count each token in `[samples, length]` ids, padded with -1. `shape` is the result's: `[samples, vocabulary]`."""
    samples = tf.broadcast_to(tf.range(tf.shape(ids)[0])[:, None], tf.shape(ids))
    indices = tf.stack([samples, tf.maximum(ids, 0)], axis=2)
    return tf.scatter_nd(indices, tf.cast(ids >= 0, tf.float32), shape)


def penalize(logits: tf.Tensor, seen: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    """Apply the repetition penalty to the logits of the tokens in `seen`, which is `[samples, length]`, padded with -1.

    A positive logit is divided by the penalty. A negative one is multiplied, since dividing it would reward a repeat.
    """
    is_seen = counts_of(seen, tf.shape(logits)) > 0
    penalized = tf.where(logits < 0, logits * penalty[:, None], logits / penalty[:, None])
    return tf.where(is_seen, penalized, logits)


def _sample_index(weights: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    """Sample an index from each row of `weights`: that at which its running sum passes `uniform` times its total."""
    running = tf.cumsum(tf.cast(weights, tf.float64), axis=1)
    threshold = tf.cast(uniform, tf.float64)[:, None] * running[:, -1:]
    return tf.argmax(running > threshold, 1, tf.int32)


def _shortlist_sizes(vocabulary: int) -> list[int]:
    """Return how many of the likeliest tokens to sort at each attempt. The last attempt sorts them all."""
    if is_compiling():  # A GPU sorts the whole vocabulary for any top-k, and must not branch.
        return [vocabulary]
    return [size for size in _SHORTLISTS if size < vocabulary] + [vocabulary]


def sample(logits: tf.Tensor, params: SamplingParams, step: tf.Tensor) -> tf.Tensor:
    """Sample `[samples]` tokens from `[samples, vocabulary]` logits.

    The order is temperature, top-k, top-p on what top-k leaves, and then min-p. The random number depends only on each
    sample's seed and `step`.
    """
    vocabulary = logits.shape[1]
    sizes = _shortlist_sizes(vocabulary)
    is_greedy = params.temperature < _GREEDY_TEMPERATURE
    top_k = tf.where(params.top_k > 0, tf.minimum(params.top_k, vocabulary), vocabulary)
    top_k = tf.where(is_greedy, 1, top_k)
    temperature = tf.where(is_greedy, 1.0, params.temperature)[:, None]
    uniform = noise.uniform(params.seed, step)
    has_no_top_k = top_k == vocabulary
    is_unfiltered = has_no_top_k & (params.top_p >= 1)

    def weigh(values: tf.Tensor) -> tf.Tensor:
        """Turn logits into unnormalized probabilities, in which the likeliest token weighs 1."""
        return tf.exp((values - tf.reduce_max(values, 1, keepdims=True)) / temperature)

    def with_min_p(weights: tf.Tensor) -> tf.Tensor:
        return tf.where(weights >= params.min_p[:, None], weights, 0.0)

    def from_a_shortlist(sizes: Sequence[int], total: tf.Tensor) -> tf.Tensor:
        """Sample among the likeliest tokens, from the first of `sizes` that holds all that every sample needs.

        `total` is the weight of the whole vocabulary, which top-p needs where there is no top-k.
        """
        size, *larger = sizes
        values, ids = tf.math.top_k(logits, size)
        ranks = tf.range(size)
        weights = tf.where(ranks < top_k[:, None], weigh(values), 0.0)
        listed_weight = tf.reduce_sum(weights, 1)
        nucleus_weight = params.top_p * tf.where(has_no_top_k, total, listed_weight)
        is_in_nucleus = (tf.cumsum(weights, axis=1, exclusive=True) < nucleus_weight[:, None]) | (ranks == 0)
        weights = tf.where(is_in_nucleus, with_min_p(weights), 0.0)
        sampled = tf.gather(ids, _sample_index(weights, uniform), batch_dims=1)
        if not larger:
            return sampled
        is_enough = is_unfiltered | tf.where(has_no_top_k, listed_weight >= nucleus_weight, top_k <= size)
        return tf.cond(tf.reduce_all(is_enough), lambda: sampled, lambda: from_a_shortlist(larger, total))

    def from_the_first_shortlist() -> tf.Tensor:
        return from_a_shortlist(sizes[:1], total=tf.zeros([]))  # Every sample has a top-k, so none reads the total.

    def from_the_whole_vocabulary() -> tf.Tensor:
        weights = weigh(logits)
        filtered = from_a_shortlist(sizes[-2:], tf.reduce_sum(weights, 1))

        def with_the_unfiltered() -> tf.Tensor:
            return tf.where(is_unfiltered, _sample_index(with_min_p(weights), uniform), filtered)

        return skipping(tf.reduce_any(is_unfiltered), with_the_unfiltered, lambda: filtered)

    is_first_enough = tf.reduce_all(~has_no_top_k & (top_k <= sizes[0]))
    return skipping(~is_first_enough, from_the_whole_vocabulary, from_the_first_shortlist)
