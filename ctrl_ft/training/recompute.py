"""Gradient checkpointing: run each block without keeping its activations, and compute them again on the way back.

Every block has the same shape, so the first block's code runs on each block's weights. Outside a larger program, XLA
then compiles two small ones in place of one that holds the whole model.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from ctrl_ft.model.transformer import Block, Transformer
from ctrl_ft.runtime.graphs import compiled

Tensors = Sequence[tf.Tensor]


class _Products:
    """Hooks a block's linear layers, to record their results or to put those of an earlier pass in their place.

    Gradients go through the new product, but nothing reads its value, so XLA never computes it.
    """

    def __init__(self, block: Block) -> None:
        self.recorded: list[tf.Tensor] = []
        self.earlier: Iterator[tf.Tensor] = iter(())
        for _, linear in block.linears()[:-1]:  # No gradient needs the result of the last.
            linear.call = functools.partial(self._hook, linear.call)  # type: ignore[method-assign]

    def _hook(self, call: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
        self.recorded.append(call(x))
        return tf.grad_pass_through(lambda new: next(self.earlier, new))(self.recorded[-1])


def recompute_blocks(model: Transformer, keep_products: bool) -> None:
    """Change a model's blocks for good. A block's products are little of its memory, and most of its time."""
    template = model.blocks[0]
    products = _Products(template)

    def apply(earlier: Tensors, x: tf.Tensor, learned: Tensors, frozen: Tensors, *rest: Any) -> tf.Tensor:
        products.recorded, products.earlier = [], iter(earlier)
        variables = [*template.trainable_variables, *template.non_trainable_variables]
        with keras.StatelessScope(list(zip(variables, [*learned, *frozen], strict=True))):
            return Block.call(template, x, *rest)

    @compiled
    def forward(*inputs: Any) -> tuple[tf.Tensor, Tensors]:
        return apply((), *inputs), products.recorded if keep_products else []

    @compiled
    def backward(dy: tf.Tensor, kept: Tensors, x: tf.Tensor, learned: Tensors, *rest: Any) -> list[tf.Tensor]:
        # In one program with the forward pass, XLA would see the same work twice, and keep the first results.
        dy, x, *kept = xla.optimization_barrier(dy, x, *kept)
        with tf.GradientTape() as tape:
            tape.watch([x, *learned])
            y = apply(kept, x, learned, *rest)
        return list(tape.gradient(y, [x, *learned], dy))

    def call(block: Block, x: tf.Tensor, positions: tf.Tensor, seeds: tf.Tensor | None, cache: None) -> tf.Tensor:
        frozen = [tf.convert_to_tensor(variable) for variable in block.non_trainable_variables]

        @tf.custom_gradient
        def run(x: tf.Tensor, *learned: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
            # Hidden from the tape, which would otherwise have `forward` return every activation.
            inputs = tf.nest.map_structure(tf.stop_gradient, (x, list(learned), frozen))
            y, kept = forward(*inputs, positions, seeds)
            return y, lambda dy: backward(dy, kept, *inputs, positions, seeds)

        return run(x, *map(tf.convert_to_tensor, block.trainable_variables))

    for block in model.blocks:
        block.call = functools.partial(call, block)  # type: ignore[method-assign]
