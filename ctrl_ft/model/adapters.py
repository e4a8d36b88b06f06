"""LoRA wraps a model's linear layers, and int8 replaces them. Both are applied before the weights are loaded."""

import zlib
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from ctrl_ft.model.layers import Layer, Linear, Norm, Table, Vocabulary, Weights
from ctrl_ft.model.products import project
from ctrl_ft.model.transformer import Transformer


class Int8Linear(Linear):
    """A frozen kernel in 8 bits, with a scale for each output."""

    def load_kernel(self, weights: Weights, matrix_type: str) -> None:
        self.trainable = False
        kernel = weights[f"{self.name}.kernel"]
        scale = np.maximum(np.abs(kernel).max(axis=1), 1e-12) / 127
        self.scale = self.hold(f"{self.name}.scale", scale)
        self.kernel = self.hold(f"{self.name}.kernel", np.rint(kernel / scale[:, None]).astype(np.int8))

    def multiply(self, x: tf.Tensor) -> tf.Tensor:
        # Whole numbers up to 127 could overflow a float16 product, so x is made smaller by as much.
        return tf.cast(tf.cast(super().multiply(x / 128), tf.float32) * (self.scale * 128), self.precision)


class LoraLinear(Layer):
    """A frozen layer plus `(x A') B'`. Keras's own LoRA would build the merged kernel on every call."""

    def __init__(self, base: Linear, rank: int, seed: int) -> None:
        super().__init__(f"{base.name}.lora", base.precision)
        self.base, self.role, self.rank, self.seed = base, base.role, rank, seed

    def load(self, weights: Weights, matrix_type: str) -> None:
        (outputs, inputs), prefix = self.base.shape, f"{self.base.name}."
        random = np.random.default_rng([self.seed, zlib.crc32(prefix.encode())])
        start = random.uniform(-1, 1, (self.rank, inputs)) / np.sqrt(inputs)
        self.a = self.hold(prefix + "lora_a", start.astype(np.float32))
        self.b = self.hold(prefix + "lora_b", np.zeros((outputs, self.rank), np.float32))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x, a, b = (tf.cast(tf.convert_to_tensor(each), self.precision) for each in (x, self.a, self.b))
        return self.base(x) + project(project(x, a), b)


def _replace_linears(model: Transformer, replacement: Callable[[Linear], Layer]) -> None:
    for block in model.blocks:
        for owner, linear in block.linears():
            owner._tracker.untrack(linear)  # Keras has no public way to let go of a layer, and would load it too.
            setattr(owner, linear.role, replacement(linear))


def quantize(model: Transformer) -> None:
    """Have a model's blocks hold their kernels in 8 bits."""
    _replace_linears(model, lambda linear: Int8Linear(linear.name, model.architecture, model.precision))


def add_lora(model: Transformer, rank: int, seed: int) -> None:
    """Freeze all but the new codes, and give every linear layer an adapter."""
    for layer in model.sublayers():
        if isinstance(layer, Linear | Norm | Table | Vocabulary) and layer is not model.code_embedding:
            layer.trainable = False
    _replace_linears(model, lambda linear: LoraLinear(linear, rank, seed))
