"""Qwen3.5 without experts: three blocks in four mix tokens by the gated delta rule, and attention has a gate."""

import dataclasses
from typing import Any

from ctrl_ft.families import rope
from ctrl_ft.families.family import Config
from ctrl_ft.families.llama import FULL, Llama, kinds_of
from ctrl_ft.model.architecture import Architecture, BlockTraits, Delta

_LINEAR = "linear_attention"
_SIZES = {
    "num_key_heads": 16,
    "num_value_heads": 32,
    "key_head_dim": 128,
    "value_head_dim": 128,
}  # As `Delta` has them.


class Qwen3_5(Llama):
    name, gguf = "qwen3_5_text", "qwen35"
    names = {
        **Llama.names,
        "delta_in": [f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a")],
        "taps": ["linear_attn.conv1d.weight"],
        "decay_rate": ["linear_attn.A_log"],
        "decay_bias": ["linear_attn.dt_bias"],
        "delta_norm": ["linear_attn.norm"],
        "delta_out": ["linear_attn.out_proj"],
    }
    defaults = {
        "vocab_size": 248320,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
    }
    traits = {"qk_norm": "head", "gated_attention": True}
    stores_scales_less_one = True

    def blocks(self, config: Config, layers: int, head_width: int) -> list[BlockTraits]:
        """Its rotary positions have three axes, for images. In text, all three are the same."""
        period, attention = config.size("full_attention_interval", 4), BlockTraits(rope.read(config, head_width))
        kinds = kinds_of(config, [_LINEAR if (index + 1) % period else FULL for index in range(layers)], FULL, _LINEAR)
        return [attention if kind == FULL else BlockTraits(mixer="delta") for kind in kinds]

    def read(self, config: Config) -> Architecture:
        delta = Delta(*(config.size(f"linear_{key}", usual) for key, usual in _SIZES.items()))
        config.divisor("linear_num_key_heads", delta.key_heads, delta.value_heads)
        return dataclasses.replace(super().read(config), delta=delta, taps=config.size("linear_conv_kernel_dim", 4))

    def write(self, architecture: Architecture) -> dict[str, Any]:
        assert architecture.delta
        sizes = zip(_SIZES, dataclasses.astuple(architecture.delta), strict=True)
        return super().write(architecture) | {
            "layer_types": [FULL if block.rope else _LINEAR for block in architecture.blocks],
            "partial_rotary_factor": (architecture.rope.width if architecture.rope else 0) / architecture.head_width,
            "linear_conv_kernel_dim": architecture.taps,
            **{f"linear_{key}": size for key, size in sizes},
        }
