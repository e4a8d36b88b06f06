"""The layers that hold weights. Activations between them are float32; only matrix products are in half precision."""

import operator
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.products import Tap, learning_product

VOCABULARY_SLICE = 8192
Part = Callable[[tf.Tensor], tf.Tensor]  # Cuts some of the vocabulary from a table.


@dataclass(frozen=True)
class Setup:
    """Where a model's weights come from, how they are held, and which of them learn."""

    weights: Mapping[str, np.ndarray]
    precision: str = "float32"
    method: str | None = None  # "full" or "lora" to train.
    int8: bool = False
    lora_rank: int = 0
    dropout: float = 0.0
    seed: int = 0
    centre: np.ndarray | None = None  # In place of the mean of the embedding in `weights`.

    @property
    def matrix_type(self) -> str:
        if self.method == "full":
            return "float32"
        if self.precision == "float32" and (self.method == "lora" or self.int8):
            return "float16"
        return self.precision


class Layer(keras.layers.Layer):
    def __init__(self, setup: Setup, prefix: str) -> None:
        super().__init__(name=prefix.rstrip(".") or None, autocast=False, dtype="float32")
        self.prefix = prefix
        self.precision = setup.precision
        self.learns = setup.method == "full"
        self.built = True

    def hold(self, name: str, value: np.ndarray, trainable: bool | None = None) -> keras.Variable:
        """Make a variable straight from its value: nothing is filled with random numbers first."""
        return self.add_weight(
            name=self.prefix + name,
            shape=value.shape,
            dtype=value.dtype.name,
            initializer=lambda shape, dtype: tf.convert_to_tensor(value),
            trainable=self.learns if trainable is None else trainable,
        )

    def load(self, setup: Setup, name: str, trainable: bool | None = None) -> keras.Variable:
        return self.hold(name, setup.weights[self.prefix + name], trainable)

    def project(self, x: tf.Tensor, matrix: tf.Tensor, tap: Tap | None = None) -> tf.Tensor:
        """`[rows, inputs]` times `[outputs, inputs]`, the layout in which a CPU multiplies few rows fastest."""
        x, matrix = tf.cast(x, self.precision), tf.cast(matrix, self.precision)
        product = learning_product(x, matrix) if self.learns else tf.matmul(x, matrix, transpose_b=True)
        return tf.cast(tap(product) if tap else product, tf.float32)


class LayerNorm(Layer):
    def __init__(self, setup: Setup, prefix: str, epsilon: float) -> None:
        super().__init__(setup, prefix)
        self.epsilon = epsilon
        self.scale, self.bias = self.load(setup, "scale"), self.load(setup, "bias")

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x -= tf.reduce_mean(x, -1, keepdims=True)
        return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + self.epsilon) * self.scale + self.bias


class Linear(Layer):
    """`x W' + b` for `[rows, inputs]`, with W optionally in 8 bits, and optionally plus LoRA's `(x A') B'`."""

    def __init__(self, setup: Setup, prefix: str) -> None:
        super().__init__(setup, prefix)
        kernel = setup.weights[prefix + "kernel"]
        outputs, inputs = kernel.shape
        self.step = self.lora_a = self.lora_b = None
        if setup.int8:
            step = np.maximum(np.abs(kernel).max(axis=1), 1e-12) / 127
            self.step = self.hold("step", step)
            self.kernel = self.hold("kernel", np.rint(kernel / step[:, None]).astype(np.int8))
        else:
            self.kernel = self.hold("kernel", kernel.astype(setup.matrix_type, copy=False))
        self.bias = self.load(setup, "bias")
        if setup.method == "lora":
            random = np.random.default_rng([setup.seed, zlib.crc32(prefix.encode())])
            start = random.uniform(-1, 1, (setup.lora_rank, inputs)) / np.sqrt(inputs)
            self.lora_a = self.hold("lora_a", start.astype(np.float32), trainable=True)
            self.lora_b = self.hold("lora_b", np.zeros((outputs, setup.lora_rank), np.float32), trainable=True)

    def call(self, x: tf.Tensor, tap: Tap | None = None) -> tf.Tensor:
        # Without this, a graph would convert every layer's kernel at once, ahead of need.
        with tf.control_dependencies([x] * (self.kernel.dtype != self.precision)):
            kernel = tf.cast(tf.convert_to_tensor(self.kernel), self.precision)
        if self.step is None:
            y = self.project(x, kernel, tap)
        else:  # Whole numbers up to 127 could overflow a float16 product, so x is made smaller by as much.
            y = self.project(x / 128, kernel, tap) * (self.step * 128)
        if self.lora_a is not None:
            y += self.project(self.project(x, self.lora_a), self.lora_b)
        return y + self.bias


class TiedEmbedding(Layer):
    """One matrix turns ids into vectors, and vectors into logits."""

    def __init__(self, setup: Setup, architecture: Architecture) -> None:
        super().__init__(setup, "")
        matrix = setup.weights["embedding"]
        self.centre = None
        if {setup.matrix_type, setup.precision} != {"float32"}:
            # GPT-2's logits lie near -100, where bfloat16 moves in steps of 0.5. That offset comes from the
            # mean embedding, so the mean is held apart in float32. A matrix that learns is centred as it is used.
            centre = centre_of(matrix) if setup.centre is None else setup.centre
            self.centre = self.hold("embedding_centre", centre, trainable=False)
            if not self.learns:
                matrix = np.subtract(matrix, centre, out=np.empty(matrix.shape, setup.matrix_type), casting="unsafe")
        self.matrix = self.hold("embedding", matrix)
        self.bias = self.load(setup, "softmax_bias") if architecture.is_ctrl else None
        self.codes = self.load(setup, "code_embedding", setup.method is not None) if architecture.code_rows else None

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        size = self.matrix.shape[0]
        x = tf.cast(_rows(self.matrix, tf.minimum(ids, size - 1)), tf.float32)
        if self.centre is not None and not self.learns:
            x += self.centre
        if self.codes is not None:
            x = tf.where((ids < size)[..., None], x, _rows(self.codes, tf.maximum(ids - size, 0)))
        return x

    def centred(self, part: Part) -> tf.Tensor:
        """The rows that `part` cuts from the matrix, ready for a product."""
        rows = part(tf.convert_to_tensor(self.matrix))
        return tf.cast(rows - self.centre if self.learns and self.centre is not None else rows, self.precision)

    def logits(self, hidden: tf.Tensor, part: Part | None = None, tap: Tap | None = None) -> tf.Tensor:
        """`[rows, width]` to `[rows, vocabulary]`, or to the entries that `part` cuts from the vocabulary."""
        if part is None and self.matrix.dtype != self.precision:  # Convert a slice at a time, and never the whole.
            slices: list[tf.Tensor] = []
            for start in range(0, self.matrix.shape[0], VOCABULARY_SLICE):
                with tf.control_dependencies(slices[-1:]):
                    slices.append(self.logits(hidden, operator.itemgetter(slice(start, start + VOCABULARY_SLICE))))
            return tf.concat(slices, 1)
        part = part or tf.identity
        logits = self.project(hidden, self.centred(part), tap)
        if self.centre is not None:
            logits += tf.reduce_sum(hidden * self.centre, -1, keepdims=True)
        return logits if self.bias is None else logits + part(tf.convert_to_tensor(self.bias))


def centre_of(embedding: np.ndarray) -> np.ndarray:
    centre: np.ndarray = embedding.mean(axis=0, dtype=np.float64).astype(np.float32)
    return centre


def _rows(table: keras.Variable, ids: tf.Tensor) -> tf.Tensor:
    """Gather from the value: gathering from the variable would make TensorFlow copy it on every later read."""
    return tf.gather(tf.convert_to_tensor(table), ids)
