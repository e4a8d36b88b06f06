"""Update rules, each a pure function of one tensor's gradient and state.

Keras's optimizers reduce across replicas themselves and keep their state by position. These leave reduction,
clipping and skipping to the step, and their state is stored under the name of its weight.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

Shape = tuple[int, ...]
Update = tuple[tf.Tensor, list[tf.Tensor]]  # The direction to move against, and the new state.


class Optimizer(NamedTuple):
    state: Callable[[Shape], list[tuple[Shape, float]]]  # The shape and starting value of each tensor of state.
    update: Callable[[tf.Tensor, Sequence[tf.Tensor], tf.Tensor], Update]


def _adamw(gradient: tf.Tensor, state: Sequence[tf.Tensor], count: tf.Tensor) -> Update:
    mean = 0.9 * state[0] + 0.1 * gradient
    square = 0.999 * state[1] + 0.001 * gradient * gradient
    return mean / (1 - 0.9**count) / (tf.sqrt(square / (1 - 0.999**count)) + 1e-8), [mean, square]


def _adagrad(gradient: tf.Tensor, state: Sequence[tf.Tensor], count: tf.Tensor) -> Update:
    total = state[0] + gradient * gradient
    return gradient * tf.math.rsqrt(total), [total]


def _adafactor(gradient: tf.Tensor, state: Sequence[tf.Tensor], count: tf.Tensor) -> Update:
    """Shazeer and Stern (2018), with no momentum and an absolute learning rate."""
    rate, square = count**-0.8, gradient * gradient + 1e-30
    if len(state) == 1:
        state = [state[0] + rate * (square - state[0])]
        direction = gradient * tf.math.rsqrt(state[0])
    else:
        rows = (1 - rate) * state[0] + rate * tf.reduce_mean(square, 1)
        columns = (1 - rate) * state[1] + rate * tf.reduce_mean(square, 0)
        state = [rows, columns]
        direction = gradient * tf.math.rsqrt(rows / tf.reduce_mean(rows))[:, None] * tf.math.rsqrt(columns)
    return direction / tf.maximum(1.0, tf.sqrt(tf.reduce_mean(direction * direction))), state


OPTIMIZERS = {
    "adamw": Optimizer(lambda shape: [(shape, 0.0), (shape, 0.0)], _adamw),
    "adagrad": Optimizer(lambda shape: [(shape, 0.1)], _adagrad),  # 0.1 as in TensorFlow 1, which trained CTRL.
    "adafactor": Optimizer(lambda shape: [((length,), 0.0) for length in shape], _adafactor),
}
