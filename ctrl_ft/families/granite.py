"""Granite 3, and Granite 4 without Mamba or experts: Llama with four multipliers."""

import dataclasses
from typing import Any

from ctrl_ft.families import rope
from ctrl_ft.families.family import Config
from ctrl_ft.families.llama import FULL, Llama
from ctrl_ft.model.architecture import Architecture, BlockTraits


class Granite(Llama):
    name, gguf = "granite", "granite"
    first_text = "."  # Its end of text makes no attention sink, and a later token becomes one at random.

    def read(self, config: Config) -> Architecture:
        architecture = super().read(config)
        return dataclasses.replace(
            architecture,
            embedding_scale=config.number("embedding_multiplier", 1),
            residual_scale=config.number("residual_multiplier", 1),
            query_scale=config.number("attention_multiplier", 1) * architecture.head_width**0.5,
            logit_scale=1 / config.number("logits_scaling", 1),
        )

    def write(self, architecture: Architecture) -> dict[str, Any]:
        return super().write(architecture) | {
            "embedding_multiplier": architecture.embedding_scale,
            "residual_multiplier": architecture.residual_scale,
            "attention_multiplier": architecture.query_scale / architecture.head_width**0.5,
            "logits_scaling": 1 / architecture.logit_scale,
        }


class GraniteMoeHybrid(Granite):
    name = "granitemoehybrid"
    names = {**Llama.names, "up": ["shared_mlp.input_linear"], "down": ["shared_mlp.output_linear"]}

    def blocks(self, config: Config, layers: int, head_width: int) -> list[BlockTraits]:
        kinds = config.values.get("layer_types") or ["mamba"]
        config.without(
            "Mamba layers",
            any(kind not in ("attention", FULL) for kind in kinds),
            'a Granite 4 with no "h" in its name',
        )
        has_rope = config.values.get("position_embedding_type") == "rope"
        return [BlockTraits(rope.read(config, head_width) if has_rope else None)] * layers

    def read(self, config: Config) -> Architecture:
        return dataclasses.replace(super().read(config), hidden=config.size("shared_intermediate_size", 1024))

    def write(self, architecture: Architecture) -> dict[str, Any]:
        return super().write(architecture) | {
            "layer_types": ["attention"] * architecture.layers,
            "shared_intermediate_size": architecture.hidden,
            "position_embedding_type": "rope" if architecture.rope else "nope",
            "num_local_experts": 0,
            "num_experts_per_tok": 0,
            # transformers checks it against the width and Mamba's other sizes, though no block has Mamba.
            "mamba_n_heads": architecture.base_config.get("mamba_n_heads", 1),
        }
