"""Llama and its kin: rotary positions, RMS norm, gated SiLU, and grouped keys and values."""

import dataclasses
import math
from typing import Any

from ctrl_ft.families.family import Config, Family
from ctrl_ft.model.architecture import Architecture

_LLAMA3_SCALING = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"


def _rope(config: Config) -> tuple[float, tuple[float, ...]]:
    """transformers 4 writes `rope_theta` and `rope_scaling`, and 5 joins them in `rope_parameters`."""
    rope = config
    for key in ("rope_parameters", "rope_scaling"):
        rope = rope.with_section(key)
        if not {rope.values.get("rope_type"), rope.values.get("type")} <= {None, "default", "llama3"}:
            config.require(key, None)
    rope.require("partial_rotary_factor", 1.0, None)
    rope.require("rope_interleaved", False)
    is_scaled = "llama3" in (rope.values.get("rope_type"), rope.values.get("type"))
    return rope.number("rope_theta", 10000.0), tuple(map(rope.number, _LLAMA3_SCALING)) if is_scaled else ()


class Llama(Family):
    name = "llama"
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

    def read(self, config: Config) -> Architecture:
        config.require("hidden_act", "silu", "swish")
        config.require("use_sliding_window", False, None)
        config.require("layer_types", None, ["full_attention"] * config.size("num_hidden_layers", 32))
        width, heads = config.size("hidden_size", 4096), config.size("num_attention_heads", 32)
        theta, scaling = _rope(config)
        biased = {"attention_bias": ["qkv", "out"], "mlp_bias": ["up", "down"]}
        return Architecture(
            family=self.name,
            vocabulary=config.size("vocab_size", 32000),
            context=config.size("max_position_embeddings", 2048),
            layers=config.size("num_hidden_layers", 32),
            width=width,
            heads=heads,
            kv_heads=config.divisor("num_key_value_heads", heads, heads),
            head_width=config.size("head_dim", width // heads),
            hidden=config.size("intermediate_size", 11008),
            epsilon=config.number("rms_norm_eps", 1e-6),
            positions="rotary",
            norm="rms",
            mlp="gated_silu",
            biases=tuple(layer for key, layers in biased.items() if config.values.get(key) for layer in layers),
            tied=bool(config.values.get("tie_word_embeddings")),
            rope_theta=theta,
            rope_scaling=scaling,
        )

    def write(self, architecture: Architecture) -> dict[str, Any]:
        scaling = dict(zip(_LLAMA3_SCALING, architecture.rope_scaling, strict=False))
        return {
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
            "rope_theta": architecture.rope_theta,
            "rope_scaling": {"rope_type": "llama3", **scaling} if scaling else None,
            "sliding_window": None,
        }

    def sized(self, vocabulary: int, context: int, layers: int, width: int, heads: int) -> Architecture:
        sizes = {"vocab_size": vocabulary, "max_position_embeddings": context, "num_hidden_layers": layers}
        sizes |= {"hidden_size": width, "num_attention_heads": heads, "intermediate_size": 8 * math.ceil(width / 3)}
        return self.read(
            Config("scratch", sizes | {"head_dim": 2 * math.ceil(width / heads / 2), "tie_word_embeddings": True})
        )


class Mistral(Llama):
    name = "mistral"

    def read(self, config: Config) -> Architecture:
        """Within its sliding window it attends as Llama does, so the window is taken as the context."""
        defaults = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
        config = config.with_defaults(defaults)
        whole = super().read(config)
        return dataclasses.replace(
            whole, biases=(), context=min(whole.context, config.size("sliding_window", whole.context))
        )


class Qwen2(Llama):
    name = "qwen2"

    def read(self, config: Config) -> Architecture:
        return dataclasses.replace(super().read(config), biases=("qkv",))


class Qwen3(Llama):
    name = "qwen3"

    def read(self, config: Config) -> Architecture:
        return dataclasses.replace(super().read(config.with_defaults({"head_dim": 128})), qk_norm=True)
