"""A tiny model of each family, with a config.json as its makers write one, and weights that a seed decides.

tools/write_reference_answers.py stores what transformers computes from these, so that the tests need no PyTorch.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.support import write_tokenizer

ANSWERS = Path(__file__).parent / "fixtures" / "transformers.json"
IDS = list(range(60, 100))
SHOWN = np.s_[[0, 20, 39], ::24]  # The logits that are stored. The last two positions are past every window.
STEPS, LEARNING_RATE = 3, 1e-2

_SIZES = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
_SIZES |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
_GPT = {"vocab_size": 288, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ORIGINAL = {"original_max_position_embeddings": 64}
CONFIGS = {
    "gpt2": _GPT | {"model_type": "gpt2", "bos_token_id": None, "eos_token_id": None},
    "ctrl": _GPT | {"model_type": "ctrl", "dff": 48},
    "llama": _SIZES
    | {
        "model_type": "llama",
        "rope_theta": 5e3,
        "rope_scaling": _LLAMA3 | _ORIGINAL,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "mistral": _SIZES | {"model_type": "mistral", "sliding_window": 8, "head_dim": 12},
    "qwen2": _SIZES
    | {
        "model_type": "qwen2",
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 8,
        "max_window_layers": 1,
    },
    "qwen3": _SIZES
    | {
        "model_type": "qwen3",
        "head_dim": 16,
        "num_key_value_heads": 1,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0} | _ORIGINAL,
    },
    "gemma3": _SIZES
    | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 3,
        "head_dim": 16,
        "query_pre_attn_scalar": 24,
        "sliding_window": 8,
        "sliding_window_pattern": 3,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e3,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": _SIZES | {"model_type": "phi3", "sliding_window": 8, "num_key_value_heads": 4},
    "phi4-mini": _SIZES
    | _ORIGINAL
    | {
        "model_type": "phi3",
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [1.0, 4.0, 30.0]},
    },
    "smollm3": _SIZES | {"model_type": "smollm3", "num_hidden_layers": 4, "no_rope_layers": [1, 1, 1, 0]},
    "olmo2": _SIZES | {"model_type": "olmo2", "rope_theta": 5e5},
}


def write(path, config, shapes, tokenizer="llama3"):
    """`shapes` are those of transformers' parameters. Every weight is far from its usual start."""

    def weight(name, shape):
        is_scale = len(shape) == 1 and name.endswith("weight") and config["model_type"] != "gemma3_text"
        return np.random.default_rng(zlib.crc32(name.encode())).normal(is_scale, 0.2, shape).astype(np.float32)

    write_tokenizer(path, tokenizer)
    (path / "config.json").write_text(json.dumps(config))
    save_file(
        {name: weight(name, shape) for name, shape in shapes.items()}, path / "model.safetensors", {"format": "pt"}
    )
    return path


def stored(name):
    return json.loads(ANSWERS.read_text())[name]


def write_stored(path, name, **changes):
    return write(path, CONFIGS[name] | changes, stored(name)["shapes"])
