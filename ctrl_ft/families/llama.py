"""Llama and its kin: rotary positions, RMS norm, gated SiLU, and grouped keys and values."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from ctrl_ft.families import rope
from ctrl_ft.families.family import Config, Family
from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import Architecture, BlockTraits
from ctrl_ft.model.rope import Rope

SLIDING, FULL = "sliding_attention", "full_attention"


def kinds_of(config: Config, usual: Sequence[str], *known: str) -> list[str]:
    """The kind of each block, by `layer_types` if the config has them."""
    kinds = config.values.get("layer_types") or list(usual)
    if not isinstance(kinds, list) or len(kinds) != len(usual) or not all(kind in known for kind in kinds):
        raise InputError(f"{config.model} sets layer_types to {kinds!r:.200}, which ctrl-ft does not implement.")
    return kinds


def windows(config: Config, usually_slides: Sequence[bool]) -> list[int | None]:
    """The sliding window of each block."""
    kinds = kinds_of(config, [SLIDING if slides else FULL for slides in usually_slides], SLIDING, FULL)
    return [config.size("sliding_window", 0) or None if kind == SLIDING else None for kind in kinds]


def rope_of(config: Config, kind: str, theta: float, head_width: int) -> Rope:
    """For a family whose blocks with a window have rotary positions of their own, which are never stretched."""
    own = {"rope_theta": theta, "rope_parameters": config.with_section("rope_parameters").values.get(kind)}
    return rope.read(
        Config(config.model, {**config.values, **own} | ({"rope_scaling": None} if kind == SLIDING else {})), head_width
    )


def ropes_by_kind(architecture: Architecture) -> dict[str, Any]:
    """What `rope_of` reads."""
    pairs = zip(layer_types(architecture), architecture.blocks, strict=True)
    each = {kind: rope.parameters(block.rope, architecture.context) for kind, block in pairs if block.rope}
    each = dict.fromkeys((SLIDING, FULL), next(iter(each.values()))) | each  # transformers wants both.
    return {"rope_parameters": each, "layer_types": layer_types(architecture)}


def layer_types(architecture: Architecture) -> list[str]:
    return [SLIDING if block.window else FULL for block in architecture.blocks]


class Llama(Family):
    name, gguf = "llama", "llama"
    prefix, block = "model.", "layers."
    names = {
        "embedding": ["embed_tokens.weight"],
        "softmax": ["lm_head.weight"],
        "attention_norm": ["input_layernorm"],
        "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "query_norm": ["self_attn.q_norm"],
        "key_norm": ["self_attn.k_norm"],
        "out": ["self_attn.o_proj"],
        "mlp_norm": ["post_attention_layernorm"],
        "up": ["mlp.gate_proj", "mlp.up_proj"],
        "down": ["mlp.down_proj"],
        "final_norm": ["norm"],
    }
    defaults: ClassVar[Mapping[str, Any]] = {}  # Of transformers' config class, where they differ from Llama's.
    traits: ClassVar[Mapping[str, Any]] = {}  # Those of the architecture that no key of its config states.

    def blocks(self, config: Config, layers: int, head_width: int) -> list[BlockTraits]:
        config.require("layer_types", None, [FULL] * layers)
        return [BlockTraits(rope.read(config, head_width))] * layers

    def read(self, config: Config) -> Architecture:
        config = config.with_defaults(self.defaults)
        config.require("hidden_act", "silu", "swish")
        width, heads = config.size("hidden_size", 4096), config.size("num_attention_heads", 32)
        head_width = config.size("head_dim", width // heads)
        blocks = self.blocks(config, config.size("num_hidden_layers", 32), head_width)
        if "partial_rotary_factor" not in self.defaults:
            config.with_section("rope_parameters").require("partial_rotary_factor", 1.0, None)
        biased = {"attention_bias": ["qkv", "out"], "mlp_bias": ["up", "down"]}
        architecture = Architecture(
            family=self.name,
            vocabulary=config.size("vocab_size", 32000),
            context=config.size("max_position_embeddings", 2048),
            blocks=tuple(blocks),
            width=width,
            heads=heads,
            kv_heads=config.divisor("num_key_value_heads", heads, heads),
            head_width=head_width,
            hidden=config.size("intermediate_size", 11008),
            epsilon=config.number("rms_norm_eps", 1e-6),
            positions="rotary",
            norm="rms",
            mlp="gated_silu",
            biases=tuple(layer for key, layers in biased.items() if config.values.get(key) for layer in layers),
            tied=bool(config.values.get("tie_word_embeddings")),
        )
        return dataclasses.replace(architecture, **self.traits)

    def trained_context(self, config: Config) -> int | None:
        """Past its original context, LongRoPE rotates every position differently, so we stay within that context."""
        found = self.read(config).rope
        return found.original_context if found and found.short_factors != found.long_factors else None

    def write(self, architecture: Architecture) -> dict[str, Any]:
        config = {
            "architectures": [f"{type(self).__name__}ForCausalLM"],
            "vocab_size": architecture.vocabulary,
            "max_position_embeddings": architecture.context,
            "num_hidden_layers": architecture.layers,
            "hidden_size": architecture.width,
            "num_attention_heads": architecture.heads,
            "num_key_value_heads": architecture.kv_heads,
            "head_dim": architecture.head_width,
            "intermediate_size": architecture.hidden,
            "rms_norm_eps": architecture.epsilon,
            "attention_bias": "out" in architecture.biases,
            "mlp_bias": "up" in architecture.biases,
            "tie_word_embeddings": architecture.tied,
            "sliding_window": architecture.window,
            "pad_token_id": None,
        }
        if found := architecture.rope:
            config |= {"rope_theta": found.theta, "rope_scaling": rope.write(found, architecture.context)}
        if found and found.long_factors:
            config["max_position_embeddings"] = round(found.original_context * found.factor)
            config["original_max_position_embeddings"] = found.original_context
        return config

    def sized(self, vocabulary: int, context: int, layers: int, width: int, heads: int) -> Architecture:
        sizes = {"vocab_size": vocabulary, "max_position_embeddings": context, "num_hidden_layers": layers}
        sizes |= {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": 8 * math.ceil(width / 3)}
        sizes |= {"num_key_value_heads": heads, "head_dim": 2 * math.ceil(width / heads / 2)}
        return self.read(Config("scratch", sizes | {"tie_word_embeddings": True}))


class Mistral(Llama):
    name = "mistral"
    defaults = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
    traits = {"biases": ()}

    def blocks(self, config: Config, layers: int, head_width: int) -> list[BlockTraits]:
        config.require("layer_types", None)
        return [BlockTraits(rope.read(config, head_width), config.size("sliding_window", 0) or None)] * layers


class Ministral(Mistral):
    """Some of its blocks have no window."""

    name = "ministral"

    def blocks(self, config: Config, layers: int, head_width: int) -> list[BlockTraits]:
        return [BlockTraits(rope.read(config, head_width), window) for window in windows(config, [True] * layers)]

    def write(self, architecture: Architecture) -> dict[str, Any]:
        return super().write(architecture) | {"layer_types": layer_types(architecture)}


class Ministral3(Mistral):
    name, gguf = "ministral3", "mistral3"
    defaults = {
        "vocab_size": 131072,
        "intermediate_size": 14336,
        "num_hidden_layers": 34,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
    }

    def write(self, architecture: Architecture) -> dict[str, Any]:
        config = {key: value for key, value in super().write(architecture).items() if not key.startswith("rope_")}
        assert architecture.rope
        usual = {"llama_4_scaling_beta": 0.0, "original_max_position_embeddings": architecture.context}
        return config | {"rope_parameters": usual | rope.parameters(architecture.rope, architecture.context)}


class Qwen2(Llama):
    name, gguf = "qwen2", "qwen2"
    defaults = {"sliding_window": 4096}
    traits = {"biases": ("qkv",)}

    def blocks(self, config: Config, layers: int, head_width: int) -> list[BlockTraits]:
        slides = [index >= config.values.get("max_window_layers", 28) for index in range(layers)]
        each = windows(config, slides) if config.values.get("use_sliding_window") else [None] * layers
        return [BlockTraits(rope.read(config, head_width), window) for window in each]

    def write(self, architecture: Architecture) -> dict[str, Any]:
        sliding = {"use_sliding_window": bool(architecture.window), "layer_types": layer_types(architecture)}
        return super().write(architecture) | sliding


class Qwen3(Qwen2):
    name, gguf = "qwen3", "qwen3"
    defaults = {"sliding_window": 4096, "head_dim": 128}
    traits = {"qk_norm": "head"}
