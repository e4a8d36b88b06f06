"""CTRL: scaled embeddings plus sinusoids, ReLU, and a softmax with a bias."""

from typing import Any

from ctrl_ft.families.family import Config, Family
from ctrl_ft.model.architecture import Architecture, BlockTraits


class Ctrl(Family):
    name = "ctrl"
    prefix, block = "transformer.", "h."
    names = {
        "embedding": ["w.weight"],
        "softmax": ["lm_head.weight"],
        "softmax_bias": ["lm_head.bias"],
        "attention_norm": ["layernorm1"],
        "qkv": ["multi_head_attention.Wq", "multi_head_attention.Wk", "multi_head_attention.Wv"],
        "out": ["multi_head_attention.dense"],
        "mlp_norm": ["layernorm2"],
        "up": ["ffn.0"],
        "down": ["ffn.2"],
        "final_norm": ["layernorm"],
    }

    def read(self, config: Config) -> Architecture:
        width, positions = config.size("n_embd", 1280), config.size("n_positions", 256)
        heads = config.divisor("n_head", 16, width)
        return Architecture(
            family=self.name,
            vocabulary=config.size("vocab_size", 246534),
            context=min(positions, config.size("n_ctx", positions)),
            blocks=(BlockTraits(),) * config.size("n_layer", 48),
            width=width,
            heads=heads,
            kv_heads=heads,
            head_width=width // heads,
            hidden=config.size("dff", 8192),
            epsilon=config.values.get("layer_norm_epsilon", 1e-6),
            positions="sinusoid",
            norm="layer",
            tied=bool(config.values.get("tie_word_embeddings", True)),
            mlp="relu",
            biases=("qkv", "out", "up", "down", "softmax"),
            embedding_scale=width**0.5,
        )

    def trained_context(self, config: Config) -> int | None:
        """The published config tabulates 50,000 positions and says n_ctx 512, over weights named seqlen256_v1."""
        return 256 if config.size("n_positions", 256) >= 50_000 and "ctrl_ft" not in config.values else None

    def write(self, architecture: Architecture) -> dict[str, Any]:
        return {
            "architectures": ["CTRLLMHeadModel"],
            "vocab_size": architecture.vocabulary,
            "n_positions": architecture.context,
            "n_layer": architecture.layers,
            "n_embd": architecture.width,
            "n_head": architecture.heads,
            "dff": architecture.hidden,
            "layer_norm_epsilon": architecture.epsilon,
            "tie_word_embeddings": architecture.tied,
        }

    def sized(self, vocabulary: int, context: int, layers: int, width: int, heads: int) -> Architecture:
        sizes = {"vocab_size": vocabulary, "n_positions": context, "n_layer": layers, "n_embd": width, "n_head": heads}
        return self.read(Config("scratch", sizes | {"dff": 4 * width, "layer_norm_epsilon": 1e-5}))
