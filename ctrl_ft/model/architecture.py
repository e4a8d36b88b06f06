"""The sizes and traits of a model, and the names and shapes of its weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str  # Whose names its files use. What is computed follows from the other fields alone.
    vocabulary: int
    context: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    hidden: int
    epsilon: float
    positions: Literal["sinusoid", "learned", "rotary"]
    norm: Literal["layer", "rms"]
    mlp: Literal["relu", "gelu", "gated_silu"]
    biases: tuple[str, ...]  # Of qkv, out, up, down and softmax.
    tied: bool = True  # Whether the softmax shares the embedding's matrix.
    scaled_embedding: bool = False  # By the square root of the width.
    qk_norm: bool = False  # Whether each head's queries and keys are normalized.
    rope_theta: float = 10000.0
    rope_scaling: tuple[float, ...] = ()  # Llama 3's: the factor, its low and high frequency, and the original context.
    code_rows: int = 0  # Embeddings of new codes. Their ids follow the vocabulary, and the softmax leaves them out.

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        fields: dict[str, Any] = {key: tuple(item) if isinstance(item, list) else item for key, item in stored.items()}
        return cls(**fields)

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes().values())

    @property
    def rotary_rates(self) -> np.ndarray:
        """Radians for each position, for each pair of a head's features. Llama 3 slows down the slow ones."""
        rates = self.rope_theta ** (-np.arange(0, self.head_width, 2) / self.head_width)
        if self.rope_scaling:
            factor, low, high, context = self.rope_scaling
            rates *= np.interp(rates * context / math.tau, [low, high], [1 / factor, 1])
        return rates.astype(np.float32)

    def outputs(self) -> dict[str, list[int]]:
        """The sizes of what each linear layer of a block computes in one product."""
        return {
            "qkv": [heads * self.head_width for heads in (self.heads, self.kv_heads, self.kv_heads)],
            "out": [self.width],
            "up": [self.hidden, self.hidden] if self.mlp == "gated_silu" else [self.hidden],
            "down": [self.width],
        }

    def linears(self) -> dict[str, tuple[int, int]]:
        """The kernels of one block, as `[outputs, inputs]`."""
        inputs = {"qkv": self.width, "out": self.heads * self.head_width, "up": self.width, "down": self.hidden}
        return {name: (sum(sizes), inputs[name]) for name, sizes in self.outputs().items()}

    def shapes(self) -> dict[str, Shape]:
        """Every stored weight. These names are part of the model folder's format, and their order of a fingerprint."""

        def norm(name: str, size: int = self.width) -> dict[str, Shape]:
            return {f"{name}.{leaf}": (size,) for leaf in (["scale", "bias"] if self.norm == "layer" else ["scale"])}

        shapes: dict[str, Shape] = {"embedding": (self.vocabulary, self.width)}
        if self.code_rows:
            shapes["code_embedding"] = (self.code_rows, self.width)
        if not self.tied:
            shapes["softmax"] = (self.vocabulary, self.width)
        if "softmax" in self.biases:
            shapes["softmax_bias"] = (self.vocabulary,)
        if self.positions == "learned":
            shapes["positions"] = (self.context, self.width)
        for block in (f"blocks.{index}" for index in range(self.layers)):
            for name, shape in self.linears().items():
                shapes[f"{block}.{name}.kernel"] = shape
                if name in self.biases:
                    shapes[f"{block}.{name}.bias"] = shape[:1]
            shapes |= norm(f"{block}.attention_norm") | norm(f"{block}.mlp_norm")
            if self.qk_norm:
                shapes |= norm(f"{block}.query_norm", self.head_width) | norm(f"{block}.key_norm", self.head_width)
        return shapes | norm("final_norm")
