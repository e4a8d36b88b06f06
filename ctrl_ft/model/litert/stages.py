"""The LiteRT model that the engine runs: the forward pass, cut at each block's attention.

LiteRT would copy a KV cache several times for every token, so attention is left to the caller. All else treats each
token alone, so one set of signatures takes the tokens of any rows, laid end to end.

Stage N ends with the `queries`, `keys` and `values` of block N, as `[1, heads, tokens, head_width]`. The next one takes
what attention made of them as `mixed`, with the residual stream `x`. The last ends with `hidden`.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.block import Block
from ctrl_ft.model.kernels import Mask
from ctrl_ft.model.layers import Arrays
from ctrl_ft.model.litert.layers import LiteSetup
from ctrl_ft.model.litert.linking import Linker, Signature
from ctrl_ft.model.litert.parts import Inputs, Parts, block_part

_FOR_ATTENTION = ["queries", "keys", "values"]


def stage_name(index: int) -> str:
    return f"stage_{index}"


class _Cut:
    """An attention kernel that does nothing. It notes its arguments, and returns `mixed`, or else the queries."""

    def __init__(self) -> None:
        self.arguments: Sequence[tf.Tensor] = ()
        self.mixed: tf.Tensor | None = None

    def __call__(self, queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, mask: Mask) -> tf.Tensor:
        self.arguments = queries, keys, values
        return queries if self.mixed is None else self.mixed


def _halves(block: Block, architecture: Architecture, cut: _Cut) -> tuple[Any, Any]:
    """Convert what a block does before attention, and what it does after. The converter drops the rest from each."""

    def before(inputs: Inputs) -> Sequence[tf.Tensor]:
        cut.mixed = None
        block.call([inputs["x"]], inputs["positions"])
        return cut.arguments

    def after(inputs: Inputs) -> Sequence[tf.Tensor]:
        cut.mixed = inputs["mixed"]
        return block.call([inputs["x"]], inputs["positions"])

    specs = [tf.TensorSpec([1, None], "int32", "positions"), tf.TensorSpec([None, architecture.width], name="x")]
    mixed = tf.TensorSpec([1, architecture.heads, None, architecture.head_width], name="mixed")
    return block_part(block, before, specs), block_part(block, after, [*specs, mixed])


def converted(architecture: Architecture, weights: Arrays) -> bytes:
    """Return a LiteRT file with a signature for each stage, and one for the logits."""
    cut = _Cut()
    parts = Parts(architecture, weights, LiteSetup(kernel=cut))
    halves = {kind: _halves(block, architecture, cut) for kind, block in parts.block_of_kind.items()}
    linker = Linker()
    signature = Signature(linker, stage_name(0))
    parts.embed(signature)
    for index, block in enumerate(parts.blocks):
        before, after = halves[block.traits]
        signature.call(before, parts.block_weights[index], _FOR_ATTENTION)
        signature.finish(["x", *_FOR_ATTENTION])
        signature = Signature(linker, stage_name(index + 1))
        signature.call(after, parts.block_weights[index], ["x"])
    parts.normalize(signature)
    signature.finish(["hidden"])
    parts.add_logits(linker)
    return linker.file()
