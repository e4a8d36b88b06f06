"""GPT-2: learned positions and GELU."""

from typing import Any

from ctrl_ft.families.family import Config, Family
from ctrl_ft.model.architecture import Architecture, BlockTraits


class Gpt2(Family):
    name = "gpt2"
    prefix, block = "transformer.", "h."
    names = {
        "embedding": ["wte.weight"],
        "softmax": ["lm_head.weight"],
        "positions": ["wpe.weight"],
        "attention_norm": ["ln_1"],
        "qkv": ["attn.c_attn"],
        "out": ["attn.c_proj"],
        "mlp_norm": ["ln_2"],
        "up": ["mlp.c_fc"],
        "down": ["mlp.c_proj"],
        "final_norm": ["ln_f"],
    }
    transposes_kernels = True

    def read(self, config: Config) -> Architecture:
        config.require("activation_function", "gelu_new", "gelu_pytorch_tanh", "gelu_fast")
        width = config.size("n_embd", 768)
        heads = config.divisor("n_head", 12, width)
        return Architecture(
            family=self.name,
            vocabulary=config.size("vocab_size", 50257),
            context=config.size("n_positions", 1024),
            blocks=(BlockTraits(),) * config.size("n_layer", 12),
            width=width,
            heads=heads,
            kv_heads=heads,
            head_width=width // heads,
            hidden=config.size("n_inner", 4 * width),
            epsilon=config.values.get("layer_norm_epsilon", 1e-5),
            positions="learned",
            norm="layer",
            tied=bool(config.values.get("tie_word_embeddings", True)),
            mlp="gelu",
            biases=("qkv", "out", "up", "down"),
        )

    def write(self, architecture: Architecture) -> dict[str, Any]:
        return {
            "architectures": ["GPT2LMHeadModel"],
            "vocab_size": architecture.vocabulary,
            "n_positions": architecture.context,
            "n_layer": architecture.layers,
            "n_embd": architecture.width,
            "n_head": architecture.heads,
            "n_inner": architecture.hidden,
            "layer_norm_epsilon": architecture.epsilon,
            "tie_word_embeddings": architecture.tied,
        }

    def sized(self, vocabulary: int, context: int, layers: int, width: int, heads: int) -> Architecture:
        sizes = {"vocab_size": vocabulary, "n_positions": context, "n_layer": layers, "n_embd": width, "n_head": heads}
        return self.read(Config("scratch", sizes))
