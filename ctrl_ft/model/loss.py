"""Cross-entropy and its gradients in one pass, tile by tile.

Tokens go in chunks and the vocabulary in slices, so neither the `[batch, length, vocabulary]` logits nor a second
embedding-sized tensor need ever exist. The gradients are written out by hand, which lets each tile add its share to the
running total in place. These functions run under XLA only.
"""

import functools
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from ctrl_ft.model.layers import Vocabulary
from ctrl_ft.model.products import outer_sum, project
from ctrl_ft.runtime.graphs import fold

Totals = dict[str, tf.Tensor]  # Running sums of the gradients of those of the softmax's weights that are trained.


class Tile(NamedTuple):
    """The most logits that are worked on at once."""

    tokens: int
    entries: int


class _Slices:
    """Equal slices of the vocabulary, in the multiples of 64 that tensor cores want.

    The last one is moved back to fit, or padded if it is the only one. `fresh` masks what is repeated or padding.
    """

    def __init__(self, vocabulary: int, most: int) -> None:
        self.vocabulary = vocabulary
        self.count = -(-vocabulary // most)
        self.size = -(-vocabulary // (self.count * 64)) * 64
        self._held = min(self.size, vocabulary)

    def start(self, index: tf.Tensor) -> tf.Tensor:
        return tf.minimum(index * self.size, self.vocabulary - self._held)

    def ids(self, index: tf.Tensor) -> tf.Tensor:
        return self.start(index) + tf.range(self.size)

    def fresh(self, index: tf.Tensor) -> tf.Tensor:
        return (self.ids(index) >= index * self.size) & (self.ids(index) < self.vocabulary)

    def _corner(self, index: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
        return tf.stack([self.start(index), 0][: table.shape.rank])

    def cut(self, index: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
        rows = tf.slice(table, self._corner(index, table), [self._held, *table.shape[1:]])
        return tf.pad(rows, [[0, self.size - self._held], [0, 0]][: table.shape.rank])

    def add(self, index: tf.Tensor, table: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
        updated = (tf.cast(self.cut(index, table), tf.float32) + tf.cast(share, tf.float32))[: self._held]
        whole = xla.dynamic_update_slice(table, tf.cast(updated, table.dtype), self._corner(index, table))
        return tf.ensure_shape(whole, table.shape)


def _chunk(
    softmax: Vocabulary, slices: _Slices, hidden: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor, totals: Totals
) -> tuple[tf.Tensor, tf.Tensor, Totals]:
    """The loss `[tokens]`, and the gradients of `sum(weights * loss)`, for `[tokens, width]`.

    The vocabulary's centre adds the same to each logit of a token, so it changes neither, and is left out.
    """
    narrow = tf.cast(hidden, softmax.precision)

    def matrix(index: tf.Tensor) -> tf.Tensor:
        return softmax.centred(functools.partial(slices.cut, index))

    logits_of = functools.partial(_logits, softmax, slices)

    def forward(index: tf.Tensor, products: tf.TensorArray, peak: tf.Tensor, mass: tf.Tensor, chosen: tf.Tensor) -> Any:
        product = project(narrow, matrix(index))
        logits = logits_of(index, product)
        higher = tf.maximum(peak, tf.reduce_max(logits, 1))
        mass = mass * tf.exp(peak - higher) + tf.reduce_sum(tf.exp(logits - higher[:, None]), 1)
        column = tf.clip_by_value(targets - slices.start(index), 0, slices.size - 1)
        chosen = tf.where(targets // slices.size == index, tf.gather(logits, column, batch_dims=1), chosen)
        return products.write(index, product), higher, mass, chosen

    products = tf.TensorArray(softmax.precision, slices.count, element_shape=[hidden.shape[0], slices.size])
    zeros = tf.zeros(targets.shape)
    products, peak, mass, chosen = fold(slices.count, forward, products, zeros - 1e30, zeros, zeros)
    normalizer = peak + tf.math.log(mass)

    def backward(index: tf.Tensor, d_hidden: tf.Tensor, totals: Totals) -> Any:
        is_target = (slices.ids(index) == targets[:, None]) & slices.fresh(index)
        probabilities = tf.exp(logits_of(index, products.read(index)) - normalizer[:, None])
        d_logits = tf.cast((probabilities - tf.cast(is_target, tf.float32)) * weights[:, None], softmax.precision)
        shares = {
            softmax.name: outer_sum(d_logits, narrow),
            "softmax_bias": tf.reduce_sum(tf.cast(d_logits, tf.float32), 0),
        }
        totals = {name: slices.add(index, total, shares[name]) for name, total in totals.items()}
        return d_hidden + tf.cast(tf.matmul(d_logits, matrix(index)), tf.float32), totals

    return normalizer - chosen, *fold(slices.count, backward, tf.zeros_like(hidden), totals)


def _logits(softmax: Vocabulary, slices: _Slices, index: tf.Tensor, product: tf.Tensor) -> tf.Tensor:
    bias = 0.0 if softmax.bias is None else slices.cut(index, tf.convert_to_tensor(softmax.bias))
    return tf.where(slices.fresh(index), tf.cast(product, tf.float32) + bias, -1e30)


def sliced_logits(softmax: Vocabulary, entries: int, hidden: tf.Tensor) -> tf.Tensor:
    """`[tokens, width]` to all the logits, slice after slice, for a softmax over them.

    `Vocabulary.logits` would let XLA convert the whole of a matrix that is held in another type.
    """
    slices, narrow = _Slices(softmax.matrix.shape[0], entries), tf.cast(hidden, softmax.precision)

    def add_slice(index: tf.Tensor, parts: tf.TensorArray) -> Any:
        product = project(narrow, softmax.centred(functools.partial(slices.cut, index)))
        return (parts.write(index, _logits(softmax, slices, index, product)),)

    (parts,) = fold(slices.count, add_slice, tf.TensorArray(tf.float32, slices.count))
    return tf.reshape(tf.transpose(parts.stack(), [1, 0, 2]), [hidden.shape[0], slices.count * slices.size])


def sliced_gradient(softmax: Vocabulary, entries: int, d_logits: tf.Tensor) -> tf.Tensor:
    """The gradient of `hidden`, from that of `sliced_logits`."""
    slices, (tokens, _) = _Slices(softmax.matrix.shape[0], entries), d_logits.shape

    def add_slice(index: tf.Tensor, d_hidden: tf.Tensor) -> Any:
        part = tf.cast(tf.slice(d_logits, [0, index * slices.size], [tokens, slices.size]), softmax.precision)
        return (d_hidden + tf.cast(tf.matmul(part, softmax.centred(functools.partial(slices.cut, index))), tf.float32),)

    return fold(slices.count, add_slice, tf.zeros([tokens, softmax.matrix.shape[1]]))[0]


def cross_entropy(
    softmax: Vocabulary, tile: Tile, hidden: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor, totals: Totals
) -> tuple[tf.Tensor, tf.Tensor, Totals]:
    """Score `[batch, length, width]` against `[batch, length]` targets.

    Returns each token's loss, the gradient of `sum(weights * loss)` for `hidden`, and `totals` with that sum's
    gradients added. XLA drops the work for any result that the caller ignores.
    """
    tokens = targets.shape.num_elements()
    count = -(-tokens // tile.tokens)
    size = -(-tokens // count)
    slices = _Slices(softmax.matrix.shape[0], tile.entries)

    def in_chunks(x: tf.Tensor) -> tf.Tensor:
        flat = tf.reshape(x, [tokens, -1])
        return tf.reshape(tf.pad(flat, [[0, count * size - tokens], [0, 0]]), [count, size, *x.shape[2:]])

    def whole(chunks: tf.TensorArray, like: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.reshape(chunks.stack(), [count * size, -1])[:tokens], like.shape)

    inputs = in_chunks(hidden), in_chunks(targets), in_chunks(weights)

    def add_chunk(index: tf.Tensor, losses: tf.TensorArray, d_hiddens: tf.TensorArray, totals: Totals) -> Any:
        own_hidden, own_targets, own_weights = (chunks[index] for chunks in inputs)
        loss, d_hidden, totals = _chunk(softmax, slices, own_hidden, own_targets, own_weights, totals)
        return losses.write(index, loss), d_hiddens.write(index, d_hidden), totals

    losses = tf.TensorArray(tf.float32, count, element_shape=[size])
    d_hiddens = tf.TensorArray(tf.float32, count, element_shape=[size, hidden.shape[-1]])
    losses, d_hiddens, totals = fold(count, add_chunk, losses, d_hiddens, totals)
    return whole(losses, targets), whole(d_hiddens, hidden), totals
