"""The sizes and traits of a model, and the names and shapes of its weights."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from ctrl_ft.model.rope import Rope

LAYER_EMBEDDING = "layer_embedding"  # The one weight that is too large to be read whole.

Shape = tuple[int, ...]
StateShape = tuple[int, int | None, int]  # For one row. None is the tokens that it has seen.


def _with_tuples(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(item) if isinstance(item, list) else item for key, item in stored.items()}


@dataclass(frozen=True)
class BlockTraits:
    """What can differ from one block of a model to the next."""

    rope: Rope | None = None
    window: int | None = None  # A token attends to at most this many, itself included.
    mixer: Literal["attention", "convolution", "delta"] = "attention"  # What carries information between tokens.
    head_width: int | None = None  # Where these two are not the architecture's.
    hidden: int | None = None
    keys_from: int | None = None  # The block whose keys and values it attends to, if it has none of its own.
    lends_keys: bool = False  # Whether a later block does that with this one's.


@dataclass(frozen=True)
class Delta:
    """The sizes of the gated delta rule."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int

    @property
    def channels(self) -> list[int]:
        """Of its queries, keys and values."""
        return [self.key_heads * self.key_width] * 2 + [self.value_heads * self.value_width]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str  # Whose names its files use. What is computed follows from the other fields alone.
    nested_in: str | None = None  # The type of the checkpoint that it is the text model of, if that reads images too.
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
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # Of what a mixer and an MLP add to the residual stream.
    logit_scale: float = 1.0
    soft_cap: float | None = None  # Logits are squashed to lie within this, by a tanh.
    norm_places: Literal["before", "after", "both"] = "before"  # Around attention and the MLP.
    qk_norm: Literal["none", "head", "whole"] = "none"  # Queries and keys are normalized by head, or over all heads.
    query_scale: float = 1.0  # Besides the usual division by the square root of `head_width`.
    value_norm: bool = False  # Values are normalized by head, with no weights.
    gated_attention: bool = False  # Each head's query is followed by a gate on what it finds.
    taps: int = 0  # The tokens that a short convolution spans, in the mixers that have one.
    delta: Delta | None = None
    layer_width: int = 0  # Of the embedding that each block has of its own, if they have one.
    code_rows: int = 0  # Embeddings of new codes. Their ids follow the vocabulary, and the softmax leaves them out.
    # The entries of its base's config.json, for exports to keep. Nothing is computed from them.
    base_config: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        ropes = (block["rope"] and Rope(**_with_tuples(block["rope"])) for block in stored["blocks"])
        blocks = [BlockTraits(**block | {"rope": rope}) for block, rope in zip(stored["blocks"], ropes, strict=True)]
        delta = stored.get("delta") and Delta(**stored["delta"])
        return cls(**_with_tuples({**stored, "blocks": blocks, "delta": delta}))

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
    def has_running_state(self) -> bool:
        """Such a state keeps every token that it is given, where attention can be told to overlook some."""
        return any(block.mixer != "attention" for block in self.blocks)

    @property
    def runs_in_litert(self) -> bool:
        """There, every block must take the residual stream alone, and keep keys and values of one shape."""
        is_alike = all(self.states(block) == self.states(BlockTraits()) for block in self.blocks)
        return is_alike and not (self.layer_width or self.soft_cap or self.gated_attention)

    @property
    def block_norms(self) -> list[str]:
        before, after = ["attention_norm", "mlp_norm"], ["attention_out_norm", "mlp_out_norm"]
        around = {"before": before, "after": after, "both": before + after}[self.norm_places]
        return around + ["layer_out_norm"] * bool(self.layer_width)

    def _products(self, block: BlockTraits) -> dict[str, tuple[list[int], int]]:
        """For each linear layer of a block, the sizes of what it computes in one product, and that of its input."""
        width, hidden = self.width, block.hidden or self.hidden
        queries, keys = (heads * (block.head_width or self.head_width) for heads in (self.heads, self.kv_heads))
        if block.mixer == "convolution":
            mixer = {"convolution_in": ([3 * width], width), "convolution_out": ([width], width)}
        elif block.mixer == "delta" and (delta := self.delta):
            parts = [sum(delta.channels), delta.channels[2], delta.value_heads, delta.value_heads]
            mixer = {"delta_in": (parts, width), "delta_out": ([width], delta.channels[2])}
        elif block.keys_from is not None:
            mixer = {"query": ([queries], width), "out": ([width], queries)}
        else:
            mixer = {"qkv": ([queries * (1 + self.gated_attention), keys, keys], width), "out": ([width], queries)}
        mlp = {"up": ([hidden] * (1 + self.mlp.startswith("gated")), width), "down": ([width], hidden)}
        own = {"layer_gate": ([self.layer_width], width), "layer_out": ([width], self.layer_width)}
        return mixer | mlp | (own if self.layer_width else {})

    def outputs(self, block: BlockTraits) -> dict[str, list[int]]:
        return {name: sizes for name, (sizes, _) in self._products(block).items()}

    def linears(self, block: BlockTraits) -> dict[str, tuple[int, int]]:
        """Its kernels, as `[outputs, inputs]`."""
        return {name: (sum(sizes), inputs) for name, (sizes, inputs) in self._products(block).items()}

    def states(self, block: BlockTraits) -> list[StateShape]:
        """What its mixer keeps of the tokens so far: keys and values, a convolution's last inputs, or a memory."""
        if block.mixer == "convolution":
            return [(1, self.taps - 1, self.width)]
        if block.mixer == "delta" and (delta := self.delta):
            return [(1, self.taps - 1, sum(delta.channels)), (delta.value_heads, delta.key_width, delta.value_width)]
        return [(self.kv_heads, None, block.head_width or self.head_width)] * (2 if block.keys_from is None else 0)

    def first_state(self, index: int) -> int:
        """Where a block's lie among those of all blocks."""
        return sum(len(self.states(block)) for block in self.blocks[:index])

    def _norm(self, name: str, size: int) -> dict[str, Shape]:
        return {f"{name}.{leaf}": (size,) for leaf in (["scale", "bias"] if self.norm == "layer" else ["scale"])}

    def _of_a_block(self, block: BlockTraits) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for name, shape in self.linears(block).items():
            shapes |= {f"{name}.kernel": shape} | ({f"{name}.bias": shape[:1]} if name in self.biases else {})
        for name in self.block_norms:
            shapes |= self._norm(name, self.width)
        if block.mixer != "attention":  # The taps of each channel lie together.
            shapes["taps"] = (self.states(block)[0][2] * self.taps,)
        elif self.qk_norm != "none":
            heads = (self.heads, self.kv_heads) if self.qk_norm == "whole" else (1, 1)
            queries, keys = (count * (block.head_width or self.head_width) for count in heads)
            shapes |= self._norm("query_norm", queries) | (
                self._norm("key_norm", keys) if block.keys_from is None else {}
            )
        if block.mixer == "delta" and (delta := self.delta):
            shapes |= dict.fromkeys(["decay_rate", "decay_bias"], (delta.value_heads,))
            shapes |= self._norm("delta_norm", delta.value_width)
        return shapes | ({"factor": (1,)} if self.layer_width else {})

    @functools.cached_property
    def _shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"embedding": (self.vocabulary, self.width)}
        if self.code_rows:
            shapes["code_embedding"] = (self.code_rows, self.width)
        if not self.tied:
            shapes["softmax"] = (self.vocabulary, self.width)
        if "softmax" in self.biases:
            shapes["softmax_bias"] = (self.vocabulary,)
        if self.positions == "learned":
            shapes["positions"] = (self.context, self.width)
        if every := self.layers * self.layer_width:
            shapes |= {LAYER_EMBEDDING: (self.vocabulary, every), "layer_projection.kernel": (every, self.width)}
            shapes |= self._norm("layer_norm", self.layer_width)
        for index, block in enumerate(self.blocks):
            shapes |= {f"blocks.{index}.{name}": shape for name, shape in self._of_a_block(block).items()}
        return shapes | self._norm("final_norm", self.width)

    def shapes(self) -> Mapping[str, Shape]:
        """Every stored weight. These names are part of the model folder's format, and their order of a fingerprint."""
        return self._shapes
