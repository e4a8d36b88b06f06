"""Cross-entropy and its gradients in one pass, tile by tile.

Tokens go in chunks and the vocabulary in slices, so neither the `[batch, length, vocabulary]` logits nor a second
embedding-sized tensor need ever exist. The gradients are written out by hand, which lets each tile add its share to the
running total in place. These functions run under XLA only.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from ctrl_ft.model.layers import Vocabulary
from ctrl_ft.model.products import outer_sum, project
from ctrl_ft.runtime.graphs import fold

Totals = dict[str, tf.Tensor]  # Running sums of the gradients of those of the softmax's weights that are trained.
_LEAST_PROBABILITY = 1e-30  # Of a class. Below it, float32 would soon round to zero.


class Tile(NamedTuple):
    """The most logits that are worked on at once."""

    tokens: int
    entries: int
    skips: bool = False  # Whether tokens that count in no loss are passed over. A GPU then waits for the host to loop.


class Shapes(NamedTuple):
    """For the targets that are learned only by their shape: any token of a target's class is as right as it is."""

    classes: tf.Tensor  # `[vocabulary]`: the class of each token.
    withheld: tf.Tensor  # `[batch, length]`: whether a target is one of those.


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
    softmax: Vocabulary,
    slices: _Slices,
    classes: tf.Tensor | None,
    totals: Totals,
    weights: tf.Tensor,
    hidden: tf.Tensor,
    targets: tf.Tensor,
    withheld: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor, Totals]:
    """The loss `[tokens]`, and the gradients of `sum(weights * loss)`, for `[tokens, width]`.

    The loss of a `withheld` target is minus the log of its class's probability. Its gradient moves probability into
    the class, and favours no token within it.

    The vocabulary's centre adds the same to each logit of a token, so it changes neither, and is left out.
    """
    narrow = tf.cast(hidden, softmax.precision)

    def matrix(index: tf.Tensor) -> tf.Tensor:
        return softmax.centred(functools.partial(slices.cut, index))

    logits_of = functools.partial(_logits, softmax, slices)

    def within_class(index: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        """`[tokens, slice]`, with zeros for the entries outside each target's class."""
        if classes is None:
            return tf.zeros_like(values)
        return tf.where(slices.cut(index, classes) == tf.gather(classes, targets)[:, None], values, 0.0)

    def forward(
        index: tf.Tensor,
        products: tf.TensorArray,
        peak: tf.Tensor,
        mass: tf.Tensor,
        class_mass: tf.Tensor,
        chosen: tf.Tensor,
    ) -> Any:
        product = project(narrow, matrix(index))
        logits = logits_of(index, product)
        higher = tf.maximum(peak, tf.reduce_max(logits, 1))
        masses, rescale = tf.exp(logits - higher[:, None]), tf.exp(peak - higher)
        mass = mass * rescale + tf.reduce_sum(masses, 1)
        class_mass = class_mass * rescale + tf.reduce_sum(within_class(index, masses), 1)
        column = tf.clip_by_value(targets - slices.start(index), 0, slices.size - 1)
        chosen = tf.where(targets // slices.size == index, tf.gather(logits, column, batch_dims=1), chosen)
        return products.write(index, product), higher, mass, class_mass, chosen

    products = tf.TensorArray(softmax.precision, slices.count, element_shape=[hidden.shape[0], slices.size])
    zeros = tf.zeros(targets.shape)
    products, peak, mass, class_mass, chosen = fold(slices.count, forward, products, zeros - 1e30, zeros, zeros, zeros)
    normalizer = peak + tf.math.log(mass)
    class_probability = tf.maximum(class_mass / mass, _LEAST_PROBABILITY)
    losses = tf.where(withheld, -tf.math.log(class_probability), normalizer - chosen)

    def backward(index: tf.Tensor, d_hidden: tf.Tensor, totals: Totals) -> Any:
        is_target = (slices.ids(index) == targets[:, None]) & slices.fresh(index)
        logits = logits_of(index, products.read(index))
        probabilities = tf.exp(logits - normalizer[:, None])
        given_the_class = within_class(index, probabilities) * tf.math.reciprocal(class_probability)[:, None]
        wanted = tf.where(withheld[:, None], given_the_class, tf.cast(is_target, tf.float32))
        d_logits = (probabilities - wanted) * weights[:, None]
        d_logits = tf.cast(softmax.before_the_cap(d_logits, logits), softmax.precision)
        shares = {
            softmax.name: outer_sum(d_logits, narrow),
            "softmax_bias": tf.reduce_sum(tf.cast(d_logits, tf.float32), 0),
        }
        totals = {name: slices.add(index, total, shares[name]) for name, total in totals.items()}
        return d_hidden + tf.cast(tf.matmul(d_logits, matrix(index)), tf.float32), totals

    return losses, *fold(slices.count, backward, tf.zeros_like(hidden), totals)


def _logits(softmax: Vocabulary, slices: _Slices, index: tf.Tensor, product: tf.Tensor) -> tf.Tensor:
    bias = 0.0 if softmax.bias is None else slices.cut(index, tf.convert_to_tensor(softmax.bias))
    return tf.where(slices.fresh(index), softmax.capped(tf.cast(product, tf.float32) + bias), -1e30)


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


def sliced_columns(softmax: Vocabulary, entries: int, tokens: tf.Tensor) -> tf.Tensor:
    """Where `sliced_logits` has these tokens."""
    slices = _Slices(softmax.matrix.shape[0], entries)
    return tokens + tokens // slices.size * slices.size - slices.start(tokens // slices.size)


def sliced_gradient(softmax: Vocabulary, entries: int, d_logits: tf.Tensor) -> tf.Tensor:
    """The gradient of `hidden`, from that of `sliced_logits`."""
    slices, (tokens, _) = _Slices(softmax.matrix.shape[0], entries), d_logits.shape

    def add_slice(index: tf.Tensor, d_hidden: tf.Tensor) -> Any:
        part = tf.cast(tf.slice(d_logits, [0, index * slices.size], [tokens, slices.size]), softmax.precision)
        return (d_hidden + tf.cast(tf.matmul(part, softmax.centred(functools.partial(slices.cut, index))), tf.float32),)

    return fold(slices.count, add_slice, tf.zeros([tokens, softmax.matrix.shape[1]]))[0]


def in_chunks(
    body: Callable[..., Sequence[Any]],
    tile: Tile,
    weights: tf.Tensor,
    inputs: Sequence[tf.Tensor],
    shapes: Sequence[Sequence[int]],
    carried: Any = (),
) -> list[Any]:
    """Call `*results, carried = body(carried, weights, *inputs)` on a tile's tokens at a time.

    All but `carried` are `[batch, length, ...]`. `shapes` are those of one token's results: zeros if it is skipped.
    """
    tokens, flat = weights.shape.num_elements(), [tf.reshape(x, [-1, *x.shape[2:]]) for x in (weights, *inputs)]
    size, order, count = math.ceil(tokens / math.ceil(tokens / tile.tokens)), tf.range(tokens), tokens
    if tile.skips and size < tokens:
        size, order = tile.tokens, tf.argsort(tf.cast(flat[0] == 0, tf.int32), stable=True)
        count = tf.math.count_nonzero(flat[0], dtype=tf.int32)

    def add_chunk(at: tf.Tensor, wholes: list[tf.Tensor], carried: Any) -> tuple[Any, ...]:
        """The last chunk is moved back to fit. What it repeats weighs nothing, and its results go to a spare place."""
        ranks = tf.minimum(at, tokens - size) + tf.range(size)
        own_weights, *own = (tf.gather(x, tf.gather(order, ranks)) for x in flat)
        *parts, carried = body(carried, tf.where(ranks < at, 0.0, own_weights), *own)
        places = tf.where(ranks < at, tokens, tf.gather(order, ranks))[:, None]
        pairs = zip(wholes, parts, strict=True)
        return at + size, [tf.tensor_scatter_nd_update(whole, places, part) for whole, part in pairs], carried

    if size == tokens:
        *results, carried = body(carried, *flat)
    else:
        start = 0, [tf.zeros([tokens + 1, *shape]) for shape in shapes], carried
        _, results, carried = tf.while_loop(lambda at, *_: at < count, add_chunk, start, parallel_iterations=1)
    return [*(tf.reshape(x[:tokens], [*weights.shape, *x.shape[1:]]) for x in results), carried]


def cross_entropy(
    softmax: Vocabulary,
    tile: Tile,
    hidden: tf.Tensor,
    targets: tf.Tensor,
    weights: tf.Tensor,
    totals: Totals,
    shapes: Shapes | None = None,
) -> list[Any]:
    """Score `[batch, length, width]` against `[batch, length]` targets.

    Returns each token's loss, the gradient of `sum(weights * loss)` for `hidden`, and `totals` with that sum's
    gradients added.
    """
    classes, withheld = shapes or (None, tf.zeros(targets.shape, tf.bool))
    body = functools.partial(_chunk, softmax, _Slices(softmax.matrix.shape[0], tile.entries), classes)
    return in_chunks(body, tile, weights, [hidden, targets, withheld], [(), hidden.shape[2:]], totals)
