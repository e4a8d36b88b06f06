"""Gemma 3 and 4 for text: norms before and after each sub-layer, gated GELU, and mostly sliding windows."""

import dataclasses
from typing import Any

from ctrl_ft.families.family import Config
from ctrl_ft.families.llama import FULL, SLIDING, Llama, layer_types, rope_of, ropes_by_kind, windows
from ctrl_ft.model.architecture import Architecture, BlockTraits


def _read(family: Llama, config: Config) -> Architecture:
    config.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new")
    architecture = Llama.read(
        family, Config(config.model, {**config.values, "hidden_act": "silu"})
    )  # Gemma ignores it.
    return dataclasses.replace(architecture, embedding_scale=architecture.width**0.5)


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
    traits = {"norm_places": "both", "qk_norm": "head", "mlp": "gated_gelu"}
    stores_scales_less_one = True

    def blocks(self, config: Config, layers: int, head_width: int) -> list[BlockTraits]:
        local = rope_of(config, SLIDING, config.number("rope_local_base_freq", 1e4), head_width)
        other, period = (
            rope_of(config, FULL, config.number("rope_theta", 1e6), head_width),
            config.size("sliding_window_pattern", 6),
        )
        each = windows(config, [(index + 1) % period != 0 for index in range(layers)])
        return [BlockTraits(local if window else other, window) for window in each]

    def read(self, config: Config) -> Architecture:
        for key in ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"):
            config.require(key, None, False)
        architecture = _read(self, config)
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


class Gemma4(Llama):
    """Each block has an embedding of its own. Those without a window have wider heads, and the last borrow keys."""

    name, gguf = "gemma4_text", "gemma4"
    names = {
        **Gemma3.names,
        "query": ["self_attn.q_proj"],
        "layer_embedding": ["embed_tokens_per_layer.weight"],
        "layer_projection": ["per_layer_model_projection"],
        "layer_norm": ["per_layer_projection_norm"],
        "layer_gate": ["per_layer_input_gate"],
        "layer_out": ["per_layer_projection"],
        "layer_out_norm": ["post_per_layer_input_norm"],
        "factor": ["layer_scalar"],
    }
    defaults = {**Gemma3.defaults, "vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512}
    traits = {**Gemma3.traits, "value_norm": True}

    def blocks(self, config: Config, layers: int, head_width: int) -> list[BlockTraits]:
        each = [*windows(config, [(index + 1) % 6 != 0 for index in range(layers)])[:-1], None]
        stated = {own.get("head_dim") for own in (config.values.get("per_layer_config") or {}).values()}
        wide = stated.pop() if len(stated) == 1 else config.size("global_head_dim", 512)
        usual = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
        config = Config(
            config.model, {**config.values, "rope_parameters": config.values.get("rope_parameters") or usual}
        )
        local, other = rope_of(config, SLIDING, 1e4, head_width), rope_of(config, FULL, 1e6, wide)
        own = layers - (config.values.get("num_kv_shared_layers") or 0)
        lenders = {window: index for index, window in enumerate(each[:own]) if window in each[own:]}
        if own < 1 or lenders.keys() != set(each[own:]):
            config.require("num_kv_shared_layers", 0)
        doubled = 2 * config.size("intermediate_size", 0) if config.values.get("use_double_wide_mlp") else None
        return [
            BlockTraits(
                local if window else other,
                window,
                head_width=None if window else wide,
                hidden=doubled if index >= own else None,
                keys_from=lenders[window] if index >= own else None,
                lends_keys=index in lenders.values(),
            )
            for index, window in enumerate(each)
        ]

    def read(self, config: Config) -> Architecture:
        config.require("attention_k_eq_v", False)
        config.require("attention_bias", False)
        config.require("use_bidirectional_attention", None, "vision")
        architecture = _read(self, config)
        config.require("vocab_size_per_layer_input", architecture.vocabulary)
        return dataclasses.replace(
            architecture,
            query_scale=architecture.head_width**0.5,
            soft_cap=config.values.get("final_logit_softcapping"),
            layer_width=config.size("hidden_size_per_layer_input", 256),
        )

    def write(self, architecture: Architecture) -> dict[str, Any]:
        config = {key: value for key, value in super().write(architecture).items() if not key.startswith("rope_")}
        return (
            config
            | ropes_by_kind(architecture)
            | {
                "sliding_window": architecture.window or architecture.context,
                "global_head_dim": architecture.blocks[-1].head_width,
                "num_kv_shared_layers": sum(block.keys_from is not None for block in architecture.blocks),
                "use_double_wide_mlp": any(block.hidden for block in architecture.blocks),
                "final_logit_softcapping": architecture.soft_cap,
                "hidden_size_per_layer_input": architecture.layer_width,
                "vocab_size_per_layer_input": architecture.vocabulary,
            }
        )
