"""OLMo 2 and 3: Llama with its norms after each sub-layer, and one norm over all heads' queries or keys."""

from typing import Any

from ctrl_ft.families.family import Config
from ctrl_ft.families.llama import FULL, SLIDING, Llama, rope_of, ropes_by_kind, windows
from ctrl_ft.model.architecture import Architecture, BlockTraits


class Olmo2(Llama):
    name, gguf = "olmo2", "olmo2"
    names = {
        **Llama.names,
        "attention_out_norm": ["post_attention_layernorm"],
        "mlp_out_norm": ["post_feedforward_layernorm"],
    }
    defaults = {"vocab_size": 50304, "rms_norm_eps": 1e-5}
    traits = {"norm_places": "after", "qk_norm": "whole"}


class Olmo3(Olmo2):
    name = "olmo3"
    defaults = {**Olmo2.defaults, "sliding_window": 4096}

    def blocks(self, config: Config, layers: int, head_width: int) -> list[BlockTraits]:
        local, other = (rope_of(config, kind, config.number("rope_theta", 5e5), head_width) for kind in (SLIDING, FULL))
        each = windows(config, [(index + 1) % 4 != 0 for index in range(layers)])
        return [BlockTraits(local if window else other, window) for window in each]

    def write(self, architecture: Architecture) -> dict[str, Any]:
        """transformers 4 reads `rope_theta` and `rope_scaling`, and 5 needs the sliding blocks' theta stated apart."""
        return super().write(architecture) | ropes_by_kind(architecture)
