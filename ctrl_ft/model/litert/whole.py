"""The LiteRT model that is exported. It does its own attention, over a KV cache that is passed in.

`prefill` reads any number of tokens of one row, `decode` one token of any number of rows, and `logits` is the softmax's
product. With one unknown size in each, XNNPACK can run all the blocks as one piece.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.block import Block
from ctrl_ft.model.layers import Arrays
from ctrl_ft.model.litert.layers import LiteSetup
from ctrl_ft.model.litert.linking import Linker, Signature
from ctrl_ft.model.litert.parts import Inputs, Parts, block_part

_SHAPES = {"decode": (None, 1), "prefill": (1, None)}  # Rows and tokens.


class _Past:
    """The cache of one block. A program cannot write to its inputs, so the new keys and values are results."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self.new: list[tf.Tensor] = []

    def update(self, state: int, positions: tf.Tensor, keys: tf.Tensor, values: tf.Tensor) -> list[tf.Tensor]:
        self.new = [keys, values]
        return [tf.concat([self._inputs["keys"], keys], 2), tf.concat([self._inputs["values"], values], 2)]

    def key_positions(self, positions: tf.Tensor) -> tf.Tensor:
        return tf.concat([self._inputs["past_positions"], positions], 1)


def _cached_block(block: Block, architecture: Architecture, rows: int | None, length: int | None) -> Any:
    """Convert a block that returns the residual stream, and its new keys and values."""

    def call(inputs: Inputs) -> Sequence[tf.Tensor]:
        past = _Past(inputs)
        (x,) = block.call([inputs["x"]], inputs["positions"], cache=past)
        return x, *past.new

    cached = [rows, architecture.kv_heads, None, architecture.head_width]
    specs = [
        tf.TensorSpec([rows, length], "int32", "positions"),
        tf.TensorSpec([rows, None], "int32", "past_positions"),
        tf.TensorSpec([None, architecture.width], name="x"),
        tf.TensorSpec(cached, name="keys"),
        tf.TensorSpec(cached, name="values"),
    ]
    return block_part(block, call, specs)


def converted(architecture: Architecture, weights: Arrays) -> bytes:
    """Return the content of model.tflite."""
    parts = Parts(architecture, weights, LiteSetup())
    linker = Linker()
    for name, shape in _SHAPES.items():
        by_kind = {kind: _cached_block(block, architecture, *shape) for kind, block in parts.block_of_kind.items()}
        signature = Signature(linker, name)
        parts.embed(signature)
        results = ["hidden"]
        for index, block in enumerate(parts.blocks):
            past = {"keys": f"past_keys_{index}", "values": f"past_values_{index}"}
            new = [f"new_keys_{index}", f"new_values_{index}"]
            signature.call(by_kind[block.traits], past | parts.block_weights[index], ["x", *new])
            results += new
        parts.normalize(signature)
        signature.finish(results)
    parts.add_logits(linker)
    return linker.file()
