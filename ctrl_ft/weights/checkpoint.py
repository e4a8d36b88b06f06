"""A checkpoint: what training changed, the optimizer's state, and the name and fingerprint of the base model."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.settings.spec import ModelSpec
from ctrl_ft.storage import files, formats
from ctrl_ft.tokenizers.taught import Taught
from ctrl_ft.weights import locations, shards, sums
from ctrl_ft.weights.pretrained import Pretrained, Reader

_MOVED = "Pass --base_model with the place of the original."
Tensors = Iterable[tuple[str, np.ndarray]]


def path_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08}"


def steps_in(run: Path) -> list[int]:
    names = (path.name for path in (run / "checkpoints").glob("step-*"))
    return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{8,}", name))


def write(path: Path, weights: Tensors, optimizer: Tensors, state: dict[str, Any]) -> None:
    with files.new_folder(path) as folder:
        shards.write(folder, "weights", weights)
        shards.write(folder, "optimizer", optimizer)
        formats.CHECKPOINT.write(folder, state)
        sums.write(folder, formats.CHECKPOINT.file)


def is_whole(folder: Path) -> bool:
    return sums.match(folder, formats.CHECKPOINT.file)


def whole_ones(run: Path) -> Iterator[Path]:
    """Newest first, warning of each damaged one that is passed over."""
    for step in reversed(steps_in(run)):
        if is_whole(path_of(run, step)):
            yield path_of(run, step)
        else:
            console.warn(f"{path_of(run, step)} is damaged (its checksums do not match), so it is skipped.")


def tensors(folder: Path, stem: str) -> shards.Shards:
    return shards.Shards(folder.glob(f"{stem}-*.safetensors"))


def row_keys(table: str) -> tuple[str, str]:
    """The names of the tensors that replace some rows of a frozen table: their ids, and their values."""
    return f"{table}.ids", f"{table}.rows"


def trained_weight(trained: shards.Shards, name: str) -> np.ndarray:
    """A vocabulary that was trained in bfloat16 is stored as it was held: apart from its mean row."""
    centre = f"{name}_centre"
    return trained[name] + trained[centre] if centre in trained.names else trained[name]


def with_rows(weight: np.ndarray, name: str, replacements: Mapping[str, np.ndarray]) -> np.ndarray:
    ids, rows = row_keys(name)
    if ids in replacements:
        weight = weight.copy()
        weight[replacements[ids]] = replacements[rows]
    return weight


def read(folder: Path, open_base: Callable[[dict[str, Any]], Pretrained]) -> Pretrained:
    """The model at this checkpoint: the trained tensors laid over the base, with any adapters merged in."""
    state = formats.CHECKPOINT.read(folder)
    history, architecture = (
        locations.found_history(state["history"], folder),
        Architecture.from_json(state["architecture"]),
    )

    @functools.cache
    def base() -> Pretrained:
        try:
            return open_base(history)
        except InputError as error:
            raise InputError(f"{folder} needs the model that it was tuned from. {error} {_MOVED}") from None

    @functools.cache
    def frozen() -> Pretrained:
        return base() if architecture.tied else base().with_stored_softmax()

    def open_weights() -> Reader:
        trained = tensors(folder, "weights")
        names = trained.names
        if not names >= architecture.shapes().keys() and frozen().fingerprint != history["base_fingerprint"]:
            raise InputError(f"{base().name} has changed since {folder} was tuned from it, or is another. {_MOVED}")

        def read_one(name: str) -> np.ndarray:
            if name in names:
                return trained_weight(trained, name)
            weight, layer = frozen().weights[name], name.removesuffix("kernel")
            if layer + "lora_a" in names:
                weight = (
                    weight
                    + ModelSpec.of(history["settings"]).lora_scale
                    * trained[layer + "lora_b"]
                    @ trained[layer + "lora_a"]
                )
            return with_rows(weight, name, {key: trained[key] for key in row_keys(name) if key in names})

        return read_one

    about = Codes.from_json(state["codes"]), history, Taught.from_json(state["taught"])
    return Pretrained(str(folder.resolve()), architecture, lambda: base().tokenizer, open_weights, *about)
