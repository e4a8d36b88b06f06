"""Run a block without keeping its activations, and compute them again on the way back.

Every block has the same shape, so the first block's code runs on each block's weights, and XLA compiles two small
programs in place of one that holds the whole model.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ctrl_ft.model.transformer import Block
from ctrl_ft.training.in_place import compiled

Tensors = Sequence[tf.Tensor]


def recomputing(template: Block) -> Callable[..., tuple[tf.Tensor, None]]:
    """A `run_block` for `Transformer.call`."""

    def apply(x: tf.Tensor, learned: Tensors, frozen: Tensors, bias: tf.Tensor, seeds: tf.Tensor | None) -> tf.Tensor:
        (y, _), _ = template.stateless_call(learned, frozen, x, bias, seeds)
        return y

    def gradients(dy: tf.Tensor, x: tf.Tensor, learned: Tensors, *rest: Any) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch([x, *learned])
            y = apply(x, learned, *rest)
        return list(tape.gradient(y, [x, *learned], dy))

    forward, backward = compiled(apply), compiled(gradients)

    def run_block(
        block: Block, x: tf.Tensor, bias: tf.Tensor, seeds: tf.Tensor | None, *_: None
    ) -> tuple[tf.Tensor, None]:
        frozen = [tf.convert_to_tensor(variable) for variable in block.non_trainable_variables]

        @tf.custom_gradient
        def run(x: tf.Tensor, *learned: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
            # Hidden from the tape, which would otherwise have `forward` return every activation.
            inputs = tf.nest.map_structure(tf.stop_gradient, (x, list(learned), frozen))
            return forward(*inputs, bias, seeds), lambda dy: backward(dy, *inputs, bias, seeds)

        return run(x, *map(tf.convert_to_tensor, block.trainable_variables)), None

    return run_block
