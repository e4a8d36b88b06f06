"""Gemma 3 for text: norms before and after each sub-layer, gated GELU, and mostly sliding windows."""

import dataclasses
from typing import Any

import numpy as np

from ctrl_ft.families import rope
from ctrl_ft.families.family import Config
from ctrl_ft.families.llama import FULL, SLIDING, Llama, layer_types, windows
from ctrl_ft.model.architecture import Architecture, BlockTraits


class Gemma3(Llama):
    name, gguf = "gemma3_text", "gemma3"
    names = {
        **Llama.names,
        "attention_out_norm": ["post_attention_layernorm"],
        "mlp_norm": ["pre_feedforward_layernorm"],
        "mlp_out_norm": ["post_feedforward_layernorm"],
    }
    defaults = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    traits = {"norm_places": "both", "qk_norm": "head", "mlp": "gated_gelu", "scaled_embedding": True}

    def blocks(self, config: Config, layers: int, head_width: int) -> list[BlockTraits]:
        """A block with a window has rotary positions of its own, which are never stretched."""
        by_kind = config.with_section("rope_parameters").values
        full = {"rope_theta": config.number("rope_theta", 1e6), "rope_parameters": by_kind.get(FULL)}
        sliding = {"rope_theta": config.number("rope_local_base_freq", 1e4), "rope_parameters": by_kind.get(SLIDING)}
        local, other = (
            rope.read(Config(config.model, {**config.values, **keys}), head_width)
            for keys in (sliding | {"rope_scaling": None}, full)
        )
        period = config.size("sliding_window_pattern", 6)
        each = windows(config, [(index + 1) % period != 0 for index in range(layers)])
        return [BlockTraits(local if window else other, window) for window in each]

    def read(self, config: Config) -> Architecture:
        config.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
        for key in ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"):
            config.require(key, None, False)
        architecture = super().read(Config(config.model, {**config.values, "hidden_act": "silu"}))  # Gemma ignores it.
        scale = (architecture.head_width / config.number("query_pre_attn_scalar", 256)) ** 0.5
        return dataclasses.replace(architecture, query_scale=scale)

    def write(self, architecture: Architecture) -> dict[str, Any]:
        local = next((block.rope.theta for block in architecture.blocks if block.window and block.rope), 1e4)
        return super().write(architecture) | {
            "layer_types": layer_types(architecture),
            "sliding_window": architecture.window or architecture.context,
            "rope_local_base_freq": local,
            "query_pre_attn_scalar": round(architecture.head_width / architecture.query_scale**2),
        }

    def from_theirs(self, name: str, tensor: np.ndarray) -> np.ndarray:
        """Its files hold a norm's scale less one."""
        return tensor.astype(np.float32) + 1 if name.endswith(".scale") else tensor

    def to_theirs(self, name: str, tensor: np.ndarray) -> np.ndarray:
        return tensor - 1 if name.endswith(".scale") else tensor
