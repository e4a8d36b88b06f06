"""The layers that hold weights. Each is made empty, and gets its variables when `load` reads their values.

Products and activations are in the model's precision. Norms and logits are in float32.
"""

import operator
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.products import project, project_converting
from ctrl_ft.runtime.sharding import Sharding, rows_of

VOCABULARY_SLICE = 8192
Arrays = Mapping[str, np.ndarray]
Part = Callable[[tf.Tensor], tf.Tensor]  # Cuts some of the vocabulary from a table.


class Layer(keras.layers.Layer):
    def __init__(self, name: str, precision: str, sharding: Sharding | None = None) -> None:
        super().__init__(name=name, autocast=False, dtype="float32")
        self.precision, self.sharding = precision, sharding
        self.built = True

    def load(self, weights: Arrays, matrix_type: str) -> None:
        """Take this layer's own weights. A kernel or a vocabulary is held in `matrix_type`."""

    def hold(self, name: str, value: np.ndarray | tf.Tensor, trainable: bool = True) -> keras.Variable:
        """Make a variable straight from its value: nothing is filled with random numbers first."""
        if self.sharding and len(value.shape) == 2:
            return self.sharding.hold(name, np.asarray(value), trainable and self.trainable)
        return self.add_weight(
            name=name,
            shape=value.shape,
            dtype=value.dtype.name,
            initializer=lambda shape, dtype: tf.convert_to_tensor(value),
            trainable=trainable and self.trainable,
        )

    def take(self, weights: Arrays, name: str, dtype: str = "float32") -> keras.Variable:
        return self.hold(name, weights[name].astype("float32" if self.trainable else dtype, copy=False))


def gelu(x: tf.Tensor) -> tf.Tensor:
    """GPT-2's tanh approximation, written with a sigmoid in fewer operations."""
    return x * tf.sigmoid(x * (1.5957691216 + 0.0713548163 * x * x))


def silu(x: tf.Tensor) -> tf.Tensor:
    return x * tf.sigmoid(x)


def unit_rms(x: tf.Tensor, epsilon: float) -> tf.Tensor:
    return x * tf.math.rsqrt(tf.reduce_mean(x * x, -1, keepdims=True) + epsilon)


class Norm(Layer):
    """Layer norm, or RMS norm, which neither centres nor shifts."""

    def __init__(self, name: str, architecture: Architecture) -> None:
        super().__init__(name, "float32")
        self.epsilon, self.centres = architecture.epsilon, architecture.norm == "layer"

    def load(self, weights: Arrays, matrix_type: str) -> None:
        self.scale = self.take(weights, f"{self.name}.scale")
        self.bias = self.take(weights, f"{self.name}.bias") if self.centres else None

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x = tf.cast(x, tf.float32)
        if self.centres:
            x -= tf.reduce_mean(x, -1, keepdims=True)
        x = unit_rms(x, self.epsilon) * self.scale
        return x + self.bias if self.centres else x


class Linear(Layer):
    """`x W' + b`, for `[rows, inputs]`."""

    def __init__(self, name: str, architecture: Architecture, precision: str, sharding: Sharding | None) -> None:
        super().__init__(name, precision, sharding)
        self.shape, self.biased = architecture.shapes()[f"{name}.kernel"], f"{name}.bias" in architecture.shapes()
        self.is_transposed = False

    def load(self, weights: Arrays, matrix_type: str) -> None:
        self.load_kernel(weights, matrix_type)
        self.bias = self.take(weights, f"{self.name}.bias", self.precision) if self.biased else None

    def load_kernel(self, weights: Arrays, matrix_type: str) -> None:
        # To write in float32, a CPU multiplies few rows fastest by `[inputs, outputs]`, with oneDNN and without.
        self.is_transposed = not self.trainable and matrix_type == "float32"
        name = f"{self.name}.kernel"
        if self.is_transposed:
            self.kernel = self.hold(name, tf.transpose(weights[name]))
        else:
            self.kernel = self.hold(name, weights[name].astype(matrix_type, copy=False))

    def multiply(self, x: tf.Tensor) -> tf.Tensor:
        if self.is_transposed:
            return tf.matmul(x, self.kernel)
        return project_converting(x, tf.convert_to_tensor(self.kernel))

    def call(self, x: tf.Tensor) -> tf.Tensor:
        y = self.multiply(tf.cast(x, self.precision))
        return y + tf.cast(tf.convert_to_tensor(self.bias), self.precision) if self.biased else y


class Embedding(Layer):
    """A vector for each index, in float32: the learned positions, and the new codes."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "float32")

    def load(self, weights: Arrays, matrix_type: str) -> None:
        self.matrix = self.take(weights, self.name)

    def call(self, indices: tf.Tensor) -> tf.Tensor:
        return _rows(self.matrix, indices)


class Vocabulary(Layer):
    """A vector for each token. It turns ids into vectors, and vectors into logits.

    GPT-2's logits lie near -100, where bfloat16 moves in steps of 0.5. That offset comes from the mean vector, so in
    half precision the mean is held apart in float32. A matrix that is trained in float32 is centred as it is used.
    """

    def __init__(
        self,
        name: str,
        precision: str,
        biased: bool,
        sharding: Sharding | None = None,
        multiple: int = 1,
        cap: float | None = None,
    ) -> None:
        super().__init__(name, precision, sharding)
        self.biased, self._multiple, self.cap = biased, multiple, cap

    def load(self, weights: Arrays, matrix_type: str) -> None:
        def padded(table: np.ndarray) -> np.ndarray:
            self.size, missing = len(table), -len(table) % self._multiple
            return np.concatenate([table, np.resize(table, (missing, *table.shape[1:]))]) if missing else table

        self.load_matrix(padded(weights[self.name]), matrix_type)
        self.bias = self.hold("softmax_bias", padded(weights["softmax_bias"])) if self.biased else None

    def load_matrix(self, matrix: np.ndarray, matrix_type: str) -> None:
        self.centre, self.holds_centred = None, matrix_type != "float32"
        if self.holds_centred or self.precision != "float32":
            centre = self.centre_of(matrix)
            self.centre = self.hold(f"{self.name}_centre", centre, trainable=False)
            if self.holds_centred:
                matrix = np.subtract(matrix, centre, out=np.empty(matrix.shape, matrix_type), casting="unsafe")
        self.matrix = self.hold(self.name, matrix)

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        return self.sharding.rows(self.matrix, ids) if self.sharding else tf.cast(_rows(self.matrix, ids), tf.float32)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return self.rows(ids) + self.centre if self.holds_centred else self.rows(ids)

    def centred(self, part: Part) -> tf.Tensor:
        """The rows that `part` cuts from the matrix, ready for a product."""
        rows = part(tf.convert_to_tensor(self.matrix))
        return tf.cast(rows if self.centre is None or self.holds_centred else rows - self.centre, self.precision)

    def multiply(self, x: tf.Tensor, part: Part) -> tf.Tensor:
        if self.holds_centred:
            return tf.cast(project_converting(x, part(tf.convert_to_tensor(self.matrix))), tf.float32)
        return tf.cast(project(x, self.centred(part)), tf.float32)

    def logits(self, hidden: tf.Tensor) -> tf.Tensor:
        """`[rows, width]` to `[rows, vocabulary]`."""
        x = tf.cast(hidden, self.precision)
        if self.converts_its_matrix:  # A slice at a time, and never the whole.
            slices: list[tf.Tensor] = []
            for start in range(0, self.matrix.shape[0], VOCABULARY_SLICE):
                with tf.control_dependencies(slices[-1:]):
                    slices.append(self.multiply(x, operator.itemgetter(slice(start, start + VOCABULARY_SLICE))))
            logits = tf.concat(slices, 1)
        else:
            logits = self.multiply(x, tf.identity)
        if self.centre is not None:
            logits += tf.reduce_sum(hidden * self.centre, -1, keepdims=True)
        return self.capped(logits if self.bias is None else logits + self.bias)[:, : self.size]

    def capped(self, logits: tf.Tensor) -> tf.Tensor:
        return self.cap * tf.tanh(logits / self.cap) if self.cap else logits

    def before_the_cap(self, gradient: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """The gradient of the logits before they were capped, from that of the capped `logits`."""
        return gradient * (1 - tf.minimum(tf.square(logits / self.cap), 1)) if self.cap else gradient

    def centre_of(self, matrix: np.ndarray) -> np.ndarray:
        """Capped logits have no offset to speak of, and one that was taken out would change them."""
        mean: np.ndarray = matrix.mean(axis=0, dtype=np.float64).astype(np.float32)
        return np.zeros_like(mean) if self.cap else mean

    @property
    def converts_its_matrix(self) -> bool:
        return bool(self.matrix.dtype != self.precision)


def _rows(table: keras.Variable, indices: tf.Tensor) -> tf.Tensor:
    """Gather from the value: gathering from the variable would make TensorFlow copy it on every later read."""
    return rows_of(tf.convert_to_tensor(table), indices)
