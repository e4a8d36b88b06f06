"""Cross-entropy and its gradients in one pass, tile by tile.

Tokens go in chunks and the vocabulary in slices, so neither the `[batch, length, vocabulary]` logits nor a second
embedding-sized tensor ever exists. The gradients are written out by hand, which lets each tile add its share to the
running total in place. These functions run under XLA only.
"""

import functools
from typing import NamedTuple

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from ctrl_ft.model.layers import VOCABULARY_SLICE, TiedEmbedding
from ctrl_ft.model.products import Tap, outer_sum


class Totals(NamedTuple):
    """Running sums of the gradients of the softmax's weights. Empty where a weight is frozen or absent."""

    matrix: tuple[tf.Tensor, ...] = ()
    bias: tuple[tf.Tensor, ...] = ()


class _Slices:
    """Equal slices of the vocabulary. The last one is moved back to fit, and `fresh` masks what it repeats."""

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self.count = -(-vocabulary // VOCABULARY_SLICE)
        self.size = min(vocabulary, -(-vocabulary // (self.count * 64)) * 64)

    def start(self, index: tf.Tensor) -> tf.Tensor:
        return tf.minimum(index * self.size, self.vocabulary - self.size)

    def ids(self, index: tf.Tensor) -> tf.Tensor:
        return self.start(index) + tf.range(self.size)

    def fresh(self, index: tf.Tensor) -> tf.Tensor:
        return self.ids(index) >= index * self.size

    def _corner(self, index: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
        return tf.stack([self.start(index), *[0] * (table.shape.rank - 1)])

    def cut(self, index: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
        return tf.slice(table, self._corner(index, table), [self.size, *table.shape[1:]])

    def add(self, index: tf.Tensor, table: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
        updated = tf.cast(tf.cast(self.cut(index, table), tf.float32) + tf.cast(share, tf.float32), table.dtype)
        return tf.ensure_shape(xla.dynamic_update_slice(table, updated, self._corner(index, table)), table.shape)


def _chunk(
    embedding: TiedEmbedding, hidden: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor, totals: Totals
) -> tuple[tf.Tensor, tf.Tensor, Totals]:
    """The loss `[tokens]`, and the gradients of `sum(weights * loss)`, for `[tokens, width]`."""
    slices = _Slices(embedding.matrix.shape[0])

    def tile(index: tf.Tensor, tap: Tap) -> tf.Tensor:
        return tf.where(slices.fresh(index), embedding.logits(hidden, functools.partial(slices.cut, index), tap), -1e30)

    products = tf.TensorArray(embedding.precision, slices.count, element_shape=[hidden.shape[0], slices.size])
    peak = tf.fill(targets.shape, -1e30)
    mass = chosen = tf.zeros(targets.shape)
    for index in tf.range(slices.count):
        tap = Tap()
        logits = tile(index, tap)
        products = products.write(index, tap.products[0])
        higher = tf.maximum(peak, tf.reduce_max(logits, 1))
        mass = mass * tf.exp(peak - higher) + tf.reduce_sum(tf.exp(logits - higher[:, None]), 1)
        peak = higher
        column = tf.clip_by_value(targets - slices.start(index), 0, slices.size - 1)
        chosen = tf.where(targets // slices.size == index, tf.gather(logits, column, batch_dims=1), chosen)
    normalizer = peak + tf.math.log(mass)

    d_hidden = tf.zeros_like(hidden)
    narrow = tf.cast(hidden, embedding.precision)
    for index in tf.range(slices.count):
        is_target = (slices.ids(index) == targets[:, None]) & slices.fresh(index)
        probabilities = tf.exp(tile(index, Tap([products.read(index)])) - normalizer[:, None])
        d_logits = (probabilities - tf.cast(is_target, tf.float32)) * weights[:, None]
        d_narrow = tf.cast(d_logits, embedding.precision)
        # A row of d_logits sums to zero, so the embedding's centre adds nothing to d_hidden.
        d_hidden += tf.cast(tf.matmul(d_narrow, embedding.centred(functools.partial(slices.cut, index))), tf.float32)
        totals = Totals(
            tuple(slices.add(index, total, outer_sum(d_narrow, narrow)) for total in totals.matrix),
            tuple(slices.add(index, total, tf.reduce_sum(d_logits, 0)) for total in totals.bias),
        )
    return normalizer - chosen, d_hidden, totals


def cross_entropy(
    embedding: TiedEmbedding, chunk: int, hidden: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor, totals: Totals
) -> tuple[tf.Tensor, tf.Tensor, Totals]:
    """Score `[batch, length, width]` against `[batch, length]` targets.

    Returns each token's loss, the gradient of `sum(weights * loss)` for `hidden`, and `totals` with that sum's
    gradients added. XLA drops the work for any result that the caller ignores.
    """
    tokens = targets.shape.num_elements()
    count = -(-tokens // chunk)
    size = -(-tokens // count)

    def in_chunks(x: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(x, [tokens, -1])
        return tf.reshape(tf.pad(flat, [[0, count * size - tokens], [0, 0]]), [count, size, *x.shape[2:]])

    def whole(chunks: tf.TensorArray, like: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.reshape(chunks.stack(), [count * size, -1])[:tokens], like.shape)

    hiddens, all_targets, all_weights = in_chunks(hidden), in_chunks(targets), in_chunks(weights)
    losses = tf.TensorArray(tf.float32, count, element_shape=[size])
    d_hiddens = tf.TensorArray(tf.float32, count, element_shape=[size, hidden.shape[-1]])
    for index in tf.range(count):
        loss, d_hidden, totals = _chunk(embedding, hiddens[index], all_targets[index], all_weights[index], totals)
        losses, d_hiddens = losses.write(index, loss), d_hiddens.write(index, d_hidden)
    return whole(losses, targets), whole(d_hiddens, hidden), totals
