"""Write and read our model folder: architecture, codes, tokenizer and weights, with nothing tied to one machine."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from ctrl_ft.control.codes import Codes
from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import LAYER_EMBEDDING, Architecture
from ctrl_ft.storage import files, formats
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.taught import Taught
from ctrl_ft.weights import checksums, labeller_file, locations, shards
from ctrl_ft.weights.pretrained import Pretrained, Reader


def describe(model: Pretrained) -> dict[str, Any]:
    """A model's metadata as model folders and checkpoints store it in JSON: all but its weights and tokenizer."""
    return {
        "architecture": dataclasses.asdict(model.architecture),
        "codes": dataclasses.asdict(model.codes),
        "taught": dataclasses.asdict(model.taught),
        "history": model.history,
    }


def write(model: Pretrained, path: Path, precision: str = "float32") -> None:
    """Write a model as a model folder. It appears at `path` only once it is complete."""
    with files.new_folder(path) as folder:
        tensors = ((name, model.weights[name].astype(precision, copy=False)) for name in model.weights)
        shards.write(folder, "weights", tensors)
        checksums.write(folder)
        model.tokenizer.save(folder)
        labeller_file.write(model, folder)
        formats.MODEL.write(folder, describe(model))


def _is_intact(folder: Path, tensors: shards.Shards) -> bool:
    """Whether a model folder's weights match their checksums or, where it has none, show no sign of a crash."""
    if (folder / checksums.FILE).exists():
        return checksums.match(folder)
    # Version 1 has no checksums. What a crash leaves of a file is zeros, and no norm's scale is all zeros.
    return all(tensors[name].any() for name in tensors.names if name.endswith("scale"))


def read(folder: Path) -> Pretrained:
    """Open a model folder. Its weights are checked for damage when they are first needed."""
    stored = formats.MODEL.read(folder)
    architecture = Architecture.from_json(stored["architecture"])

    def open_weights() -> Reader:
        tensors = shards.Shards(folder.glob("weights-*.safetensors"))
        missing = architecture.shapes().keys() - tensors.names
        if missing:
            raise InputError(f"{folder} lacks the weights file that holds {min(missing)}. Copy the whole folder again.")
        if not _is_intact(folder, tensors):
            raise InputError(
                f"The weights in {folder} are damaged. Copy them again, or run their train command, which makes "
                f"them anew from a checkpoint. If you changed them on purpose, delete {checksums.FILE}."
            )
        return lambda name: tensors.lazily(name) if name == LAYER_EMBEDDING else tensors[name]

    return Pretrained(
        name=str(folder.resolve()),
        architecture=architecture,
        open_tokenizer=functools.partial(loading.load, folder),
        open_weights=open_weights,
        stored_codes=Codes.from_json(stored["codes"]),
        history=locations.found_history(stored["history"], folder),
        taught=Taught.from_json(stored["taught"]),
        open_labeller=functools.partial(labeller_file.read, folder),
    )
