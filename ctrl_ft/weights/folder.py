"""Our model folder: architecture, codes, tokenizer and weights, with nothing that ties it to a machine."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

from ctrl_ft.control.codes import Codes
from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.storage import files, formats
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.taught import Taught
from ctrl_ft.weights import locations, shards, sums
from ctrl_ft.weights.pretrained import Pretrained, Reader


def describe(model: Pretrained) -> dict[str, Any]:
    return {
        "architecture": dataclasses.asdict(model.architecture),
        "codes": dataclasses.asdict(model.codes),
        "taught": dataclasses.asdict(model.taught),
        "history": model.history,
    }


def write(model: Pretrained, path: Path, precision: str = "float32") -> None:
    with files.new_folder(path) as folder:
        tensors = ((name, model.weights[name].astype(precision, copy=False)) for name in model.weights)
        shards.write(folder, "weights", tensors)
        sums.write(folder)
        model.tokenizer.save(folder)
        formats.MODEL.write(folder, describe(model))


def read(folder: Path) -> Pretrained:
    stored = formats.MODEL.read(folder)
    architecture = Architecture.from_json(stored["architecture"])

    def open_weights() -> Reader:
        tensors = shards.Shards(folder.glob("weights-*.safetensors"))
        if missing := architecture.shapes().keys() - tensors.names:
            raise InputError(f"{folder} lacks the weights file that holds {min(missing)}. Copy the whole folder again.")
        # Version 1 has no checksums. What a crash leaves of a file is zeros, and no norm's scale is all zeros.
        scales = (tensors[name] for name in tensors.names if name.endswith("scale"))
        if not (sums.match(folder) if (folder / sums.FILE).exists() else all(scale.any() for scale in scales)):
            raise InputError(
                f"The weights in {folder} are damaged. Copy them again, or run their train command, which makes "
                f"them anew from a checkpoint. If you changed them on purpose, delete {sums.FILE}."
            )
        return tensors.__getitem__

    open_tokenizer = functools.partial(loading.load, folder)
    about = (
        Codes.from_json(stored["codes"]),
        locations.found_history(stored["history"], folder),
        Taught.from_json(stored["taught"]),
    )
    return Pretrained(str(folder.resolve()), architecture, open_tokenizer, open_weights, *about)
