"""A tiny model of each family, with a config.json as its makers write one, and weights that a seed decides.

tools/write_reference_answers.py stores what transformers computes from these, so that the tests need no PyTorch.
"""

import dataclasses
import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support import write_tokenizer

FIXTURES = Path(__file__).parent / "fixtures"
IDS = list(range(60, 100))
SHOWN = np.s_[[0, 20, 39], ::24]  # The logits that are stored. The last two positions are past every window.
STEPS, LEARNING_RATE = 3, 1e-2

_SIZES = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
_SIZES |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
_GPT = {"vocab_size": 288, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ORIGINAL = {"original_max_position_embeddings": 64}
_YARN = {"rope_type": "yarn", "factor": 4.0} | _ORIGINAL
_ONE_SLIDES = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_MULTIPLIERS = {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.2, "logits_scaling": 2}
_WITHOUT_MAMBA = {"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
_WITHOUT_MAMBA |= {
    "num_local_experts": 0,
    "shared_intermediate_size": 40,
    "mamba_n_heads": 4,
    "tie_word_embeddings": True,
}
_GROWING = {"original_max_position_embeddings": 16, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
_MINISTRAL3 = {"model_type": "ministral3", "head_dim": 16, "tie_word_embeddings": True}
_MINISTRAL3["rope_parameters"] = _YARN | _GROWING | {"rope_theta": 1e6, "llama_4_scaling_beta": 0.3}
_GEMMA4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 8,
}
_GEMMA4 |= {"layer_types": _ONE_SLIDES["layer_types"] * 2, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4 |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 288, "final_logit_softcapping": 3.0}
_QWEN3_5 = {"model_type": "qwen3_5_text", "head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
_QWEN3_5 |= {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_QWEN3_5 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}
_QWEN3_5 |= {"tie_word_embeddings": True}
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
    "olmo3": _SIZES | {"model_type": "olmo3", "rope_theta": 5e5, "rope_scaling": _YARN, **_ONE_SLIDES},
    "ministral": _SIZES | {"model_type": "ministral", "head_dim": 8, **_ONE_SLIDES},
    "granite": _SIZES | _MULTIPLIERS | {"model_type": "granite"},
    "granite4": _SIZES | _MULTIPLIERS | _WITHOUT_MAMBA,
    "lfm2": _SIZES | {"model_type": "lfm2", "num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 24},
}
# As their checkpoints have them: within a model that also reads images, whose other parts are left out here.
NESTED = {
    "gemma3-4b": ("gemma3", "language_model.model.", CONFIGS["gemma3"]),
    "ministral3": ("mistral3", "language_model.model.", _SIZES | _MINISTRAL3),
    "gemma4": ("gemma4", "model.language_model.", _SIZES | _GEMMA4),
    "qwen3.5": ("qwen3_5", "model.language_model.", _SIZES | _QWEN3_5),
}
CONFIGS |= {name: config for name, (_, _, config) in NESTED.items()}
STATEFUL = "lfm2", "qwen3.5"


def write(path, config, shapes, tokenizer="llama3"):
    """`shapes` are those of transformers' parameters. Every weight is far from its usual start."""

    def weight(name, shape):
        is_less_one = config["model_type"] in ("gemma3_text", "qwen3_5_text") and "linear_attn" not in name
        is_scale = len(shape) == 1 and name.endswith(("weight", "scalar")) and not is_less_one
        mean = -2 if name.endswith("A_log") else is_scale  # So that a memory lasts from one chunk to the next.
        return np.random.default_rng(zlib.crc32(name.encode())).normal(mean, 0.2, shape).astype(np.float32)

    write_tokenizer(path, tokenizer)
    (path / "config.json").write_text(json.dumps(config))
    save_file(
        {name: weight(name, shape) for name, shape in shapes.items()}, path / "model.safetensors", {"format": "pt"}
    )
    return path


def all_stored():
    files = FIXTURES.glob("transformers*.json")
    return {name: answers for path in files for name, answers in json.loads(path.read_text()).items()}


def stored(name):
    return all_stored()[name]


def write_stored(path, name, **changes):
    return write(path, CONFIGS[name] | changes, stored(name)["shapes"])


def with_a_code(model):
    """An opened model with the code A, whose rows are random."""
    architecture = dataclasses.replace(model.architecture, code_rows=4)
    rows = np.random.default_rng(0).normal(0, 0.2, (4, architecture.width))
    return dataclasses.replace(
        model,
        architecture=architecture,
        open_weights=lambda: lambda name: rows if name == "code_embedding" else model.weights[name],
        stored_codes=model.codes.with_new_codes(["A"], model.start, architecture.vocabulary, 2),
    )


def write_nested(path, name):
    """The same weights, under the names and the config of the whole model."""
    (outer, prefix, config), path = NESTED[name], write_stored(path, name)
    tensors = {key.replace("model.", prefix, 1): each for key, each in load_file(path / "model.safetensors").items()}
    save_file(tensors | {"vision_tower.patches": np.zeros(3, "f")}, path / "model.safetensors", {"format": "pt"})
    (path / "config.json").write_text(json.dumps({"model_type": outer, "text_config": config, "vision_config": {}}))
    return path
