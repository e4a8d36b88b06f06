"""Write a LoRA adapter that stock PEFT lays over the base model. The codes are its "trainable tokens"."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctrl_ft.exports import adapter, card, huggingface, suppressed, tokenizer_files
from ctrl_ft.families import FAMILIES, nested
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings.spec import ModelSpec
from ctrl_ft.storage import files, formats
from ctrl_ft.weights import checkpoint, labeller_file, locations, peft, shards
from ctrl_ft.weights.pretrained import Pretrained


class _TokenRows(NamedTuple):
    """The rows of a table that an adapter replaces or adds."""

    ids: list[int]
    rows: np.ndarray  # `[ids, width]`


def _layer_name(model: Pretrained, table: str) -> str:
    """transformers' name for the layer that holds one of our tables."""
    family = FAMILIES[model.architecture.family]
    return family.their_names(table)[0].removesuffix(".weight")


def _lora(model: Pretrained, trained: shards.Shards) -> dict[str, np.ndarray]:
    """The LoRA matrices under PEFT's names. Layers that we stack into one share its A, and each takes its rows of B."""
    family = FAMILIES[model.architecture.family]
    tensors: dict[str, np.ndarray] = {}
    for ours in sorted(name.removesuffix("lora_a") for name in trained.names if name.endswith("lora_a")):
        parts_of_b = family.split(ours + "kernel", trained[ours + "lora_b"], model.architecture)
        for key, part in parts_of_b.items():
            theirs = key.removesuffix("weight")
            tensors[f"{theirs}lora_A.weight"] = trained[ours + "lora_a"]
            tensors[f"{theirs}lora_B.weight"] = part
    return tensors


def _trained_ids(trained: shards.Shards, table: str) -> list[int]:
    """The ids of the rows of a frozen table that the run trained."""
    key, _ = checkpoint.row_keys(table)
    return trained[key].tolist() if key in trained.names else []


def _trainable_tokens(model: Pretrained, trained: shards.Shards) -> dict[str, _TokenRows]:
    """The rows that differ from the base's, by the name of their layer. A tied embedding is left out."""
    architecture = model.architecture
    code_ids = list(range(architecture.vocabulary, architecture.vocabulary + architecture.code_rows))

    ids = _trained_ids(trained, "embedding" if architecture.tied else "softmax")
    ids = sorted({*ids, *suppressed.ids(model)})
    tables = {"softmax": _TokenRows(ids, suppressed.softmax(model)[ids])}
    if not architecture.tied:
        ids = _trained_ids(trained, "embedding")
        rows = np.concatenate([model.weights["embedding"][ids], model.weights["code_embedding"]])
        tables["embedding"] = _TokenRows(ids + code_ids, rows)
    if code_ids and architecture.layer_width:
        zeros = np.zeros((len(code_ids), architecture.layers * architecture.layer_width))
        tables["layer_embedding"] = _TokenRows(code_ids, zeros)
    return {_layer_name(model, table): changed for table, changed in tables.items()}


def _whole_tables(model: Pretrained) -> dict[str, np.ndarray]:
    """The tables that the adapter brings whole, by the name of their layer: the embedding, if it is tied.

    Merging would put the codes' embeddings into a tied softmax too, and the model would generate them. PEFT unties the
    two only if the adapter brings one of them whole.
    """
    if not model.architecture.tied:
        return {}
    embedding = np.concatenate([model.weights["embedding"], model.weights["code_embedding"]])
    return {_layer_name(model, "embedding"): embedding}


def _full_key(model: Pretrained, key: str) -> str:
    """The name of a text model's layer or tensor within its base, which may also read images."""
    return nested.whole_key(key, model.architecture.nested_in)


def _target_modules(model: Pretrained, keys: Iterable[str]) -> list[str]:
    """The names of the layers that have LoRA matrices among the tensors `keys`."""
    layers = [_full_key(model, key.removesuffix(".lora_A.weight")) for key in keys if ".lora_A." in key]
    has_vision_tower = _full_key(model, "model.") != "model."
    if has_vision_tower:  # Short names would match its layers too.
        return sorted(layers)
    within_a_block = {re.split(r"\.\d+\.", layer)[1] for layer in layers}
    return sorted(within_a_block)


def _base_of(model: Pretrained) -> tuple[str, str | None]:
    """The hub name or the path of an adapter's base, and its revision. It must be one that transformers opens."""
    base = model.history["base"]
    is_local = Path(base).is_absolute()
    if base == "scratch" or (is_local and not Path(base, "config.json").is_file()):
        raise InputError(
            f"transformers cannot open {base}, the base of this adapter. Pass {flag('format', 'huggingface')}."
        )
    commit = model.history.get("base_commit")
    if is_local:
        return base, commit or None
    repository, _, revision = base.partition("@")
    return repository, commit or revision or None


def write(model: Pretrained, path: Path, precision: str) -> None:
    """Write a model that was tuned with LoRA as a PEFT folder: the adapter, its config, the tokenizer and a card."""
    trained = checkpoint.tensors(adapter.find(model), "weights")
    base, revision = _base_of(model)
    tokens = _trainable_tokens(model, trained)
    whole = _whole_tables(model)

    tensors = _lora(model, trained)
    tensors |= {f"{layer}.weight": table for layer, table in whole.items()}
    tensors |= {layer + peft.TOKEN_ROWS: changed.rows for layer, changed in tokens.items()}
    if "softmax" in model.architecture.biases:
        softmax = _layer_name(model, "softmax")
        tensors[f"{softmax}.token_adapter.base_layer.bias"] = suppressed.bias(model)

    spec = ModelSpec.of(model.history["settings"])
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": locations.shareable(base, Path.cwd()),
        "revision": revision,
        "r": spec.lora_rank,
        "lora_alpha": spec.lora_alpha or spec.lora_rank,
        "fan_in_fan_out": FAMILIES[model.architecture.family].transposes_kernels,
        "target_modules": _target_modules(model, tensors),
        "modules_to_save": [_full_key(model, layer) for layer in whole] or None,
        "trainable_token_indices": {_full_key(model, layer): changed.ids for layer, changed in tokens.items()},
    }
    with files.new_folder(path) as folder:
        shards.save(
            folder / "adapter_model.safetensors",
            {peft.ROOT + _full_key(model, key): tensor.astype(precision) for key, tensor in tensors.items()},
        )
        files.write_json(folder / peft.CONFIG, config)
        base_from_export = locations.shareable(base, path)
        formats.PEFT.write(folder, huggingface.about(model) | {"base": base_from_export})
        suppressed.save_originals(model, folder, precision)
        tokenizer_files.write(model, folder)
        labeller_file.write(model, folder)
        card.write(model, folder, "peft", base_from_export)
