"""SmolLM3: Llama without rotary positions in every fourth block (NoPE)."""

from typing import Any

from ctrl_ft.families import rope
from ctrl_ft.families.family import Config
from ctrl_ft.families.llama import Llama, layer_types, windows
from ctrl_ft.model.architecture import Architecture, BlockTraits


class SmolLM3(Llama):
    name, gguf = "smollm3", "smollm3"
    defaults = {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    def blocks(self, config: Config, layers: int, head_width: int) -> list[BlockTraits]:
        period = config.size("no_rope_layer_interval", 4)
        rotates = [(index + 1) % period != 0 for index in range(layers)]
        if config.values.get("no_rope_layers"):  # Despite the name, 1 is a block that has them.
            rotates = list(map(bool, config.numbers("no_rope_layers", layers, at_least=True)))
        may_slide = bool(config.values.get("use_sliding_window"))
        each = windows(config, [may_slide and not has_rope for has_rope in rotates])
        found = rope.read(config, head_width)
        return [
            BlockTraits(found if has_rope else None, window) for has_rope, window in zip(rotates, each, strict=True)
        ]

    def write(self, architecture: Architecture) -> dict[str, Any]:
        return super().write(architecture) | {
            "no_rope_layers": [int(block.rope is not None) for block in architecture.blocks],
            "use_sliding_window": bool(architecture.window),
            "layer_types": layer_types(architecture),
        }
