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
from ctrl_ft.families import FAMILIES, base_config, nested
from ctrl_ft.families.family import Config, Family
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.model.architecture import LAYER_EMBEDDING, Architecture
from ctrl_ft.storage import bands, files, formats
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.taught import Taught
from ctrl_ft.weights import labeller_file
from ctrl_ft.weights.pretrained import Pretrained, Reader
from ctrl_ft.weights.shards import Shards
from ctrl_ft.weights.torch_pickle import TorchFiles

# In an export: the softmax's original rows for the tokens that the export must never generate.
ORIGINAL_ROWS = "ctrl_ft_rows.npz"
# The weights with a row for each token. In an export, the codes' rows follow the vocabulary's.
TOKEN_TABLES = ("embedding", LAYER_EMBEDDING, "softmax", "softmax_bias")

_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "enable_moe_block")


def _family(config: Config) -> Family:
    """The family that a config.json describes. For one that we do not implement, the error names the nearest."""
    values = config.values
    kind = values.get("model_type", "ctrl" if "dff" in values else None)
    if kind == "mistral" and values.get("layer_types"):
        kind = "ministral"  # As transformers reads it.
    is_known = isinstance(kind, str) and kind in FAMILIES
    if not is_known:
        config.without("Mamba layers", "mamba" in f"{kind} {list(values)}", "lfm2, or qwen3_5")
    dense_kind = re.sub("_?moe", "", str(kind))
    (nearest,) = difflib.get_close_matches(dense_kind, FAMILIES, n=1, cutoff=0)
    has_experts = any(values.get(key) for key in _EXPERT_KEYS)
    config.without("experts", has_experts, f"{nearest.removesuffix('_text')} without experts")
    if not is_known:
        raise InputError(
            f"{config.model} is a model of type {kind!r}. ctrl-ft takes these types: {', '.join(FAMILIES)}."
        )
    return FAMILIES[kind]


def _require_unquantized(config: Config) -> None:
    quantization = config.values.get("quantization_config") or config.values.get("quantization")  # The second is MLX's.
    if not quantization:
        return
    method = quantization.get("quant_method", "quantized") if isinstance(quantization, dict) else "quantized"
    raise InputError(
        f"{config.model} has {method!s:.40} weights, which ctrl-ft cannot read. Take the unquantized model that "
        f"it was made from, and pass {flag('quantize', 'int8')} or int4 to save memory."
    )


def _architecture(config: Config, code_rows: int) -> Architecture:
    """The architecture that a config.json states. The last `code_rows` of its vocabulary are control codes."""
    family = _family(config)
    config.require("scale_attn_weights", True)
    config.require("scale_attn_by_inverse_layer_idx", False)
    config.require("add_cross_attention", False)
    config.require("pruned_heads", {})
    _require_unquantized(config)
    if not family.ships_its_code:
        config.require("auto_map", None)
    whole = family.read(config)
    return dataclasses.replace(
        whole,
        vocabulary=whole.vocabulary - code_rows,
        code_rows=code_rows,
        nested_in=config.values.get("nested_in"),
        base_config=base_config.kept(config.values),
    )


def _open_tensors(path: Path) -> Shards | TorchFiles:
    """Open one file of weights, or those of a folder: safetensors or PyTorch's, whole or in shards."""
    if path.is_file():
        return TorchFiles([path]) if path.suffix == ".bin" else Shards([path])
    for file, kind in (("model.safetensors", Shards), ("pytorch_model.bin", TorchFiles)):
        if (path / file).is_file():
            return kind([path / file])
        index = path / f"{file}.index.json"
        if index.is_file():
            names = set(files.read_json(index).get("weight_map", {}).values())
            return kind([path / Path(name).name for name in sorted(names)])
    raise InputError(f"{path} has no weights. It needs model.safetensors or pytorch_model.bin, whole or in shards.")


def _stored_keys(tensors: Shards | TorchFiles, family: Family) -> dict[str, str]:
    """Map the names that a family gives its tensors to their names in the files.

    Those lack the family's prefix if the bare model was saved, and have a longer one if it also reads images.
    """
    if_bare = {family.prefix + key: key for key in tensors.names}
    otherwise = {nested.text_key(key): key for key in tensors.names}
    return if_bare | otherwise


def _has_other_softmax(path: Path, architecture: Architecture, ignored_rows: list[int]) -> bool:
    """Whether the files hold a softmax that differs from the embedding, in a row other than `ignored_rows`."""
    tensors = _open_tensors(path)
    family = FAMILIES[architecture.family]
    keys = _stored_keys(tensors, family)
    embedding = keys.get(family.their_names("embedding")[0])
    softmax = keys.get(family.their_names("softmax")[0])
    if not (embedding and softmax):
        return False
    if ignored_rows:
        row_differs = (tensors[embedding] != tensors[softmax]).any(axis=1)
        return bool(np.delete(row_differs, ignored_rows).any())
    return not tensors.are_equal(embedding, softmax)


def with_original_rows(folder: Path, read: Reader) -> Reader:
    """Wrap a reader of an export's weights, to restore the softmax rows that the export replaced to ban tokens.

    A copy that transformers saved lacks the file of original rows, and is read as it is.
    """
    path = folder / ORIGINAL_ROWS
    if not path.is_file():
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


def _reader(path: Path, architecture: Architecture) -> Reader:
    """Check that the files hold every weight, and return a function that reads one by our name for it."""
    tensors = _open_tensors(path)
    family = FAMILIES[architecture.family]
    keys = _stored_keys(tensors, family)
    if architecture.tied and "lm_head.weight" in keys:  # Of two tied tensors, a file may keep either.
        keys.setdefault(family.their_names("embedding")[0], keys["lm_head.weight"])
    needed = [key for name in architecture.shapes() if name != "code_embedding" for key in family.their_names(name)]
    missing = [key.removeprefix(family.prefix) for key in needed if key not in keys]
    if missing:
        raise InputError(f"The weights in {path} lack {missing[0]}. They do not match its config.json.")

    def read(name: str) -> np.ndarray:
        if name == LAYER_EMBEDDING and isinstance(tensors, Shards):
            (key,) = family.their_names(name)
            table = tensors.lazily(keys[key])
            return bands.resized(table, len(table) - architecture.code_rows)
        stored_as = name.removeprefix("code_")
        parts = [tensors[keys[key]] for key in family.their_names(stored_as)]
        tensor = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if architecture.code_rows and stored_as in TOKEN_TABLES:
            words, codes = np.split(tensor, [architecture.vocabulary])
            return codes.copy() if name == "code_embedding" else words
        return family.from_theirs(name, tensor)

    return read


def read(
    name: str, folder: Path, fetch: Callable[[str], Path] | None = None, weights: Path | None = None
) -> Pretrained:
    """Open a Hugging Face model from the folder that has its config.json.

    For a model on the hub, `fetch` downloads a part of it, such as "tokenizer" or "weights", and returns their folder.
    `weights` is a file to read in place of the folder's own weights.
    """
    config = files.read_json(folder / "config.json")
    ours = formats.HUGGING_FACE.migrated(config["ctrl_ft"], name) if "ctrl_ft" in config else {}
    text_config = nested.text_config(Config(name, config))
    stated = _architecture(text_config, ours.get("code_rows", 0))
    trained_context = FAMILIES[stated.family].trained_context(text_config) or stated.context
    untied_for = ours.get("untied_for", [])  # Our export differs from a tied softmax in these rows, unless tuned since.
    architecture = dataclasses.replace(
        stated, context=min(stated.context, trained_context), tied=stated.tied or bool(untied_for)
    )

    @functools.cache
    def folder_of(part: str) -> Path:
        return fetch(part) if fetch else folder

    def open_weights() -> Reader:
        reader = _reader(weights or folder_of("weights"), architecture)
        shapes = architecture.shapes()
        if ours and ("softmax" in shapes or "softmax_bias" in shapes):
            return with_original_rows(folder_of("rows"), reader)
        return reader

    @functools.cache
    def has_other_softmax() -> bool:
        return _has_other_softmax(weights or folder_of("weights"), architecture, untied_for)

    return Pretrained(
        name=name,
        architecture=architecture,
        open_tokenizer=lambda: loading.load(folder_of("tokenizer")),
        open_weights=open_weights,
        stored_codes=Codes.from_json(ours["codes"]) if ours else None,
        taught=Taught.from_json(ours["taught"]) if ours else Taught(),
        open_card=lambda: folder_of("card") / "README.md",
        open_labeller=lambda: labeller_file.read(folder_of("labeller")) if ours else None,
        stated_context=stated.context,
        has_other_softmax=has_other_softmax,
    )
