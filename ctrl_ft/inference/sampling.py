"""The sampler. Every setting is a tensor with a value for each sample, so new settings never trace or compile."""

from typing import NamedTuple

import tensorflow as tf

from ctrl_ft.model import noise

_SHORTLIST = 256  # top-p nearly always ends within this many tokens, which saves sorting the vocabulary.


class Knobs(NamedTuple):
    """`[samples]` each."""

    temperature: tf.Tensor
    top_k: tf.Tensor
    top_p: tf.Tensor
    penalty: tf.Tensor
    seed: tf.Tensor


def sample_seeds(seed: tf.Tensor, text: tf.RaggedTensor, repeats: tf.Tensor) -> tf.Tensor:
    """A sample's draws follow from the seed, its prompt's tokens, and how many equal requests came before it."""
    digest = tf.reduce_sum(tf.cast(text + 1, tf.int64) * (tf.ragged.range(text.row_lengths()) + 1), axis=1)
    return noise.mix(noise.mix(noise.mix(seed, 0), digest), repeats)


def penalize(logits: tf.Tensor, seen: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    """`seen` is `[samples, any]` ids, or -1. A negative logit is multiplied: dividing it would reward a repeat."""
    places = tf.where(seen >= 0)
    places = tf.stack([places[:, 0], tf.cast(tf.gather_nd(seen, places), tf.int64)], axis=1)
    values, factors = tf.gather_nd(logits, places), tf.gather(penalty, places[:, 0])
    return tf.tensor_scatter_nd_update(logits, places, tf.where(values < 0, values * factors, values / factors))


def _draw(weights: tf.Tensor, uniform: tf.Tensor) -> tf.Tensor:
    """The index at which the running sum of each row passes `uniform` of its total."""
    running = tf.cumsum(tf.cast(weights, tf.float64), axis=1)
    return tf.searchsorted(running, tf.cast(uniform, tf.float64)[:, None] * running[:, -1:], side="right")[:, 0]


def sample(logits: tf.Tensor, knobs: Knobs, step: tf.Tensor) -> tf.Tensor:
    """`[samples, vocabulary]` to `[samples]`: temperature, then top-k, then top-p on what top-k leaves."""
    vocabulary = logits.shape[1]
    greedy = knobs.temperature < 1e-5
    top_k = tf.where(greedy, 1, tf.where(knobs.top_k > 0, tf.minimum(knobs.top_k, vocabulary), vocabulary))
    temperature = tf.where(greedy, 1.0, knobs.temperature)[:, None]
    uniform = noise.uniform(knobs.seed, step)
    open_ended = top_k == vocabulary
    unfiltered = open_ended & (knobs.top_p >= 1)

    def weigh(values: tf.Tensor) -> tf.Tensor:
        return tf.exp((values - tf.reduce_max(values, 1, keepdims=True)) / temperature)

    def from_likeliest(count: tf.Tensor, whole: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """A draw among the `count` likeliest, and whether they held all that every row needs."""
        values, ids = tf.math.top_k(logits, count)
        weights = tf.where(tf.range(count) < top_k[:, None], weigh(values), 0.0)
        held = tf.reduce_sum(weights, 1)
        wanted = knobs.top_p * tf.where(open_ended, whole, held)
        is_kept = (tf.cumsum(weights, axis=1, exclusive=True) < wanted[:, None]) | (tf.range(count) == 0)
        drawn = tf.gather(ids, _draw(tf.where(is_kept, weights, 0.0), uniform), batch_dims=1)
        return drawn, tf.reduce_all(unfiltered | (held >= wanted))

    def with_whole_vocabulary() -> tf.Tensor:
        weights = weigh(logits)
        whole = tf.reduce_sum(weights, 1)
        counts = tf.where(unfiltered, 1, tf.where(open_ended, min(_SHORTLIST, vocabulary), top_k))
        drawn, enough = from_likeliest(tf.reduce_max(counts), whole)
        drawn = tf.cond(enough, lambda: drawn, lambda: from_likeliest(vocabulary, whole)[0])
        return tf.cond(
            tf.reduce_any(unfiltered), lambda: tf.where(unfiltered, _draw(weights, uniform), drawn), lambda: drawn
        )

    return tf.cond(
        tf.reduce_any(open_ended), with_whole_vocabulary, lambda: from_likeliest(tf.reduce_max(top_k), tf.zeros([]))[0]
    )
