"""The sizes and traits of a model, and the names and shapes of its weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from ctrl_ft.model.rope import Rope

Shape = tuple[int, ...]


def _with_tuples(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(item) if isinstance(item, list) else item for key, item in stored.items()}


@dataclass(frozen=True)
class BlockTraits:
    """What can differ from one block of a model to the next."""

    rope: Rope | None = None
    window: int | None = None  # A token attends to at most this many, itself included.


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str  # Whose names its files use. What is computed follows from the other fields alone.
    vocabulary: int
    context: int
    blocks: tuple[BlockTraits, ...]
    width: int
    heads: int
    kv_heads: int
    head_width: int
    hidden: int
    epsilon: float
    positions: Literal["sinusoid", "learned", "rotary"]
    norm: Literal["layer", "rms"]
    mlp: Literal["relu", "gelu", "gated_silu", "gated_gelu"]
    biases: tuple[str, ...]  # Of qkv, out, up, down and softmax.
    tied: bool = True  # Whether the softmax shares the embedding's matrix.
    scaled_embedding: bool = False  # By the square root of the width.
    norm_places: Literal["before", "after", "both"] = "before"  # Around attention and the MLP.
    qk_norm: Literal["none", "head", "whole"] = "none"  # Queries and keys are normalized by head, or over all heads.
    query_scale: float = 1.0  # Besides the usual division by the square root of a head's width.
    code_rows: int = 0  # Embeddings of new codes. Their ids follow the vocabulary, and the softmax leaves them out.

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        blocks = tuple(
            BlockTraits(block["rope"] and Rope(**_with_tuples(block["rope"])), block["window"])
            for block in stored["blocks"]
        )
        return cls(**_with_tuples({**stored, "blocks": blocks}))

    @property
    def layers(self) -> int:
        return len(self.blocks)

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes().values())

    @property
    def rope(self) -> Rope | None:
        """The rotary positions that a config states: those of the blocks without a window, if any has them."""
        by_reach = sorted(self.blocks, key=lambda block: block.window is not None)
        return next((block.rope for block in by_reach if block.rope), None)

    @property
    def window(self) -> int | None:
        """That of the blocks that have one."""
        return next((block.window for block in self.blocks if block.window), None)

    @property
    def block_norms(self) -> list[str]:
        before, after = ["attention_norm", "mlp_norm"], ["attention_out_norm", "mlp_out_norm"]
        return {"before": before, "after": after, "both": before + after}[self.norm_places]

    def outputs(self) -> dict[str, list[int]]:
        """The sizes of what each linear layer of a block computes in one product."""
        return {
            "qkv": [heads * self.head_width for heads in (self.heads, self.kv_heads, self.kv_heads)],
            "out": [self.width],
            "up": [self.hidden, self.hidden] if self.mlp.startswith("gated") else [self.hidden],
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
            for name in self.block_norms:
                shapes |= norm(f"{block}.{name}")
            if self.qk_norm != "none":
                queries, keys, _ = self.outputs()["qkv"] if self.qk_norm == "whole" else [self.head_width] * 3
                shapes |= norm(f"{block}.query_norm", queries) | norm(f"{block}.key_norm", keys)
        return shapes | norm("final_norm")
