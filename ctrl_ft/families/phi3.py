"""Phi-3, Phi-3.5 and Phi-4-mini: Llama with its projections stacked as ours are, and LongRoPE."""

from typing import Any

from ctrl_ft.families.llama import Llama, Mistral
from ctrl_ft.model.architecture import Architecture


class Phi3(Mistral):
    name, gguf = "phi3", "phi3"
    names = {**Llama.names, "qkv": ["self_attn.qkv_proj"], "up": ["mlp.gate_up_proj"]}
    ships_its_code = True
    defaults = {
        "vocab_size": 32064,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 1.0,
    }

    def write(self, architecture: Architecture) -> dict[str, Any]:
        rotated = architecture.rope.width if architecture.rope else 0
        return super().write(architecture) | {"partial_rotary_factor": rotated / architecture.head_width}
