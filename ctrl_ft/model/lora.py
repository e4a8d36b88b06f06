"""Low-rank adapters (LoRA), around a model's linear layers."""

import zlib
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ctrl_ft.model.layers import Arrays, Layer, Linear
from ctrl_ft.model.products import project


class Lora(NamedTuple):
    rank: int
    seed: int
    scale: float = 1.0  # Alpha over the rank.


class LoraLinear(Layer):
    """A frozen layer plus `scale (x A') B'`. Keras's own LoRA would build the merged kernel on every call."""

    def __init__(self, base: Linear, lora: Lora) -> None:
        super().__init__(f"{base.name}.lora", base.precision)
        base.trainable = False
        self.base, (self.rank, self.seed, self.scale) = base, lora

    def load(self, weights: Arrays, matrix_type: str) -> None:
        (outputs, inputs), prefix = self.base.shape, f"{self.base.name}."
        random = np.random.default_rng([self.seed, zlib.crc32(prefix.encode())])
        start = random.uniform(-1, 1, (self.rank, inputs)) / np.sqrt(inputs)
        self.a = self.hold(prefix + "lora_a", start.astype(np.float32))
        self.b = self.hold(prefix + "lora_b", np.zeros((outputs, self.rank), np.float32))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x, a, b = (tf.cast(tf.convert_to_tensor(each), self.precision) for each in (x, self.a, self.b))
        return self.base(x) + project(project(x, a) * self.scale, b)
