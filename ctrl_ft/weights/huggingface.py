"""Hugging Face's layout for GPT-2 and CTRL: the names, and reading them."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.storage import files
from ctrl_ft.tokenizers import loading
from ctrl_ft.weights.pretrained import Pretrained, Reader
from ctrl_ft.weights.shards import Shards
from ctrl_ft.weights.torch_pickle import TorchFiles

_ATTENTION = "multi_head_attention"
_NAMES = {
    "gpt2": {
        "embedding": ["wte.weight"],
        "positions": ["wpe.weight"],
        "final_norm": ["ln_f"],
        "attention_norm": ["ln_1"],
        "qkv": ["attn.c_attn"],
        "out": ["attn.c_proj"],
        "mlp_norm": ["ln_2"],
        "up": ["mlp.c_fc"],
        "down": ["mlp.c_proj"],
    },
    "ctrl": {
        "embedding": ["w.weight"],
        "softmax_bias": ["lm_head.bias"],
        "final_norm": ["layernorm"],
        "attention_norm": ["layernorm1"],
        "qkv": [f"{_ATTENTION}.Wq", f"{_ATTENTION}.Wk", f"{_ATTENTION}.Wv"],
        "out": [f"{_ATTENTION}.dense"],
        "mlp_norm": ["layernorm2"],
        "up": ["ffn.0"],
        "down": ["ffn.2"],
    },
}
# Settings that would change the forward pass, with the values that we implement.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "tie_word_embeddings": (True,),
    "pruned_heads": ({},),
    "quantization_config": (None,),
    "auto_map": (None,),
}


def their_names(name: str, family: str) -> list[str]:
    """The tensors that make up one of ours when stacked, without the prefix `transformer.`."""
    *path, leaf = name.split(".")
    if not path:
        return _NAMES[family][leaf]
    block = f"h.{path[1]}." if path[0] == "blocks" else ""
    return [f"{block}{layer}.{'bias' if leaf == 'bias' else 'weight'}" for layer in _NAMES[family][path[-1]]]


def is_transposed(name: str, family: str) -> bool:
    return family == "gpt2" and name.endswith(".kernel")


def _architecture(name: str, config: dict[str, Any]) -> Architecture:
    family = config.get("model_type", "ctrl" if "dff" in config else None)
    if family not in _NAMES:
        raise InputError(f"{name} is a model of type {family!r}. ctrl-ft takes models of type 'gpt2' and 'ctrl'.")
    for key, values in _IMPLEMENTED.items():
        if config.get(key, values[0]) not in values:
            raise InputError(f"{name} sets {key} to {config[key]!r}, which ctrl-ft does not implement.")
    for key in config.keys() & {"vocab_size", "n_positions", "n_ctx", "n_layer", "n_embd", "n_head", "dff"}:
        if type(config[key]) is not int or config[key] < 1:
            raise InputError(f"{name} sets {key} to {config[key]!r}, which is not a size. Fix its config.json.")
    if config.get("n_embd", 0) % config.get("n_head", 1):
        raise InputError(f"In {name}, n_embd is not a multiple of n_head. Fix its config.json.")
    ctrl = family == "ctrl"
    width = config.get("n_embd", 1280 if ctrl else 768)
    context = config.get("n_positions", 256 if ctrl else 1024)
    code_rows = config.get("ctrl_ft", {}).get("code_rows", 0)
    return Architecture(
        family=family,
        vocabulary=config.get("vocab_size", 246534 if ctrl else 50257) - code_rows,
        # CTRL's published config tabulates 50,000 positions, and gives the length it was trained at as n_ctx.
        context=min(context, config.get("n_ctx", context)) if ctrl else context,
        layers=config.get("n_layer", 48 if ctrl else 12),
        width=width,
        heads=config.get("n_head", 16 if ctrl else 12),
        hidden=config.get("dff", 8192) if ctrl else config.get("n_inner") or 4 * width,
        epsilon=config.get("layer_norm_epsilon", 1e-6 if ctrl else 1e-5),
        code_rows=code_rows,
    )


def _tensors(folder: Path) -> Shards | TorchFiles:
    if folder.is_file():
        return (TorchFiles if folder.suffix == ".bin" else Shards)([folder])
    for file, kind in (("model.safetensors", Shards), ("pytorch_model.bin", TorchFiles)):
        if (folder / file).is_file():
            return kind([folder / file])
        if (index := folder / f"{file}.index.json").is_file():
            names = set(files.read_json(index).get("weight_map", {}).values())
            return kind([folder / Path(name).name for name in sorted(names)])
    raise InputError(f"{folder} has no weights. It needs model.safetensors or pytorch_model.bin, whole or in shards.")


def _reader(folder: Path, architecture: Architecture) -> Reader:
    tensors, family = _tensors(folder), architecture.family
    keys = {key.removeprefix("transformer."): key for key in tensors.names}
    if "lm_head.weight" in keys:  # Of two tied tensors, a file may keep either.
        keys.setdefault(their_names("embedding", family)[0], keys["lm_head.weight"])
    for name in architecture.shapes().keys() - {"code_embedding"}:
        for key in set(their_names(name, family)) - keys.keys():
            raise InputError(f"The weights in {folder} lack {key}. They do not match its config.json.")

    def read(name: str) -> np.ndarray:
        parts = [tensors[keys[key]] for key in their_names(name.removeprefix("code_"), family)]
        tensor = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if architecture.code_rows and name in ("embedding", "code_embedding", "softmax_bias"):
            words, codes = np.split(tensor, [architecture.vocabulary])
            return codes.copy() if name == "code_embedding" else words
        return tensor.T if is_transposed(name, family) else tensor

    return read


def read(
    name: str, folder: Path, fetch: Callable[[str], Path] | None = None, weights: Path | None = None
) -> Pretrained:
    """`fetch("tokenizer")` and `fetch("weights")` download those files, for a model on the hub."""
    config = files.read_json(folder / "config.json")
    architecture, ours = _architecture(name, config), config.get("ctrl_ft", {})
    if ours.get("format_version", 0) > files.FORMAT_VERSION:
        raise InputError(f"{name} was exported by a newer ctrl-ft. Upgrade it.")
    located = functools.cache(fetch or (lambda part: folder))
    return Pretrained(
        name,
        architecture,
        lambda: loading.load(located("tokenizer")),
        lambda: _reader(weights or located("weights"), architecture),
        Codes.from_json(ours["codes"]) if ours else None,
        ours.get("history", {}),
    )
