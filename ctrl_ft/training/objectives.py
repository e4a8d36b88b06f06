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
    """What an objective computes for one micro-batch."""

    sums: tf.Tensor  # `[rows]`: the loss of each row, summed over its targets, as it is reported.
    count: tf.Tensor  # Of the targets. The step divides by the count of the whole global batch.
    d_hidden: tf.Tensor  # `[rows, length, width]`: the gradient with respect to the last hidden states.
    totals: Totals  # The accumulated gradients of the softmax's weights, with this batch's added.


class Objective(Protocol):
    """A loss, with its gradients written by hand.

    `hidden` is the model's last hidden states, `[rows, length, width]`. The methods that take it run under XLA.
    """

    def blank(self, length: int) -> Any:
        """A padding row, which adds nothing to the loss. Every batch has its fields, which include a `Batch`'s."""

    def targets(self, batch: Any) -> tf.Tensor:
        """What the model's output is compared with. It is computed before the model's forward pass."""

    def __call__(
        self, hidden: tf.Tensor, targets: tf.Tensor, batch: Any, scale: tf.Tensor | float, totals: Totals
    ) -> Loss:
        """The batch's loss, and the gradients of `scale` times its sum."""

    def validate(self, hidden: tf.Tensor, targets: tf.Tensor, batch: Any) -> tf.Tensor:
        """For each row, the figures that the phase's validator needs."""


class NextToken:
    """Next-token cross-entropy. A target's weight scales its gradient, and the reported loss is unweighted.

    `classes` has the shape class of each token id. With it, any token of its class is right for a withheld target.
    """

    def __init__(self, softmax: Vocabulary, tile: Tile, classes: np.ndarray | None = None) -> None:
        self._softmax = softmax
        self._tile = tile
        self._classes = classes

    def blank(self, length: int) -> Batch:
        return blank_row(length)

    def targets(self, batch: Batch) -> tf.Tensor:
        return batch.targets

    def __call__(
        self, hidden: tf.Tensor, targets: tf.Tensor, batch: Batch, scale: tf.Tensor | float, totals: Totals
    ) -> Loss:
        weights = batch.weights * scale
        counted = tf.sign(batch.weights)
        shapes = None if self._classes is None else Shapes(tf.constant(self._classes), batch.withheld)
        losses, d_hidden, totals = cross_entropy(self._softmax, self._tile, hidden, targets, weights, totals, shapes)
        return Loss(tf.reduce_sum(losses * counted, 1), tf.reduce_sum(counted), d_hidden, totals)

    def validate(self, hidden: tf.Tensor, targets: tf.Tensor, batch: Batch) -> tf.Tensor:
        """The summed loss of each row, as `[rows]`. XLA drops the work for the gradients."""
        return self(hidden, targets, batch, 1.0, {}).sums


class Distillation:
    """The KL divergence between a teacher and a student, which are the same model with a frozen softmax.

    The student reads the distilled codes. The teacher reads the plain codes, with guidance and min-p.
    """

    def __init__(self, model: Transformer, recipe: Recipe, loss_chunk: int, entries: int) -> None:
        self._model = model
        self._recipe = recipe
        self._tile = Tile(max(1, loss_chunk // _LOGITS_FOR_A_TOKEN), entries, skips=True)

    def blank(self, length: int) -> GuidedBatch:
        return GuidedBatch.blank(length)

    def targets(self, batch: GuidedBatch) -> tf.Tensor:
        """The teacher's states under the plain codes and under their baseline, as `[rows, length, 2, width]`."""
        plain = self._model.hidden(batch.plain_ids, batch.positions, seen_until=batch.seen_until)
        rows = batch.baseline
        with tf.control_dependencies([plain]):  # One pass at a time takes half the memory.
            baseline = self._model.hidden(tf.identity(rows.ids), rows.positions, seen_until=rows.seen_until)
        aligned = tf.gather(baseline, batch.baseline_places, batch_dims=1)
        return tf.stack([plain, aligned], 2)

    def _logits(self, hidden: tf.Tensor, teacher_states: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The student's logits, the logits under the plain codes, and what one unit of guidance adds to the latter."""
        states = tf.concat([hidden, *tf.unstack(teacher_states, axis=1)], 0)
        student, plain, baseline = tf.split(sliced_logits(self._model.softmax, self._tile.entries, states), 3)
        return student, plain, plain - baseline

    def _guided(self, plain: tf.Tensor, direction: tf.Tensor, guidance: Any, is_opening: tf.Tensor) -> tf.Tensor:
        """The teacher's logits at this guidance, after min-p. The first token of a text or an answer gets neither."""
        min_p = tf.where(is_opening, 0.0, self._recipe.teacher_floor)
        return keep_plausible(plain + (guidance - 1) * direction, plain, min_p, is_opening)

    def _divergence(
        self,
        guidance: tf.Tensor,
        _carried: Any,
        weights: tf.Tensor,
        hidden: tf.Tensor,
        teacher_states: tf.Tensor,
        is_opening: tf.Tensor,
    ) -> list[Any]:
        """Each token's divergence, `[tokens]`, and its gradient, `[tokens, width]`, for one chunk of `in_chunks`.

        The gradient also has that of a penalty on the student's entropy.
        """
        softmax = self._model.softmax
        logits, plain, direction = self._logits(hidden, teacher_states)
        log_student = tf.nn.log_softmax(logits)
        log_teacher = tf.nn.log_softmax(self._guided(plain, direction, guidance, is_opening))
        entropy = -tf.reduce_sum(tf.exp(log_student) * log_student, 1, keepdims=True)
        sharpening = tf.where(is_opening, 0.0, self._recipe.sharpening)[:, None]
        d_logits = tf.exp(log_student) * (1 - sharpening * (log_student + entropy)) - tf.exp(log_teacher)
        d_hidden = sliced_gradient(softmax, self._tile.entries, softmax.before_the_cap(d_logits, logits))
        divergence = tf.reduce_sum(tf.exp(log_teacher) * (log_teacher - log_student), 1)
        return [divergence * weights, d_hidden * weights[:, None], ()]

    def __call__(
        self, hidden: tf.Tensor, targets: tf.Tensor, batch: GuidedBatch, scale: tf.Tensor | float, totals: Totals
    ) -> Loss:
        body = functools.partial(self._divergence, tf.reduce_max(batch.guidance))
        inputs = [hidden, targets, batch.is_opening]
        result_shapes = [(), hidden.shape[2:]]
        losses, d_hidden, _ = in_chunks(body, self._tile, batch.weights, inputs, result_shapes)
        return Loss(tf.reduce_sum(losses, 1), tf.reduce_sum(batch.weights), d_hidden * scale, totals)

    def _probabilities(
        self,
        _carried: Any,
        _weights: tf.Tensor,
        hidden: tf.Tensor,
        teacher_states: tf.Tensor,
        is_opening: tf.Tensor,
        tokens: tf.Tensor,
    ) -> list[Any]:
        """The probabilities that `validate` returns, as `[tokens, teachers + 2]`, for one chunk of `in_chunks`."""
        student, plain, direction = self._logits(hidden, teacher_states)
        columns = sliced_columns(self._model.softmax, self._tile.entries, tokens)
        teachers = [self._guided(plain, direction, guidance, is_opening) for guidance in self._recipe.teacher_guidances]
        each = [tf.gather(tf.nn.softmax(logits), columns, batch_dims=1) for logits in (plain, *teachers, student)]
        return [tf.stack(each, 1), ()]

    def validate(self, hidden: tf.Tensor, targets: tf.Tensor, batch: GuidedBatch) -> tf.Tensor:
        """Each real token's probability under the plain codes, each of the recipe's teachers, and the student.

        The shape is `[rows, length, teachers + 2]`.
        """
        inputs = [hidden, targets, batch.is_opening, batch.targets]
        count = len(self._recipe.teacher_guidances) + 2
        return in_chunks(self._probabilities, self._tile, batch.weights, inputs, [[count]])[0]
