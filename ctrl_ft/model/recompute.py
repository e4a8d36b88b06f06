"""Gradient checkpointing: run a block without keeping its activations, and compute them again on the way back."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from ctrl_ft.model.attention import Tap
from ctrl_ft.model.block import Block
from ctrl_ft.model.setup import Setup
from ctrl_ft.runtime.graphs import compiled
from ctrl_ft.runtime.sharding import Shard

Tensors = Sequence[tf.Tensor]


class Recomputation:
    """For all the blocks that have the traits of `template`, whose code then runs on the weights of each.

    Outside a larger program, XLA then compiles two small programs for each kind of block, and none for the model.
    A block's matrix products are little of its memory and most of its time, so `keep_products` saves most of that.
    """

    def __init__(self, template: Block, setup: Setup) -> None:
        self._template, self._keep_products, self._sharding = template, setup.keep_products, setup.sharding
        self._forward, self._backward = compiled(self._forward_pass), compiled(self._backward_pass)

    def __call__(self, block: Block, streams: Tensors, *others: tf.Tensor | None) -> Tensors:
        """`others` are the block's further arguments, which have no gradient."""
        frozen, count = [tf.convert_to_tensor(variable) for variable in block.non_trainable_variables], len(streams)

        @tf.custom_gradient
        def run(*inputs: tf.Tensor) -> tuple[Tensors, Callable[..., list[tf.Tensor]]]:
            # Hidden from the tape, which would otherwise have the forward pass return every activation.
            xs, *held = tf.nest.map_structure(tf.stop_gradient, (list(inputs[:count]), list(inputs[count:]), frozen))
            ys, kept = self._forward(xs, *self._gathered(held, after=xs[0]), *others)

            def backward(*dys: tf.Tensor) -> list[tf.Tensor]:
                gradients = self._backward(list(dys), kept, xs, *self._gathered(held, after=dys[0]), *others)
                return self._scattered(gradients[:count], gradients[count:])

            return ys, backward

        return list(run(*streams, *map(tf.convert_to_tensor, block.trainable_variables)))

    def _gathered(self, held: Sequence[Tensors], after: tf.Tensor) -> Sequence[Tensors]:
        """A block's learned weights and its frozen ones, whole. Shards are gathered for each pass, and then dropped."""
        if not (sharding := self._sharding):
            return held
        groups = self._template.trainable_variables, self._template.non_trainable_variables
        return [
            [
                sharding.all_gather(value, variable.shape[1], after) if isinstance(variable, Shard) else value
                for variable, value in zip(variables, values, strict=True)
            ]
            for variables, values in zip(groups, held, strict=True)
        ]

    def _scattered(self, dxs: Tensors, gradients: Tensors) -> list[tf.Tensor]:
        """The gradient of a shard is summed over the replicas at once, before the pass goes on to the next block."""
        if not (sharding := self._sharding):
            return [*dxs, *gradients]
        shares = [
            tf.cast(sharding.reduce_scatter(gradient), gradient.dtype) if isinstance(variable, Shard) else gradient
            for variable, gradient in zip(self._template.trainable_variables, gradients, strict=True)
        ]
        with tf.control_dependencies(shares):
            return [*map(tf.identity, dxs), *shares]

    def _apply(self, tap: Tap, xs: Tensors, learned: Tensors, frozen: Tensors, *others: Any) -> Tensors:
        positions, seeds, seen_until = others
        variables = [*self._template.trainable_variables, *self._template.non_trainable_variables]
        with keras.StatelessScope(list(zip(variables, [*learned, *frozen], strict=True))):
            return self._template.call(xs, positions, seeds, seen_until, tap=tap)

    def _forward_pass(self, *inputs: Any) -> tuple[Tensors, Tensors]:
        products: list[tf.Tensor] = []

        def record(product: tf.Tensor) -> tf.Tensor:
            products.append(product)
            return product

        return self._apply(record, *inputs), products if self._keep_products else []

    def _backward_pass(self, dys: Tensors, kept: Tensors, xs: Tensors, learned: Tensors, *rest: Any) -> list[tf.Tensor]:
        # In one program with the forward pass, XLA would see the same work twice, and keep the first results.
        dys, kept, xs = tf.nest.pack_sequence_as((dys, kept, xs), xla.optimization_barrier(*dys, *kept, *xs))
        earlier = iter(kept)
        # Gradients go through the new product, but nothing reads its value, so XLA never computes it.
        replace = tf.grad_pass_through(lambda product: next(earlier, product))
        with tf.GradientTape() as tape:
            tape.watch([*xs, *learned])
            ys = self._apply(replace, xs, learned, *rest)
        return list(tape.gradient(ys, [*xs, *learned], dys))
