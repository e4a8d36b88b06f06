"""What a step minimizes. An objective turns the last hidden states and a batch into a loss and its gradients."""

import functools
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from ctrl_ft.data.windows.guided import GuidedBatch
from ctrl_ft.data.windows.window import Batch, blank_row
from ctrl_ft.model.layers import Vocabulary
from ctrl_ft.model.loss import (
    Shapes,
    Tile,
    Totals,
    cross_entropy,
    in_chunks,
    sliced_columns,
    sliced_gradient,
    sliced_logits,
)
from ctrl_ft.model.plausibility import keep_plausible
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.settings.spec import Recipe

_LOGITS_FOR_A_TOKEN = 8  # Distilling holds about so many tensors of logits, where the tuning holds one.


class Loss(NamedTuple):
    sums: tf.Tensor  # `[rows]`: the loss of each row, summed over its targets, as it is reported.
    count: tf.Tensor  # Of the targets. The step divides by the count of the whole global batch.
    d_hidden: tf.Tensor
    totals: Totals  # The running sums of the softmax's gradients, with this batch's added.


class Objective(Protocol):
    """`hidden` is `[rows, length, width]`. The methods that take it run under XLA."""

    def blank(self, length: int) -> Any:
        """A row that teaches nothing. Every batch has its fields, and among them those of a `Batch`."""

    def targets(self, batch: Any) -> tf.Tensor:
        """What the model is held against. They are worked out before its forward pass."""

    def __call__(
        self, hidden: tf.Tensor, targets: tf.Tensor, batch: Any, scale: tf.Tensor | float, totals: Totals
    ) -> Loss:
        """The gradients are those of `scale` times the summed loss."""

    def validate(self, hidden: tf.Tensor, targets: tf.Tensor, batch: Any) -> tf.Tensor:
        """For each row, what the phase's validator reads."""


class NextToken:
    """Cross-entropy. A target's weight scales its gradient, and the reported loss is unweighted.

    `classes` has the shape class of each token id. With it, any token of its class is right for a withheld target.
    """

    def __init__(self, softmax: Vocabulary, tile: Tile, classes: np.ndarray | None = None) -> None:
        self._softmax, self._tile, self._classes = softmax, tile, classes

    def blank(self, length: int) -> Batch:
        return blank_row(length)

    def targets(self, batch: Batch) -> tf.Tensor:
        return batch.targets

    def __call__(
        self, hidden: tf.Tensor, targets: tf.Tensor, batch: Batch, scale: tf.Tensor | float, totals: Totals
    ) -> Loss:
        weights, counted = batch.weights * scale, tf.sign(batch.weights)
        shapes = None if self._classes is None else Shapes(tf.constant(self._classes), batch.withheld)
        losses, d_hidden, totals = cross_entropy(self._softmax, self._tile, hidden, targets, weights, totals, shapes)
        return Loss(tf.reduce_sum(losses * counted, 1), tf.reduce_sum(counted), d_hidden, totals)

    def validate(self, hidden: tf.Tensor, targets: tf.Tensor, batch: Batch) -> tf.Tensor:
        """Its summed loss. XLA drops the work for the gradients."""
        return self(hidden, targets, batch, 1.0, {}).sums


class Distillation:
    """The KL divergence from the guided distribution under the plain codes, floor included. The softmax is frozen."""

    def __init__(self, model: Transformer, recipe: Recipe, loss_chunk: int, entries: int) -> None:
        self._model, self._recipe = model, recipe
        self._tile = Tile(max(1, loss_chunk // _LOGITS_FOR_A_TOKEN), entries, skips=True)

    def blank(self, length: int) -> GuidedBatch:
        return GuidedBatch.blank(length)

    def targets(self, batch: GuidedBatch) -> tf.Tensor:
        """The teacher's states under the plain codes and under their baseline, as `[rows, length, 2, width]`."""
        plain, other = self._model.hidden(batch.plain_ids, batch.positions, seen_until=batch.seen_until), batch.baseline
        with tf.control_dependencies([plain]):  # One pass at a time takes half the memory.
            baseline = self._model.hidden(tf.identity(other.ids), other.positions, seen_until=other.seen_until)
        return tf.stack([plain, tf.gather(baseline, batch.baseline_places, batch_dims=1)], 2)

    def _logits(self, hidden: tf.Tensor, taught: tf.Tensor) -> list[tf.Tensor]:
        """The student's, the plain ones, and what a unit of guidance adds to those."""
        states = tf.concat([hidden, *tf.unstack(taught, axis=1)], 0)
        logits, plain, baseline = tf.split(sliced_logits(self._model.softmax, self._tile.entries, states), 3)
        return [logits, plain, plain - baseline]

    def _guided(self, plain: tf.Tensor, lean: tf.Tensor, guidance: Any, is_opening: tf.Tensor) -> tf.Tensor:
        floor = tf.where(is_opening, 0.0, self._recipe.teacher_floor)
        return keep_plausible(plain + (guidance - 1) * lean, plain, floor, is_opening)

    def _divergence(
        self,
        guidance: tf.Tensor,
        _: Any,
        weights: tf.Tensor,
        hidden: tf.Tensor,
        taught: tf.Tensor,
        is_opening: tf.Tensor,
    ) -> list[Any]:
        """For `[tokens, width]`: the divergence of each token, and the gradient of that plus the entropy's penalty."""
        logits, plain, lean = self._logits(hidden, taught)
        found, wanted = tf.nn.log_softmax(logits), tf.nn.log_softmax(self._guided(plain, lean, guidance, is_opening))
        entropy = -tf.reduce_sum(tf.exp(found) * found, 1, keepdims=True)
        sharpening = tf.where(is_opening, 0.0, self._recipe.sharpening)[:, None]
        d_logits = tf.exp(found) * (1 - sharpening * (found + entropy)) - tf.exp(wanted)
        d_hidden = sliced_gradient(
            self._model.softmax, self._tile.entries, self._model.softmax.before_the_cap(d_logits, logits)
        )
        return [tf.reduce_sum(tf.exp(wanted) * (wanted - found), 1) * weights, d_hidden * weights[:, None], ()]

    def __call__(
        self, hidden: tf.Tensor, targets: tf.Tensor, batch: GuidedBatch, scale: tf.Tensor | float, totals: Totals
    ) -> Loss:
        body = functools.partial(self._divergence, tf.reduce_max(batch.guidance))
        inputs, shapes = [hidden, targets, batch.is_opening], [(), hidden.shape[2:]]
        losses, d_hidden, _ = in_chunks(body, self._tile, batch.weights, inputs, shapes)
        return Loss(tf.reduce_sum(losses, 1), tf.reduce_sum(batch.weights), d_hidden * scale, totals)

    def _probabilities(
        self, _: Any, __: tf.Tensor, hidden: tf.Tensor, taught: tf.Tensor, is_opening: tf.Tensor, tokens: tf.Tensor
    ) -> list[Any]:
        logits, plain, lean = self._logits(hidden, taught)
        columns = sliced_columns(self._model.softmax, self._tile.entries, tokens)
        teachers = (self._guided(plain, lean, guidance, is_opening) for guidance in self._recipe.teacher_guidances)
        each = [tf.gather(tf.nn.softmax(some), columns, batch_dims=1) for some in (plain, *teachers, logits)]
        return [tf.stack(each, 1), ()]

    def validate(self, hidden: tf.Tensor, targets: tf.Tensor, batch: GuidedBatch) -> tf.Tensor:
        """Each real token's probability under the plain codes, each of the recipe's teachers, and the student."""
        inputs, count = [hidden, targets, batch.is_opening, batch.targets], len(self._recipe.teacher_guidances) + 2
        return in_chunks(self._probabilities, self._tile, batch.weights, inputs, [[count]])[0]
