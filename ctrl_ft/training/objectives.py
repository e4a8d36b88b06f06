"""What a step minimizes. An objective turns the last hidden states and a batch into a loss and its gradients."""

from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from ctrl_ft.data.windows.guided import GuidedBatch
from ctrl_ft.data.windows.packing import Batch, blank_row
from ctrl_ft.model.layers import Vocabulary
from ctrl_ft.model.loss import Tile, Totals, cross_entropy, sliced_gradient, sliced_logits
from ctrl_ft.model.plausibility import keep_plausible
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.training.prepare import Teacher

_LOGITS_FOR_A_TOKEN = 8  # Distilling holds about so many tensors of logits, where the tuning holds one.
_SHARPENING = 0.25  # A penalty on the student's entropy. One that cannot match its teacher would otherwise hedge.


class Loss(NamedTuple):
    sums: tf.Tensor  # `[rows]`: the loss of each row, summed over its targets, as it is reported.
    count: tf.Tensor  # Of the targets. The step divides by the count of the whole global batch.
    d_hidden: tf.Tensor
    totals: Totals  # The running sums of the softmax's gradients, with this batch's added.


class Objective(Protocol):
    def blank(self, length: int) -> Any:
        """A row that teaches nothing. Every batch has its fields, with `ids`, `positions` and `seeds` among them."""

    def targets(self, batch: Any) -> tf.Tensor:
        """What the model is held against. They are worked out before its forward pass."""

    def __call__(
        self, hidden: tf.Tensor, targets: tf.Tensor, batch: Any, scale: tf.Tensor | float, totals: Totals
    ) -> Loss:
        """`hidden` is `[rows, length, width]`, and the gradients are those of `scale` times the summed loss.

        It runs under XLA, which drops the work for any result that the caller ignores.
        """


class NextToken:
    """Cross-entropy. A target's weight scales its gradient, and the reported loss is unweighted."""

    def __init__(self, softmax: Vocabulary, tile: Tile) -> None:
        self._softmax, self._tile = softmax, tile

    def blank(self, length: int) -> Batch:
        return blank_row(length)

    def targets(self, batch: Batch) -> tf.Tensor:
        return batch.targets

    def __call__(
        self, hidden: tf.Tensor, targets: tf.Tensor, batch: Batch, scale: tf.Tensor | float, totals: Totals
    ) -> Loss:
        weights, counted = batch.weights * scale, tf.sign(batch.weights)
        losses, d_hidden, totals = cross_entropy(self._softmax, self._tile, hidden, targets, weights, totals)
        return Loss(tf.reduce_sum(losses * counted, 1), tf.reduce_sum(counted), d_hidden, totals)


class Distillation:
    """The KL divergence from the guided distribution under the plain codes, floor included. The softmax is frozen."""

    def __init__(self, model: Transformer, teacher: Teacher, tile: Tile) -> None:
        self._model, self._teacher, self._chunk = model, teacher, max(1, tile.tokens // _LOGITS_FOR_A_TOKEN)
        self._entries = tile.entries

    def blank(self, length: int) -> GuidedBatch:
        return GuidedBatch.blank(length)

    def targets(self, batch: GuidedBatch) -> tf.Tensor:
        """The teacher's states with guidance and without, `[rows, length, 2, width]`. Logits are linear in them."""
        plain = self._model.hidden(batch.plain_ids, batch.positions)
        with tf.control_dependencies([plain]):  # One pass at a time takes half the memory.
            baseline = self._model.hidden(tf.identity(batch.baseline_ids), batch.baseline_positions)
        extra = tf.where(batch.is_guided, self._teacher.guidance - 1, 0.0)[..., None]
        return tf.stack([plain + extra * (plain - baseline), plain], 2)

    def _divergence(self, hidden: tf.Tensor, taught: tf.Tensor, is_guided: tf.Tensor) -> list[tf.Tensor]:
        """For `[tokens, width]`: the divergence of each token, and the gradient of that plus the entropy's penalty."""
        softmax = self._model.softmax
        states = tf.concat([*tf.unstack(taught, axis=1), hidden], 0)
        guided, plain, logits = tf.split(sliced_logits(softmax, self._entries, states), 3)
        wanted = tf.nn.log_softmax(keep_plausible(guided, plain, tf.where(is_guided, self._teacher.floor, 0.0)))
        found = tf.nn.log_softmax(logits)
        entropy = -tf.reduce_sum(tf.exp(found) * found, 1, keepdims=True)
        d_logits = tf.exp(found) * (1 - _SHARPENING * (found + entropy)) - tf.exp(wanted)
        d_hidden = sliced_gradient(softmax, self._entries, d_logits)
        return [tf.reduce_sum(tf.exp(wanted) * (wanted - found), 1), d_hidden]

    def __call__(
        self, hidden: tf.Tensor, targets: tf.Tensor, batch: GuidedBatch, scale: tf.Tensor | float, totals: Totals
    ) -> Loss:
        """The tokens that count go first, in chunks, so that no logits are made for codes, prompts or padding."""
        weights = tf.reshape(batch.weights, [-1])
        size, order = min(self._chunk, weights.shape[0]), tf.argsort(-weights, stable=True)
        inputs = [tf.reshape(x, [-1, *x.shape[2:]]) for x in (hidden, targets, batch.is_guided)]

        def add_chunk(at: tf.Tensor, results: list[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
            places = tf.slice(order, [tf.minimum(at, order.shape[0] - size)], [size])
            found = self._divergence(*(tf.gather(x, places) for x in inputs))
            pairs = zip(results, found, strict=True)
            return at + size, [tf.tensor_scatter_nd_update(whole, places[:, None], part) for whole, part in pairs]

        count, start = tf.math.count_nonzero(weights, dtype=tf.int32), [0 * weights, tf.zeros_like(inputs[0])]
        _, (losses, d_hidden) = tf.while_loop(lambda at, _: at < count, add_chunk, (0, start), parallel_iterations=1)
        sums = tf.reduce_sum(tf.reshape(losses * weights, batch.weights.shape), 1)
        return Loss(sums, tf.reduce_sum(weights), tf.reshape(d_hidden * weights[:, None] * scale, hidden.shape), totals)
