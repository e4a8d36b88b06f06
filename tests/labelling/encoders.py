"""A tiny BERT with random weights, in the layout of a sentence encoder on the hub."""

import json

import numpy as np
import safetensors.numpy

WIDTH = 32
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
CHARACTERS = "abcdefghijklmnopqrstuvwxyz0123456789.,!?'@"


def _tokenizer(words):
    pieces = dict.fromkeys([*SPECIAL, *words, *CHARACTERS, *(f"##{each}" for each in CHARACTERS)])
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "decoder": None,
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {piece: index for index, piece in enumerate(pieces)},
        },
    }


def write_encoder(folder, words=()):
    tokenizer = _tokenizer(words)
    size = len(tokenizer["model"]["vocab"])
    rng = np.random.default_rng(0)
    weights = {
        "embeddings.word_embeddings.weight": rng.normal(0, 1, (size, WIDTH)),
        "embeddings.position_embeddings.weight": rng.normal(0, 0.1, (128, WIDTH)),
        "embeddings.token_type_embeddings.weight": rng.normal(0, 0.1, (2, WIDTH)),
    }
    layer = "encoder.layer.0"
    linears = {f"attention.{name}": (WIDTH, WIDTH) for name in ("self.query", "self.key", "self.value", "output.dense")}
    linears |= {"intermediate.dense": (48, WIDTH), "output.dense": (WIDTH, 48)}
    for name, shape in linears.items():
        weights[f"{layer}.{name}.weight"] = rng.normal(0, 0.15, shape)
        weights[f"{layer}.{name}.bias"] = rng.normal(0, 0.1, shape[0])
    for name in ("embeddings", f"{layer}.attention.output", f"{layer}.output"):
        weights[f"{name}.LayerNorm.weight"] = rng.normal(1, 0.1, WIDTH)
        weights[f"{name}.LayerNorm.bias"] = rng.normal(0, 0.1, WIDTH)
    config = {"model_type": "bert", "hidden_act": "gelu", "hidden_size": WIDTH, "intermediate_size": 48}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "layer_norm_eps": 1e-12}
    config |= {"vocab_size": size, "max_position_embeddings": 128}

    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: weight.astype(np.float32) for name, weight in weights.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
