"""LFM2: most blocks mix tokens by a short convolution."""

import dataclasses
import math
from typing import Any

from ctrl_ft.families import rope
from ctrl_ft.families.family import Config
from ctrl_ft.families.llama import FULL, Llama, kinds_of
from ctrl_ft.model.architecture import Architecture, BlockTraits


class Lfm2(Llama):
    name, gguf = "lfm2", "lfm2"
    names = {
        **Llama.names,
        "attention_norm": ["operator_norm"],
        "query_norm": ["self_attn.q_layernorm"],
        "key_norm": ["self_attn.k_layernorm"],
        "out": ["self_attn.out_proj"],
        "convolution_in": ["conv.in_proj"],
        "taps": ["conv.conv.weight"],
        "convolution_out": ["conv.out_proj"],
        "mlp_norm": ["ffn_norm"],
        "up": ["feed_forward.w1", "feed_forward.w3"],
        "down": ["feed_forward.w2"],
        "final_norm": ["embedding_norm"],
    }
    defaults = {
        "vocab_size": 65536,
        "hidden_size": 2560,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    traits = {"qk_norm": "head"}

    def blocks(self, config: Config, layers: int, head_width: int) -> list[BlockTraits]:
        attending = range(layers) if (listed := config.values.get("full_attn_idxs")) is None else listed
        kinds = kinds_of(config, [FULL if index in attending else "conv" for index in range(layers)], FULL, "conv")
        attention = BlockTraits(rope.read(config, head_width))
        return [attention if kind == FULL else BlockTraits(mixer="convolution") for kind in kinds]

    def read(self, config: Config) -> Architecture:
        config.require("conv_bias", False)
        architecture, hidden = (
            super().read(config),
            config.size("block_ff_dim", config.size("intermediate_size", 12288)),
        )
        if config.values.get("block_auto_adjust_ff_dim", True):
            scaled, multiple = (
                int(config.number("block_ffn_dim_multiplier", 1) * (2 * hidden // 3)),
                config.size("block_multiple_of", 256),
            )
            hidden = multiple * math.ceil(scaled / multiple)
        return dataclasses.replace(
            architecture,
            hidden=hidden,
            epsilon=config.number("norm_eps", 1e-5),
            tied=config.values.get("tie_embedding", architecture.tied),
            taps=config.size("conv_L_cache", 3),
        )

    def write(self, architecture: Architecture) -> dict[str, Any]:
        """vLLM takes its sizes from `block_dim`, `block_ff_dim` and `conv_dim`, which have no defaults."""
        return super().write(architecture) | {
            "layer_types": [FULL if block.rope else "conv" for block in architecture.blocks],
            "block_dim": architecture.width,
            "block_ff_dim": architecture.hidden,
            "block_auto_adjust_ff_dim": False,
            "conv_dim": architecture.width,
            "tie_embedding": architecture.tied,  # It overrides tie_word_embeddings.
            "norm_eps": architecture.epsilon,
            "conv_L_cache": architecture.taps,
        }
