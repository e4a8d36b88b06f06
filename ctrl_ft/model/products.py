"""Matrix products are most of the work: compute their gradients in the fastest form, and none of them twice."""

from collections.abc import Callable, Iterable

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla


class Tap:
    """Records the products of a pass. Given those of an earlier pass, it puts them in place of the new ones.

    Gradients go through the new product, but nothing reads its value, so XLA never computes it.
    """

    def __init__(self, earlier: Iterable[tf.Tensor] = ()) -> None:
        self.products: list[tf.Tensor] = []
        self._earlier = iter(earlier)

    def __call__(self, product: tf.Tensor) -> tf.Tensor:
        self.products.append(product)
        return tf.grad_pass_through(lambda new: next(self._earlier, new))(product)


@tf.function(jit_compile=True, autograph=False)
def outer_sum(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """`[rows, a]` and `[rows, b]` to `[a, b]`.

    On a CPU, XLA computes a product whose left side is transposed in float32, at half the speed. So that side is copied
    into place first. The inner barrier keeps its computation out of the strided copy, and the outer one, on a flat
    tensor, keeps the copy from being turned back into a layout.
    """
    if tf.config.get_visible_devices("GPU"):
        return tf.matmul(left, right, transpose_a=True)
    (flat,) = xla.optimization_barrier(tf.reshape(tf.transpose(xla.optimization_barrier(left)[0]), [-1]))
    return tf.matmul(tf.reshape(flat, left.shape[::-1]), right)


@tf.custom_gradient
def learning_product(x: tf.Tensor, matrix: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
    """`x` times the transpose of a `matrix` that is being trained."""
    return tf.matmul(x, matrix, transpose_b=True), lambda dy: [tf.matmul(dy, matrix), outer_sum(dy, x)]
