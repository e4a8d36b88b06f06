"""What a step minimizes. An objective turns the last hidden states and a batch into a loss and its gradients."""

from typing import NamedTuple, Protocol

import tensorflow as tf

from ctrl_ft.data.windows import Batch
from ctrl_ft.model.layers import Vocabulary
from ctrl_ft.model.loss import Tile, Totals, cross_entropy


class Loss(NamedTuple):
    sums: tf.Tensor  # `[rows]`: the loss of each row, summed over its targets, as it is reported.
    count: tf.Tensor  # Of the targets. The step divides by the count of the whole global batch.
    d_hidden: tf.Tensor
    totals: Totals  # The running sums of the softmax's gradients, with this batch's added.


class Objective(Protocol):
    def __call__(self, hidden: tf.Tensor, batch: Batch, scale: tf.Tensor | float, totals: Totals) -> Loss:
        """`hidden` is `[rows, length, width]`, and the gradients are those of `scale` times the summed loss.

        It runs under XLA, which drops the work for any result that the caller ignores.
        """


class NextToken:
    """Cross-entropy. A target's weight scales its gradient, and the reported loss is unweighted."""

    def __init__(self, softmax: Vocabulary, tile: Tile) -> None:
        self._softmax, self._tile = softmax, tile

    def __call__(self, hidden: tf.Tensor, batch: Batch, scale: tf.Tensor | float, totals: Totals) -> Loss:
        weights, counted = batch.weights * scale, tf.sign(batch.weights)
        losses, d_hidden, totals = cross_entropy(self._softmax, self._tile, hidden, batch.targets, weights, totals)
        return Loss(tf.reduce_sum(losses * counted, 1), tf.reduce_sum(counted), d_hidden, totals)
