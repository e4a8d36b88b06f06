"""Read a model in Hugging Face's layout, whatever its family."""

import dataclasses
import difflib
import functools
import re
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.families import FAMILIES, nested
from ctrl_ft.families.family import Config, Family
from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.storage import files, formats
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.taught import Taught
from ctrl_ft.weights.pretrained import Pretrained, Reader
from ctrl_ft.weights.shards import Shards
from ctrl_ft.weights.torch_pickle import TorchFiles

ORIGINAL_ROWS = "ctrl_ft_rows.npz"  # In an export: what its softmax had for the tokens that it is not to write.


def _family(config: Config) -> Family:
    values = config.values
    kind = values.get("model_type", "ctrl" if "dff" in values else None)
    kind = "ministral" if kind == "mistral" and values.get("layer_types") else kind  # As transformers reads it.
    (nearest,) = difflib.get_close_matches(re.sub("_?moe", "", str(kind)), FAMILIES, n=1, cutoff=0)
    if not isinstance(kind, str) or kind not in FAMILIES:
        config.without("Mamba layers", "mamba" in f"{kind} {list(values)}", "lfm2, or qwen3_5")
    experts = "num_local_experts", "num_experts", "n_routed_experts", "enable_moe_block"
    config.without("experts", any(map(values.get, experts)), f"{nearest.removesuffix('_text')} without experts")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(
            f"{config.model} is a model of type {kind!r}. ctrl-ft takes these types: {', '.join(FAMILIES)}."
        )
    return FAMILIES[kind]


def _architecture(config: Config, code_rows: int) -> Architecture:
    family = _family(config)
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", False)
    config.require("pruned_heads", {})
    if quantized := config.values.get("quantization_config") or config.values.get("quantization"):  # Or MLX's key.
        method = quantized.get("quant_method", "quantized") if isinstance(quantized, dict) else "quantized"
        raise InputError(
            f"{config.model} has {method!s:.40} weights, which ctrl-ft cannot read. Take the unquantized model that "
            "it was made from, and pass --quantize int8 or int4 to save memory."
        )
    if not family.ships_its_code:
        config.require("auto_map", None)
    whole = family.read(config)
    return dataclasses.replace(
        whole, vocabulary=whole.vocabulary - code_rows, code_rows=code_rows, nested_in=config.values.get("nested_in")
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


def _keys(tensors: Shards | TorchFiles, family: Family) -> dict[str, str]:
    """From the names that a family gives its tensors, to those in the files."""
    return {family.prefix + key: key for key in tensors.names} | {nested.text_key(key): key for key in tensors.names}


def _has_other_softmax(folder: Path, architecture: Architecture, ignored_rows: list[int]) -> bool:
    tensors, family = _tensors(folder), FAMILIES[architecture.family]
    embedding, softmax = (_keys(tensors, family).get(family.their_names(name)[0]) for name in ("embedding", "softmax"))
    if not (embedding and softmax):
        return False
    if ignored_rows:
        return bool(np.delete((tensors[embedding] != tensors[softmax]).any(axis=1), ignored_rows).any())
    return not tensors.are_equal(embedding, softmax)


def with_original_rows(folder: Path, read: Reader) -> Reader:
    """Undo what an export did to its softmax. A copy that transformers saved lacks the file, and is read as it is."""
    if not (path := folder / ORIGINAL_ROWS).is_file():
        return read

    def restored(name: str) -> np.ndarray:
        tensor = read(name)
        if name.startswith("softmax"):
            try:
                with np.load(path) as stored:
                    tensor = tensor.astype(np.float32)
                    tensor[stored["ids"]] = stored[name]
            except (ValueError, LookupError, EOFError, zipfile.BadZipFile):
                raise InputError(f"{path} is damaged, or of another model. Copy it again.") from None
        return tensor

    return restored


def _reader(folder: Path, architecture: Architecture) -> Reader:
    tensors, family = _tensors(folder), FAMILIES[architecture.family]
    keys = _keys(tensors, family)
    if architecture.tied and "lm_head.weight" in keys:  # Of two tied tensors, a file may keep either.
        keys.setdefault(family.their_names("embedding")[0], keys["lm_head.weight"])
    for name in architecture.shapes().keys() - {"code_embedding"}:
        for key in set(family.their_names(name)) - keys.keys():
            key = key.removeprefix(family.prefix)
            raise InputError(f"The weights in {folder} lack {key}. They do not match its config.json.")

    def read(name: str) -> np.ndarray:
        parts = [tensors[keys[key]] for key in family.their_names(name.removeprefix("code_"))]
        tensor = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if architecture.code_rows and name in (
            "embedding",
            "code_embedding",
            "layer_embedding",
            "softmax",
            "softmax_bias",
        ):
            words, codes = np.split(tensor, [architecture.vocabulary])
            return codes.copy() if name == "code_embedding" else words
        return family.from_theirs(name, tensor)

    return read


def read(
    name: str, folder: Path, fetch: Callable[[str], Path] | None = None, weights: Path | None = None
) -> Pretrained:
    """For a model on the hub, `fetch` downloads its "tokenizer", its "weights", its "rows" or its "card"."""
    config = files.read_json(folder / "config.json")
    ours = formats.HUGGING_FACE.migrated(config["ctrl_ft"], name) if "ctrl_ft" in config else {}
    text = nested.text_config(Config(name, config))
    stated = _architecture(text, ours.get("code_rows", 0))
    trained = FAMILIES[stated.family].trained_context(text) or stated.context
    untied_for = ours.get("untied_for", [])  # Our export differs from a tied softmax in these rows, unless tuned since.
    architecture = dataclasses.replace(
        stated, context=min(stated.context, trained), tied=stated.tied or bool(untied_for)
    )
    located = functools.cache(fetch or (lambda part: folder))

    def open_weights() -> Reader:
        reader = _reader(weights or located("weights"), architecture)
        has_rows = ours and {"softmax", "softmax_bias"} & architecture.shapes().keys()
        return with_original_rows(located("rows"), reader) if has_rows else reader

    return Pretrained(
        name,
        architecture,
        lambda: loading.load(located("tokenizer")),
        open_weights,
        Codes.from_json(ours["codes"]) if ours else None,
        taught=Taught.from_json(ours["taught"]) if ours else Taught(),
        open_card=lambda: located("card") / "README.md",
        stated_context=stated.context,
        has_other_softmax=functools.cache(
            lambda: _has_other_softmax(weights or located("weights"), architecture, untied_for)
        ),
    )
