"""Rotary positions as a config.json states them, to ours and back."""

import math
from typing import Any

from ctrl_ft.families.family import Config
from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.rope import Rope


def yarn_attention_factor(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


def read(config: Config, head_width: int) -> Rope:
    """transformers 4 writes `rope_theta` and `rope_scaling`, and 5 joins them in `rope_parameters`."""
    key = "rope_scaling" if config.values.get("rope_scaling") else "rope_parameters"
    rope = config.with_section("rope_parameters").with_section("rope_scaling")
    for name in ("rope_interleaved", "short_mscale", "long_mscale"):
        rope.require(name, None, False)
    rope.require("truncate", True)
    scaling = rope.values.get("rope_type") or rope.values.get("type") or "default"
    width = int(head_width * (rope.values.get("partial_rotary_factor") or 1))
    shared: dict[str, Any] = {"width": width, "theta": rope.number("rope_theta", 10000.0)}
    if scaling == "proportional":
        rope.require("factor", 1.0, None)
        return Rope(width=head_width, theta=shared["theta"], scaling="proportional", turning_pairs=width // 2)
    if scaling == "default":
        return Rope(**shared)
    if scaling == "linear":
        return Rope(**shared, scaling="linear", factor=rope.number("factor"))

    context = config.size("max_position_embeddings", 2048)
    original = config.size("original_max_position_embeddings", rope.size("original_max_position_embeddings", context))
    factor = rope.number("factor", context / original)
    shared |= {"factor": factor, "original_context": original}
    if scaling == "llama3":
        return Rope(**shared, scaling="llama3", turns=(rope.number("low_freq_factor"), rope.number("high_freq_factor")))
    if scaling == "yarn":
        turns = rope.number("beta_slow", 1), rope.number("beta_fast", 32)
        usual = yarn_attention_factor(factor)
        if rope.values.get("mscale") and rope.values.get("mscale_all_dim"):
            over, under = (yarn_attention_factor(factor ** rope.number(key)) for key in ("mscale", "mscale_all_dim"))
            usual = over / under
        attention_factor = rope.number("attention_factor", usual)
        growth = rope.values.get("llama_4_scaling_beta") or 0.0
        return Rope(**shared, scaling="yarn", turns=turns, attention_factor=attention_factor, query_growth=growth)
    if scaling not in ("longrope", "su"):
        raise InputError(f"{config.model} sets {key} to the type {scaling!r}, which ctrl-ft does not implement.")
    usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    return Rope(
        **shared,
        scaling="longrope",
        attention_factor=rope.number("attention_factor", usual),
        short_factors=rope.numbers("short_factor", width // 2),
        long_factors=rope.numbers("long_factor", width // 2),
    )


def write(rope: Rope, context: int) -> dict[str, Any] | None:
    """Its `rope_scaling`. A model that was tuned past its original context uses its long factors at any length."""
    if rope.scaling == "default":
        return None
    stated: dict[str, Any] = {"rope_type": rope.scaling, "factor": rope.factor}
    if rope.scaling == "proportional":
        return {"rope_type": rope.scaling, "partial_rotary_factor": 2 * rope.turning_pairs / rope.width}
    if rope.query_growth:
        stated["llama_4_scaling_beta"] = rope.query_growth
    if rope.scaling != "linear":
        stated["original_max_position_embeddings"] = rope.original_context
    if rope.scaling == "llama3":
        stated |= dict(zip(("low_freq_factor", "high_freq_factor"), rope.turns, strict=True))
    elif rope.scaling == "yarn":
        stated |= {"beta_slow": rope.turns[0], "beta_fast": rope.turns[1], "attention_factor": rope.attention_factor}
    elif rope.scaling == "longrope":
        short = rope.long_factors if context > rope.original_context else rope.short_factors
        stated |= {"short_factor": short, "long_factor": rope.long_factors, "attention_factor": rope.attention_factor}
    return stated


def parameters(rope: Rope, context: int) -> dict[str, Any]:
    """Its `rope_parameters`, for the families that came after transformers 4."""
    return (write(rope, context) or {"rope_type": "default"}) | {"rope_theta": rope.theta}
