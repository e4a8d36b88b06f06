"""Run a block without keeping its activations, and compute them again on the way back.

Every block has the same shape, so the first block's code runs on each block's weights, and XLA compiles two small
programs in place of one that holds the whole model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ctrl_ft.model.products import Tap
from ctrl_ft.model.transformer import Block
from ctrl_ft.training.in_place import compiled

Tensors = Sequence[tf.Tensor]


def recomputing(template: Block, keep_products: bool) -> Callable[..., tuple[tf.Tensor, None]]:
    """A `run_block` for `Transformer.call`. A block's products are little of its memory, and most of its time."""

    def apply(tap: Tap, x: tf.Tensor, learned: Tensors, frozen: Tensors, *rest: Any) -> tf.Tensor:
        (y, _), _ = template.stateless_call(learned, frozen, x, *rest, tap=tap)
        return y

    @compiled
    def forward(*inputs: Any) -> tuple[tf.Tensor, Tensors]:
        tap = Tap()
        return apply(tap, *inputs), tap.products if keep_products else []

    @compiled
    def backward(dy: tf.Tensor, products: Tensors, x: tf.Tensor, learned: Tensors, *rest: Any) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch([x, *learned])
            y = apply(Tap(products), x, learned, *rest)
        return list(tape.gradient(y, [x, *learned], dy))

    def run_block(
        block: Block, x: tf.Tensor, bias: tf.Tensor, seeds: tf.Tensor | None, *_: None
    ) -> tuple[tf.Tensor, None]:
        frozen = [tf.convert_to_tensor(variable) for variable in block.non_trainable_variables]

        @tf.custom_gradient
        def run(x: tf.Tensor, *learned: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
            # Hidden from the tape, which would otherwise have `forward` return every activation.
            inputs = tf.nest.map_structure(tf.stop_gradient, (x, list(learned), frozen))
            y, products = forward(*inputs, bias, seeds)
            return y, lambda dy: backward(dy, products, *inputs, bias, seeds)

        return run(x, *map(tf.convert_to_tensor, block.trainable_variables)), None

    return run_block
