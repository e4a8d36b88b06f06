"""AdamW, Adagrad and Adafactor, as pure functions of one tensor's gradient and optimizer state.

Keras's optimizers all-reduce by themselves and keep their state by position. These rules leave the all-reduce,
clipping and skipping to the step, and their state is stored under the name of its weight.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import tensorflow as tf

from ctrl_ft.model.architecture import Shape

State = Sequence[tf.Tensor]
Slots = list[tuple[Shape, float]]  # The shape and the initial value of each tensor of a state.

_ADAM_BETA_1 = 0.9
_ADAM_BETA_2 = 0.999
_ADAM_EPSILON = 1e-8
_ADAGRAD_INITIAL_VALUE = 0.1  # As in TensorFlow 1, which trained CTRL.
_ADAFACTOR_DECAY_EXPONENT = -0.8
_ADAFACTOR_EPSILON = 1e-30


class Rule(NamedTuple):
    """An optimizer's arithmetic for one tensor.

    `next_state` and `direction` take the gradient, the state, and the number of the update, counted from 1.
    """

    initial_state: Callable[[Shape], Slots]
    next_state: Callable[[tf.Tensor, State, tf.Tensor], State]
    direction: Callable[[tf.Tensor, State, tf.Tensor], tf.Tensor]  # From the new state. The weight moves against it.
    is_elementwise: bool = True  # If not, a shard's update needs the whole gradient.


def _adamw_initial_state(shape: Shape) -> Slots:
    return [(shape, 0.0), (shape, 0.0)]


def _adamw_next_state(gradient: tf.Tensor, state: State, count: tf.Tensor) -> State:
    first_moment, second_moment = state
    return [
        _ADAM_BETA_1 * first_moment + (1 - _ADAM_BETA_1) * gradient,
        _ADAM_BETA_2 * second_moment + (1 - _ADAM_BETA_2) * gradient * gradient,
    ]


def _adamw_direction(gradient: tf.Tensor, state: State, count: tf.Tensor) -> tf.Tensor:
    first_moment, second_moment = state
    corrected_first = first_moment / (1 - _ADAM_BETA_1**count)
    corrected_second = second_moment / (1 - _ADAM_BETA_2**count)
    return corrected_first / (tf.sqrt(corrected_second) + _ADAM_EPSILON)


def _adagrad_initial_state(shape: Shape) -> Slots:
    return [(shape, _ADAGRAD_INITIAL_VALUE)]


def _adagrad_next_state(gradient: tf.Tensor, state: State, count: tf.Tensor) -> State:
    (sum_of_squares,) = state
    return [sum_of_squares + gradient * gradient]


def _adagrad_direction(gradient: tf.Tensor, state: State, count: tf.Tensor) -> tf.Tensor:
    (sum_of_squares,) = state
    return gradient * tf.math.rsqrt(sum_of_squares)


def _adafactor_initial_state(shape: Shape) -> Slots:
    """One vector for each axis: a matrix's second moments by row and by column, or a vector's own."""
    return [((length,), 0.0) for length in shape]


def _adafactor_next_state(gradient: tf.Tensor, state: State, count: tf.Tensor) -> State:
    """Update the moving averages of the squared gradient, which for a matrix are factored into rows and columns."""
    rate = count**_ADAFACTOR_DECAY_EXPONENT
    square = gradient * gradient + _ADAFACTOR_EPSILON
    is_factored = len(state) == 2
    means = [tf.reduce_mean(square, 1), tf.reduce_mean(square, 0)] if is_factored else [square]
    return [(1 - rate) * old + rate * mean for old, mean in zip(state, means, strict=True)]


def _adafactor_direction(gradient: tf.Tensor, state: State, count: tf.Tensor) -> tf.Tensor:
    """Divide the gradient by the root of its estimated second moment, and clip the root mean square to 1."""
    direction = gradient * tf.math.rsqrt(state[-1])
    is_factored = len(state) == 2
    if is_factored:
        by_row = state[0]
        direction *= tf.math.rsqrt(by_row / tf.reduce_mean(by_row))[:, None]
    rms = tf.sqrt(tf.reduce_mean(direction * direction))
    return direction / tf.maximum(1.0, rms)


RULES = {
    "adamw": Rule(_adamw_initial_state, _adamw_next_state, _adamw_direction),
    "adagrad": Rule(_adagrad_initial_state, _adagrad_next_state, _adagrad_direction),
    # Shazeer and Stern (2018), with no momentum and an absolute learning rate.
    "adafactor": Rule(_adafactor_initial_state, _adafactor_next_state, _adafactor_direction, is_elementwise=False),
}
