"""Write a LoRA adapter that stock PEFT lays over the base model. The codes are its "trainable tokens"."""

import functools
import re
from pathlib import Path

import numpy as np

from ctrl_ft.exports import adapter, card, huggingface, tokenizer_files, unwritten
from ctrl_ft.families import FAMILIES, nested
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings.spec import ModelSpec
from ctrl_ft.storage import files, formats
from ctrl_ft.weights import checkpoint, locations, peft, shards
from ctrl_ft.weights.pretrained import Pretrained


def _lora(model: Pretrained, trained: shards.Shards) -> dict[str, np.ndarray]:
    """Layers that we stack share their A, and each takes its rows of B."""
    tensors: dict[str, np.ndarray] = {}
    for ours in sorted(name.removesuffix("lora_a") for name in trained.names if name.endswith("lora_a")):
        family = FAMILIES[model.architecture.family]
        for key, b in family.split(ours + "kernel", trained[ours + "lora_b"], model.architecture).items():
            layer = key.removesuffix("weight")
            tensors |= {f"{layer}lora_A.weight": trained[ours + "lora_a"], f"{layer}lora_B.weight": b}
    return tensors


def _token_rows(model: Pretrained, trained: shards.Shards, name: str) -> tuple[list[int], np.ndarray]:
    """For the embedding or the softmax, the ids whose rows differ from the base's, and those rows."""
    architecture, stored = model.architecture, "embedding" if model.architecture.tied else name
    ids, _ = checkpoint.row_keys(stored)
    moved = trained[ids].tolist() if ids in trained.names else []
    if name == "softmax":
        changed = sorted({*moved, *unwritten.ids(model)})
        return changed, unwritten.softmax(model)[changed]
    new = list(range(architecture.vocabulary, architecture.vocabulary + architecture.code_rows))
    return moved + new, np.concatenate([model.weights[name][moved], model.weights["code_embedding"]])


def write(model: Pretrained, path: Path, precision: str) -> None:
    trained, history = checkpoint.tensors(adapter.find(model), "weights"), model.history
    base, family = history["base"], FAMILIES[model.architecture.family]
    if base == "scratch" or (Path(base).is_absolute() and not Path(base, "config.json").is_file()):
        raise InputError(f"transformers cannot open {base}, the base of this adapter. Pass --format huggingface.")
    repository, _, revision = (base, "", "") if Path(base).is_absolute() else base.partition("@")
    embedding, softmax = (family.their_names(name)[0].removesuffix(".weight") for name in ("embedding", "softmax"))
    tokens, whole = {softmax: _token_rows(model, trained, "softmax")}, {}
    if model.architecture.tied:
        # Merging would put the codes' embeddings into the softmax too, and the model would write them.
        # PEFT unties the two only if the adapter brings one of them whole.
        whole[embedding] = np.concatenate([model.weights["embedding"], model.weights["code_embedding"]])
    else:
        tokens[embedding] = _token_rows(model, trained, "embedding")
    if rows := model.architecture.code_rows * bool(every := model.architecture.layers * model.architecture.layer_width):
        new = range(model.architecture.vocabulary, model.architecture.vocabulary + rows)
        tokens[family.their_names("layer_embedding")[0].removesuffix(".weight")] = list(new), np.zeros((rows, every))
    tensors = _lora(model, trained) | {f"{layer}.weight": table for layer, table in whole.items()}
    tensors |= {layer + peft.TOKEN_ROWS: rows for layer, (_, rows) in tokens.items()}
    if "softmax" in model.architecture.biases:
        tensors[f"{softmax}.token_adapter.base_layer.bias"] = unwritten.bias(model)
    spec = ModelSpec.of(history["settings"])
    named = functools.partial(nested.whole_key, nested_in=model.architecture.nested_in)
    targets = sorted(named(key.removesuffix(".lora_A.weight")) for key in tensors if ".lora_A." in key)
    if named("model.") == "model.":  # With no vision tower to leave out, the short names will do.
        targets = sorted({re.split(r"\.\d+\.", key)[1] for key in targets})
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": locations.shareable(repository, Path.cwd()),
        "revision": history.get("base_commit") or revision or None,
        "r": spec.lora_rank,
        "lora_alpha": spec.lora_alpha or spec.lora_rank,
        "fan_in_fan_out": family.transposes_kernels,
        "target_modules": targets,
        "modules_to_save": list(map(named, whole)) or None,
        "trainable_token_indices": {named(layer): ids for layer, (ids, _) in tokens.items()},
    }
    with files.new_folder(path) as folder:
        shards.save(
            folder / "adapter_model.safetensors",
            {peft.ROOT + named(k): t.astype(precision) for k, t in tensors.items()},
        )
        files.write_json(folder / peft.CONFIG, settings)
        formats.PEFT.write(folder, huggingface.about(model) | {"base": locations.shareable(repository, path)})
        unwritten.save_originals(model, folder, precision)
        tokenizer_files.write(model, folder)
        card.write(model, folder, "peft", locations.shareable(repository, path))
