"""Write a folder that stock transformers opens."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ctrl_ft.exports import card, codes, tokenizer_files, unwritten
from ctrl_ft.families import FAMILIES
from ctrl_ft.storage import files, formats
from ctrl_ft.weights import shards
from ctrl_ft.weights.pretrained import Pretrained


def _unties(model: Pretrained) -> bool:
    """A tied softmax would write the codes, unless it has a bias to ban them with."""
    return model.architecture.tied and "softmax" not in model.architecture.biases and bool(unwritten.ids(model))


def _tensors(model: Pretrained, precision: str) -> Iterator[tuple[str, np.ndarray]]:
    architecture, family = model.architecture, FAMILIES[model.architecture.family]
    for name in [*model.weights, *["softmax"] * _unties(model)]:
        if name == "code_embedding":
            continue
        replace = {"softmax": unwritten.softmax, "softmax_bias": unwritten.bias}.get(name)
        tensor = replace(model) if replace else model.weights[name]
        tensor = tensor if name.endswith(".scale") else tensor.astype(precision, copy=False)
        if name == "embedding" and architecture.code_rows:
            tensor = np.concatenate([tensor, model.weights["code_embedding"].astype(precision)])
        if name == "layer_embedding":
            tensor = np.pad(tensor, [(0, architecture.code_rows), (0, 0)])
        for key, part in family.split(name, tensor, architecture).items():
            yield key, family.to_theirs(name, part).astype(precision, copy=False)


def about(model: Pretrained) -> dict[str, Any]:
    """What ctrl-ft needs to open an export again."""
    stored = {"codes": dataclasses.asdict(model.codes), "taught": dataclasses.asdict(model.taught)}
    return {"code_rows": model.architecture.code_rows, **stored}


def _config(model: Pretrained, precision: str) -> dict[str, Any]:
    architecture, tokenizer = model.architecture, model.tokenizer
    return {
        "model_type": architecture.family,
        **FAMILIES[architecture.family].write(
            dataclasses.replace(architecture, vocabulary=architecture.vocabulary + architecture.code_rows)
        ),
        "tie_word_embeddings": architecture.tied and not _unties(model),
        "bos_token_id": next(iter(tokenizer.start), None),
        "eos_token_id": tokenizer_files.end_ids(model),
        "dtype": precision,
        "control_codes": codes.texts(model),
        "ctrl_ft": formats.HUGGING_FACE.stamped(about(model) | {"untied_for": unwritten.ids(model) * _unties(model)}),
    }


def write(model: Pretrained, path: Path, precision: str) -> None:
    with files.new_folder(path) as folder:
        placed = shards.write(folder, "model", _tensors(model, precision))
        if len(names := set(placed.values())) == 1:
            (folder / names.pop()).rename(folder / "model.safetensors")
        else:
            size = sum((folder / name).stat().st_size for name in names)
            files.write_json(
                folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": placed}
            )
        files.write_json(folder / "config.json", _config(model, precision))
        unwritten.save_originals(model, folder, precision)
        tokenizer_files.write(model, folder)
        card.write(model, folder, "transformers")
