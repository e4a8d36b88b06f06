"""The transformer as a LiteRT model with 8-bit matrices. It is the usual forward pass, with other products.

`prefill` reads any number of tokens of one row, `decode` one token of any number of rows, and `logits` is the softmax's
product. With one unknown size in each, XNNPACK can run all the blocks as one piece.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.block import Block
from ctrl_ft.model.layers import Arrays, Layer, Linear, Part, Vocabulary
from ctrl_ft.model.litert.linking import Linker, Signature, Weight, convert
from ctrl_ft.model.quantized import centred_in_8_bits, in_8_bits
from ctrl_ft.model.setup import Setup
from ctrl_ft.model.transformer import Transformer

_OUTLIER = 4  # Times the mean size of a row's entries.
_EXACT_COLUMNS = 16
_SHAPES = {"decode": (None, 1), "prefill": (1, None)}  # Rows and tokens. The runner needs `decode` first.
Inputs = Mapping[str, tf.Tensor]


def cache_names(architecture: Architecture, prefix: str) -> list[str]:
    return [f"{prefix}_{kind}_{block}" for block in range(architecture.layers) for kind in ("keys", "values")]


def _product(x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """LiteRT rounds each row of `x` to 8 bits. A few huge entries would leave none for the rest, so they go apart."""
    limit = _OUTLIER * tf.reduce_mean(tf.abs(x), 1, keepdims=True)
    usual = tf.maximum(tf.minimum(x, limit), -limit)
    return tf.add(*tf.split(tf.matmul(tf.concat([usual, x - usual], 0), matrix, transpose_b=True), 2))


class _Linear(Linear):
    operand: tf.Tensor  # It stands for the kernel while a part is traced.

    def load_kernel(self, weights: Arrays, matrix_type: str) -> None:
        self.levels, self.scale = in_8_bits(weights[f"{self.name}.kernel"])

    def multiply(self, x: tf.Tensor) -> tf.Tensor:
        return _product(x, self.operand)


class _Vocabulary(Vocabulary):
    operand: tf.Tensor

    def load(self, weights: Arrays, matrix_type: str) -> None:
        """GPT-2's last norm makes a few features huge, and so the rounding of their columns. Those stay exact."""
        self._exact = np.argsort(np.abs(weights["final_norm.scale"]))[-_EXACT_COLUMNS:]
        super().load(weights, matrix_type)

    def load_matrix(self, matrix: np.ndarray, matrix_type: str) -> None:
        self.holds_centred, (self.levels, self.scale, self.centre) = (
            True,
            centred_in_8_bits(matrix, self.centre_of(matrix)),
        )
        self._columns = matrix[:, self._exact] - self.centre[self._exact]

    @property
    def converts_its_matrix(self) -> bool:
        return False

    def rows(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(self.operand, ids), tf.float32) * tf.gather(self.scale[:, None], ids)

    def multiply(self, x: tf.Tensor, part: Part) -> tf.Tensor:
        is_rounded = np.isin(range(x.shape[1]), self._exact, invert=True).astype(np.float32)
        exact = tf.matmul(tf.gather(x, self._exact, axis=1), self._columns, transpose_b=True)
        return _product(x * is_rounded, self.operand) + exact


class _Setup(Setup):
    def vocabulary(self, name: str, biased: bool, cap: float | None = None) -> Vocabulary:
        return _Vocabulary(name, self.precision, biased)

    def linear(self, name: str, architecture: Architecture) -> Layer:
        return _Linear(name, architecture, self.precision, None)


class _Past:
    """The cache of one block. A program cannot write to its inputs, so the new keys and values are results."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs, self.new = inputs, list[tf.Tensor]()

    def update(self, state: int, positions: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> list[tf.Tensor]:
        self.new = [keys, values]
        return [tf.concat([self._inputs["keys"], keys], 2), tf.concat([self._inputs["values"], values], 2)]

    def key_positions(self, positions: tf.Tensor) -> tf.Tensor:
        return tf.concat([self._inputs["past_positions"], positions], 1)


def _linears(layer: Layer) -> list[_Linear]:
    if isinstance(layer, _Linear):
        return [layer]
    return [linear for part in vars(layer).values() if isinstance(part, Layer) for linear in _linears(part)]


def _weights(block: Block) -> dict[str, Weight]:
    matrices = {f"matrix_{at}": Weight(linear.levels, linear.scale) for at, linear in enumerate(_linears(block))}
    return matrices | {f"vector_{at}": Weight(variable.numpy()) for at, variable in enumerate(block.variables)}


def _block_part(block: Block, architecture: Architecture, rows: int | None, length: int | None) -> Any:
    def call(inputs: Inputs) -> Sequence[tf.Tensor]:
        for at, linear in enumerate(_linears(block)):
            linear.operand = inputs[f"matrix_{at}"]
        past, vectors = _Past(inputs), [(each, inputs[f"vector_{at}"]) for at, each in enumerate(block.variables)]
        with keras.StatelessScope(vectors):
            return *block.call([inputs["x"]], inputs["positions"], cache=past), *past.new

    cached = [rows, architecture.kv_heads, None, architecture.head_width]
    shapes: dict[str, Sequence[int | None]] = {"x": [None, architecture.width], "keys": cached, "values": cached}
    shapes |= {name: weight.values.shape for name, weight in _weights(block).items()}
    places = tf.TensorSpec([rows, length], "int32", "positions"), tf.TensorSpec([rows, None], "int32", "past_positions")
    return convert(call, [*places, *(tf.TensorSpec(shape, name=name) for name, shape in shapes.items())])


def _parts_around_the_blocks(model: Transformer) -> tuple[Any, Any, Any]:
    def embed(inputs: Inputs) -> list[tf.Tensor]:
        model.embedding.operand = inputs["table"]
        return [model.embed(inputs["ids"], inputs["positions"])]

    def logits(inputs: Inputs) -> list[tf.Tensor]:
        model.softmax.operand = inputs["matrix"]
        return [model.softmax.logits(inputs["hidden"])]

    table, states = (model.architecture.vocabulary, model.architecture.width), [None, model.architecture.width]
    integers = [tf.TensorSpec([None, None], "int32", name) for name in ("ids", "positions")]
    return (
        convert(embed, [*integers, tf.TensorSpec(table, "int8", "table")]),
        convert(lambda inputs: [model.last_states(inputs["x"])], [tf.TensorSpec(states, name="x")]),
        convert(logits, [tf.TensorSpec(states, name="hidden"), tf.TensorSpec(table, name="matrix")]),
    )


def converted(architecture: Architecture, weights: Arrays) -> bytes:
    model, linker = Transformer(architecture, _Setup()), Linker()
    model.trainable = False
    embed, final_norm, logits = _parts_around_the_blocks(model.load(weights))
    kinds, of_blocks = {block.traits: block for block in model.blocks}, list(map(_weights, model.blocks))
    part_of = functools.cache(lambda traits, shape: _block_part(kinds[traits], architecture, *shape))
    past, new = cache_names(architecture, "past"), cache_names(architecture, "new")
    for name, shape in _SHAPES.items():
        signature = Signature(linker, name)
        signature.call(embed, {"table": Weight(model.embedding.levels)}, ["x"])
        for index, block in enumerate(model.blocks):
            cache = {"keys": past[2 * index], "values": past[2 * index + 1]}
            signature.call(part_of(block.traits, shape), cache | of_blocks[index], ["x", *new[2 * index :][:2]])
        signature.call(final_norm, {}, ["hidden"])
        signature.finish(["hidden", *new])
    signature = Signature(linker, "logits")
    signature.call(logits, {"matrix": Weight(model.softmax.levels, model.softmax.scale)}, ["logits"])
    signature.finish(["logits"])
    return linker.file()
