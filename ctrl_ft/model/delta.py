"""The gated delta rule (Yang, Kautz and Hatamizadeh, 2024), which is the mixer of most blocks of Qwen3.5.

Each head has a memory, which maps keys to values. A token lets it decay, corrects what it holds under the token's key
by the share `beta`, and reads it with its query. All of it is in float32.
"""

import numpy as np
import tensorflow as tf

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.attention import Tap
from ctrl_ft.model.cache import KVCache
from ctrl_ft.model.convolution import ShortConvolution
from ctrl_ft.model.kernels import Mask
from ctrl_ft.model.layers import Arrays, Layer, Norm, silu
from ctrl_ft.model.setup import Setup

CHUNK = 32
_PLACES = np.arange(CHUNK, dtype=np.int32)
_DISTANCE = _PLACES[:, None] - _PLACES
Read = tuple[tf.Tensor, tf.Tensor]  # What the queries find, and the memory afterwards.


def one_token(memory: tf.Tensor, positions: tf.Tensor, *inputs: tf.Tensor) -> Read:
    """`memory` is `[batch, heads, key_width, value_width]`, and each of `inputs` is `[batch, heads, 1, any]`."""
    queries, keys, values, beta, log_decay = inputs
    decay = tf.where(positions[:, :, None, None] > 0, tf.exp(log_decay), 0.0)
    held, found = tf.split(decay * tf.matmul(tf.concat([keys, queries], 2), memory), 2, axis=2)
    correction = beta * (values - held)
    found += tf.reduce_sum(queries * keys, 3, keepdims=True) * correction
    return found, decay * memory + tf.linalg.matrix_transpose(keys) * correction


def _inverse(lower: tf.Tensor) -> tf.Tensor:
    """Of the identity plus what lies under the diagonal of `lower`. Inverses of diagonal blocks are joined in pairs."""
    inverse = tf.eye(CHUNK)
    for size in 2 ** np.arange(CHUNK.bit_length() - 1):
        block = _PLACES // size
        corners = tf.where((block[:, None] == block + 1) & (block % 2 == 0), lower, 0.0)
        inverse -= corners if size == 1 else inverse @ corners @ inverse
    return inverse


def in_chunks(memory: tf.Tensor, positions: tf.Tensor, *inputs: tf.Tensor) -> Read:
    """As `one_token` for each of many. Within a chunk it is matrix products, and only the chunks go in turn."""
    (batch, length), heads = tf.unstack(tf.shape(positions)), memory.shape[1]
    spare = -length % CHUNK

    def chunked(x: tf.Tensor) -> tf.Tensor:
        whole = tf.reshape(tf.pad(x, [[0, 0], [0, 0], [0, spare], [0, 0]]), [batch, heads, -1, CHUNK, x.shape[3]])
        return tf.transpose(whole, [2, 0, 1, 3, 4])

    queries, keys, values, beta, log_decay = map(chunked, inputs)
    positions = tf.concat([positions, positions[:, -1:] + 1 + tf.range(spare)], 1)
    positions = tf.transpose(tf.reshape(positions, [batch, 1, -1, CHUNK, 1]), [2, 0, 1, 3, 4])
    # What is left, at each token, of an earlier one and of the chunk's first memory. A document starts anew.
    so_far = tf.cumsum(log_decay, 3)
    is_seen = (_DISTANCE >= 0) & (positions >= _DISTANCE)
    between = tf.exp(tf.where(is_seen, so_far - tf.linalg.matrix_transpose(so_far), -1e30))
    from_start = tf.where(positions > _PLACES[:, None], tf.exp(so_far), 0.0)
    solved = _inverse(tf.matmul(beta * keys, keys, transpose_b=True) * between)
    scores = tf.matmul(queries, keys, transpose_b=True) * between
    at_the_end = tf.linalg.matrix_transpose(keys) * between[..., -1:, :]

    def add_chunk(carried: Read, chunk: tuple[tf.Tensor, ...]) -> Read:
        (found, memory), (wanted, probes, queries, scores, at_the_end, decay) = carried, chunk
        corrections = wanted - probes @ memory
        results = queries @ memory + scores @ corrections, decay * memory + at_the_end @ corrections
        return tf.ensure_shape(results[0], found.shape), tf.ensure_shape(results[1], memory.shape)

    chunks = solved @ (beta * values), solved @ (beta * from_start * keys), from_start * queries, scores, at_the_end
    start = tf.zeros_like(values[0]), memory
    found, memories = tf.scan(add_chunk, (*chunks, from_start[..., -1:, :]), start, parallel_iterations=1)
    found = tf.reshape(tf.transpose(found, [1, 2, 0, 3, 4]), [batch, heads, -1, memory.shape[3]])
    return found[:, :, :length], memories[-1]


class Decay(Layer):
    def __init__(self, index: int) -> None:
        super().__init__(f"blocks.{index}.decay", "float32")

    def load(self, weights: Arrays, matrix_type: str) -> None:
        self.rate, self.bias = (self.take(weights, f"{self.name}_{name}") for name in ("rate", "bias"))

    def call(self, step: tf.Tensor) -> tf.Tensor:
        """The logarithm of the share of each head's memory that a token leaves."""
        return -tf.exp(tf.convert_to_tensor(self.rate)) * tf.nn.softplus(step + self.bias)


class GatedDelta(Layer):
    def __init__(self, index: int, architecture: Architecture, setup: Setup) -> None:
        super().__init__(f"blocks.{index}.delta", setup.precision)
        assert architecture.delta
        self.delta, self.sizes = architecture.delta, tuple(architecture.outputs(architecture.blocks[index])["delta_in"])
        self.up, self.out = (setup.linear(f"blocks.{index}.delta_{end}", architecture) for end in ("in", "out"))
        self.convolution, self.state = ShortConvolution(index, architecture), architecture.first_state(index) + 1
        self.decay, self.norm = Decay(index), Norm(f"blocks.{index}.delta_norm", architecture)

    def call(self, x: tf.Tensor, positions: tf.Tensor, cache: KVCache | None, tap: Tap) -> list[tf.Tensor]:
        delta, shape = self.delta, Mask(positions).shape
        mixed, gate, beta, step = tf.split(tf.cast(tap(self.up(x)), tf.float32), self.sizes, axis=1)

        def by_head(part: tf.Tensor) -> tf.Tensor:
            split = tf.reshape(part, [*shape, delta.value_heads, part.shape[-1] // delta.value_heads])
            return tf.transpose(split, [0, 2, 1, 3])

        def unit(part: tf.Tensor) -> tf.Tensor:
            """Neighbouring heads of values share one of queries and keys."""
            part = tf.reshape(part, [-1, delta.key_heads, delta.key_width])
            part *= tf.math.rsqrt(tf.reduce_sum(part * part, 2, keepdims=True) + 1e-6)
            repeated = tf.concat([part] * (delta.value_heads // delta.key_heads), 2)
            return by_head(tf.reshape(repeated, [-1, delta.value_heads * delta.key_width]))

        queries, keys, values = tf.split(silu(self.convolution(mixed, positions, cache=cache)), delta.channels, axis=2)
        beta, log_decay = by_head(tf.sigmoid(beta)), by_head(self.decay(step))
        if cache is None:
            memory = tf.zeros([tf.shape(positions)[0], delta.value_heads, delta.key_width, delta.value_width])
        else:
            memory, is_real = cache.state(self.state, positions), cache.is_real(positions)[:, None, :, None]
            beta, log_decay = tf.where(is_real, beta, 0.0), tf.where(is_real, log_decay, 0.0)
        inputs = unit(queries) * delta.key_width**-0.5, unit(keys), by_head(values), beta, log_decay
        found, memory = (one_token if positions.shape[1] == 1 else in_chunks)(memory, positions, *inputs)
        if cache is not None:
            cache.keep(self.state, memory)
        found = tf.reshape(self.norm(tf.transpose(found, [0, 2, 1, 3])), [-1, gate.shape[1]])
        return [tap(self.out(found * silu(gate)))]
