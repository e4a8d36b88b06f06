"""LoRA wraps a model's linear layers, and int8 replaces them. `Setup` chooses between them."""

import zlib
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ctrl_ft.model.layers import Arrays, Layer, Linear
from ctrl_ft.model.products import project


class Int8Linear(Linear):
    """A frozen kernel in 8 bits, with a scale for each output."""

    def load_kernel(self, weights: Arrays, matrix_type: str) -> None:
        self.trainable = False
        kernel = weights[f"{self.name}.kernel"]
        scale = np.maximum(np.abs(kernel).max(axis=1), 1e-12) / 127
        self.scale = self.hold(f"{self.name}.scale", scale)
        self.kernel = self.hold(f"{self.name}.kernel", np.rint(kernel / scale[:, None]).astype(np.int8))

    def multiply(self, x: tf.Tensor) -> tf.Tensor:
        # Whole numbers up to 127 could overflow a float16 product, so x is made smaller by as much.
        return tf.cast(tf.cast(super().multiply(x / 128), tf.float32) * (self.scale * 128), self.precision)


class Lora(NamedTuple):
    rank: int
    seed: int


class LoraLinear(Layer):
    """A frozen layer plus `(x A') B'`. Keras's own LoRA would build the merged kernel on every call."""

    def __init__(self, base: Linear, lora: Lora) -> None:
        super().__init__(f"{base.name}.lora", base.precision)
        base.trainable = False
        self.base, (self.rank, self.seed) = base, lora

    def load(self, weights: Arrays, matrix_type: str) -> None:
        (outputs, inputs), prefix = self.base.shape, f"{self.base.name}."
        random = np.random.default_rng([self.seed, zlib.crc32(prefix.encode())])
        start = random.uniform(-1, 1, (self.rank, inputs)) / np.sqrt(inputs)
        self.a = self.hold(prefix + "lora_a", start.astype(np.float32))
        self.b = self.hold(prefix + "lora_b", np.zeros((outputs, self.rank), np.float32))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x, a, b = (tf.cast(tf.convert_to_tensor(each), self.precision) for each in (x, self.a, self.b))
        return self.base(x) + project(project(x, a), b)
