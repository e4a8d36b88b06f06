"""Write a folder that stock transformers opens."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ctrl_ft.exports import card, codes, suppressed, tokenizer_files
from ctrl_ft.families import FAMILIES, base_config
from ctrl_ft.model.architecture import LAYER_EMBEDDING
from ctrl_ft.storage import bands, files, formats
from ctrl_ft.weights import labeller_file, shards
from ctrl_ft.weights.pretrained import Pretrained


def _unties(model: Pretrained) -> bool:
    """Whether the export needs a softmax of its own, though the model's is tied to the embedding.

    A tied softmax would generate the codes, unless it has a bias to ban them with.
    """
    return model.architecture.tied and "softmax" not in model.architecture.biases and bool(suppressed.ids(model))


def _with_code_rows(model: Pretrained, name: str, precision: str) -> np.ndarray:
    """Read one of our weights for export. A table with a row for each token gets rows for the codes too."""
    if name == "softmax":
        tensor = suppressed.softmax(model)
    elif name == "softmax_bias":
        tensor = suppressed.bias(model)
    else:
        tensor = model.weights[name]
    if not name.endswith(".scale"):  # Some families store a scale less one, which must be subtracted before rounding.
        tensor = tensor.astype(precision, copy=False)
    code_rows = model.architecture.code_rows
    if name == "embedding" and code_rows:
        return np.concatenate([tensor, model.weights["code_embedding"].astype(precision)])
    if name == LAYER_EMBEDDING:
        return bands.resized(tensor, len(tensor) + code_rows)
    return tensor


def _tensors(model: Pretrained, precision: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield every tensor of the export, under transformers' name for it."""
    architecture = model.architecture
    family = FAMILIES[architecture.family]
    names = [name for name in model.weights if name != "code_embedding"]
    if _unties(model):
        names.append("softmax")
    for name in names:
        tensor = _with_code_rows(model, name, precision)
        for key, part in family.split(name, tensor, architecture).items():
            yield key, family.to_theirs(name, part).astype(precision, copy=False)


def about(model: Pretrained) -> dict[str, Any]:
    """The metadata that ctrl-ft needs to open an export again, and that transformers has no place for."""
    return {
        "code_rows": model.architecture.code_rows,
        "codes": dataclasses.asdict(model.codes),
        "taught": dataclasses.asdict(model.taught),
    }


def _config(model: Pretrained, precision: str) -> dict[str, Any]:
    """The contents of config.json."""
    architecture = model.architecture
    exported = dataclasses.replace(
        architecture,
        vocabulary=architecture.vocabulary + architecture.code_rows,
        tied=architecture.tied and not _unties(model),
    )
    untied_for = suppressed.ids(model) if _unties(model) else []
    written = {
        "model_type": architecture.family,
        **FAMILIES[architecture.family].write(exported),
        "bos_token_id": next(iter(model.tokenizer.start), None),
        "eos_token_id": tokenizer_files.end_ids(model),
        "dtype": precision,
        "control_codes": codes.texts(model),
        "ctrl_ft": formats.HUGGING_FACE.stamped(about(model) | {"untied_for": untied_for}),
    }
    return base_config.under(written, architecture.base_config)


def _write_weights(model: Pretrained, folder: Path, precision: str) -> None:
    """Write model.safetensors, or for a larger model its shards and their index."""
    shard_of = shards.write(folder, "model", _tensors(model, precision))
    paths = [folder / name for name in set(shard_of.values())]
    if len(paths) == 1:
        paths[0].rename(folder / "model.safetensors")
        return
    size = sum(path.stat().st_size for path in paths)
    index = {"metadata": {"total_size": size}, "weight_map": shard_of}
    files.write_json(folder / "model.safetensors.index.json", index)


def write(model: Pretrained, path: Path, precision: str) -> None:
    """Write a model for transformers: its weights, config, tokenizer and card, with the codes as special tokens."""
    with files.new_folder(path) as folder:
        _write_weights(model, folder, precision)
        files.write_json(folder / "config.json", _config(model, precision))
        suppressed.save_originals(model, folder, precision)
        tokenizer_files.write(model, folder)
        labeller_file.write(model, folder)
        card.write(model, folder, "transformers")
