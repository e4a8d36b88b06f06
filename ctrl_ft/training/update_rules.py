"""Update rules, as pure functions of one tensor's gradient and state.

Keras's optimizers reduce across replicas themselves and keep their state by position. These leave reduction,
clipping and skipping to the step, and their state is stored under the name of its weight.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from ctrl_ft.model.architecture import Shape

State = Sequence[tf.Tensor]


class Rule(NamedTuple):
    """The two rules take a gradient, the state, and the number of the update."""

    start: Callable[[Shape], list[tuple[Shape, float]]]  # The shape and starting value of each tensor of state.
    accumulate: Callable[[tf.Tensor, State, tf.Tensor], State]  # The new state.
    direction: Callable[[tf.Tensor, State, tf.Tensor], tf.Tensor]  # What to move against, given the new state.
    is_elementwise: bool = True  # If not, a shard's update needs the whole gradient.


def _adamw_accumulate(gradient: tf.Tensor, state: State, count: tf.Tensor) -> State:
    return [0.9 * state[0] + 0.1 * gradient, 0.999 * state[1] + 0.001 * gradient * gradient]


def _adamw_direction(gradient: tf.Tensor, state: State, count: tf.Tensor) -> tf.Tensor:
    mean, square = state
    return mean / (1 - 0.9**count) / (tf.sqrt(square / (1 - 0.999**count)) + 1e-8)


def _adafactor_accumulate(gradient: tf.Tensor, state: State, count: tf.Tensor) -> State:
    """Shazeer and Stern (2018), with no momentum and an absolute learning rate."""
    rate, square = count**-0.8, gradient * gradient + 1e-30
    means = [square] if len(state) == 1 else [tf.reduce_mean(square, 1), tf.reduce_mean(square, 0)]
    return [(1 - rate) * old + rate * mean for old, mean in zip(state, means, strict=True)]


def _adafactor_direction(gradient: tf.Tensor, state: State, count: tf.Tensor) -> tf.Tensor:
    direction = gradient * tf.math.rsqrt(state[-1])
    if len(state) == 2:
        direction *= tf.math.rsqrt(state[0] / tf.reduce_mean(state[0]))[:, None]
    return direction / tf.maximum(1.0, tf.sqrt(tf.reduce_mean(direction * direction)))


RULES = {
    "adamw": Rule(lambda shape: [(shape, 0.0), (shape, 0.0)], _adamw_accumulate, _adamw_direction),
    "adagrad": Rule(
        lambda shape: [(shape, 0.1)],  # As in TensorFlow 1, which trained CTRL.
        lambda gradient, state, count: [state[0] + gradient * gradient],
        lambda gradient, state, count: gradient * tf.math.rsqrt(state[0]),
    ),
    "adafactor": Rule(
        lambda shape: [((length,), 0.0) for length in shape],
        _adafactor_accumulate,
        _adafactor_direction,
        is_elementwise=False,
    ),
}
