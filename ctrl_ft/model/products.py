"""Matrix products are most of the work, so each is written in the form that its runtime computes fastest."""

from collections.abc import Callable

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from ctrl_ft.runtime.graphs import compiled, is_compiling

FEW_ROWS = 8


def project(x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """`[rows, inputs]` times `[outputs, inputs]`."""
    if is_compiling():
        return _product(x, matrix)
    if x.dtype != tf.float32:
        return tf.matmul(x, matrix, transpose_b=True)
    # Without oneDNN, the form above is ten times slower for a few rows, and a SavedModel cannot know where it will run.
    return tf.transpose(tf.matmul(matrix, x, transpose_b=True))


def project_converting(x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """`project`, with a matrix that may be held in another type than `x`."""

    def convert_first() -> tf.Tensor:
        with tf.control_dependencies([x]):  # Or a graph would convert every layer's matrix at once, ahead of need.
            return project(x, tf.cast(matrix, x.dtype))

    if matrix.dtype == x.dtype:
        return project(x, matrix)
    if is_compiling():
        return convert_first()
    return tf.cond(tf.shape(x)[0] <= FEW_ROWS, lambda: convert_while_summing(x, matrix), convert_first)


@compiled
def convert_while_summing(x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """XLA makes one loop of this. For a few rows, writing out the converted matrix would take most of the time."""
    return tf.cast(tf.reduce_sum(tf.cast(x[:, None], tf.float32) * tf.cast(matrix, tf.float32), -1), x.dtype)


@tf.custom_gradient
def _product(x: tf.Tensor, matrix: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
    return tf.matmul(x, matrix, transpose_b=True), lambda dy: [tf.matmul(dy, matrix), outer_sum(dy, x)]


@compiled
def outer_sum(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """`[rows, a]` and `[rows, b]` to `[a, b]`.

    On a CPU, XLA computes a product whose left side is transposed in float32, at half the speed. So that side is copied
    into place first, apart from the work that makes it. The copy is slow, so a much wider side goes on the right.
    """
    if tf.config.get_visible_devices("GPU"):
        return tf.matmul(left, right, transpose_a=True)
    if left.shape[1] > 2 * right.shape[1]:
        return tf.transpose(_in_memory(outer_sum(right, left)))
    return tf.matmul(_in_memory(tf.transpose(_in_memory(left))), right)


def _in_memory(x: tf.Tensor) -> tf.Tensor:
    """XLA has to write `x` out row by row here. Only a flat tensor cannot be given another layout."""
    return tf.reshape(xla.optimization_barrier(tf.reshape(x, [-1]))[0], x.shape)
