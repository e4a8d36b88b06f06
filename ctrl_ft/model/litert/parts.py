"""The pieces of the usual forward pass, converted for LiteRT without their matrices, and the weights for them."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from threadpoolctl import threadpool_limits

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.block import Block
from ctrl_ft.model.layers import Arrays, Layer
from ctrl_ft.model.litert.layers import LiteSetup, RotatedLinear
from ctrl_ft.model.litert.linking import Linker, Signature, Weight, convert
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.runtime import machine

_MOST_THREADS = 4  # Each holds a kernel in float32.

Inputs = Mapping[str, tf.Tensor]


def _linears(layer: Layer) -> list[RotatedLinear]:
    if isinstance(layer, RotatedLinear):
        return [layer]
    return [linear for part in vars(layer).values() if isinstance(part, Layer) for linear in _linears(part)]


def _round_kernels(blocks: Sequence[Block], weights: Arrays) -> None:
    """Round the blocks' kernels on several cores. That is most of the time that a large model takes to load."""
    reading = threading.Lock()  # Not every format's reader is safe in threads.

    def round_kernel(linear: RotatedLinear) -> None:
        with reading:
            kernel = weights[f"{linear.name}.kernel"]
        linear.round_kernel(np.array(kernel, np.float32))

    linears = [linear for block in blocks for linear in _linears(block)]
    threads = min(machine.usable_cores(), _MOST_THREADS)
    with threadpool_limits(1, user_api="blas"), ThreadPoolExecutor(threads) as pool:
        list(pool.map(round_kernel, linears))


def weights_of(block: Block) -> dict[str, Weight]:
    """A block's weights, under the names of the inputs that `block_part` has for them."""
    linears = enumerate(_linears(block))
    kernels = {f"{piece}_{at}": weight for at, linear in linears for piece, weight in linear.held.items()}
    return kernels | {f"vector_{at}": Weight(variable.numpy()) for at, variable in enumerate(block.variables)}


def block_part(block: Block, call: Callable[[Inputs], Sequence[tf.Tensor]], specs: Sequence[tf.TensorSpec]) -> Any:
    """Convert a function that calls a block. Its weights become inputs, so that it serves every block of its kind."""

    def with_given_weights(inputs: Inputs) -> Sequence[tf.Tensor]:
        for at, linear in enumerate(_linears(block)):
            linear.operands = {piece: inputs[f"{piece}_{at}"] for piece in linear.held}
        vectors = [(variable, inputs[f"vector_{at}"]) for at, variable in enumerate(block.variables)]
        with keras.StatelessScope(vectors):
            return call(inputs)

    of_weights = [tf.TensorSpec(weight.values.shape, name=name) for name, weight in weights_of(block).items()]
    return convert(with_given_weights, [*specs, *of_weights])


class Parts:
    """A model in 8 bits, with the converted parts that come before and after its blocks."""

    def __init__(self, architecture: Architecture, weights: Arrays, setup: LiteSetup) -> None:
        model = Transformer(architecture, setup)
        model.trainable = False
        self._model = model.load(weights)
        self.blocks: Sequence[Block] = model.blocks
        _round_kernels(self.blocks, weights)
        self.block_weights = list(map(weights_of, model.blocks))
        self.block_of_kind = {block.traits: block for block in model.blocks}

        self.stream = tf.TensorSpec([None, architecture.width], name="x")
        table = (architecture.vocabulary, architecture.width)
        integers = [tf.TensorSpec([None, None], "int32", name) for name in ("ids", "positions")]
        hidden = tf.TensorSpec(self.stream.shape, name="hidden")
        self._embed = convert(self._embedded, [*integers, tf.TensorSpec(table, "int8", "table")])
        self._final_norm = convert(lambda inputs: [model.last_states(inputs["x"])], [self.stream])
        self._softmax = convert(self._logits, [hidden, tf.TensorSpec(table, name="matrix")])

    def _embedded(self, inputs: Inputs) -> list[tf.Tensor]:
        self._model.embedding.operand = inputs["table"]
        return [self._model.embed(inputs["ids"], inputs["positions"])]

    def _logits(self, inputs: Inputs) -> list[tf.Tensor]:
        self._model.softmax.operand = inputs["matrix"]
        return [self._model.softmax.logits(inputs["hidden"])]

    def embed(self, signature: Signature) -> None:
        """Make `x`, the residual stream, from `ids` and `positions`."""
        signature.call(self._embed, {"table": Weight(self._model.embedding.levels)}, ["x"])

    def normalize(self, signature: Signature) -> None:
        """Make `hidden`, the final states, from `x`."""
        signature.call(self._final_norm, {}, ["hidden"])

    def add_logits(self, linker: Linker) -> None:
        """Add the signature `logits`, which takes `hidden`."""
        softmax = self._model.softmax
        signature = Signature(linker, "logits")
        signature.call(self._softmax, {"matrix": Weight(softmax.levels, softmax.scale)}, ["logits"])
        signature.finish(["logits"])
