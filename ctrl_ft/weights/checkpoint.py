"""Write and read checkpoints.

A checkpoint holds what training changed, the optimizer's state, and the name and fingerprint of the base model.
"""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.settings.spec import ModelSpec
from ctrl_ft.storage import files, formats
from ctrl_ft.tokenizers.taught import Taught
from ctrl_ft.weights import checksums, labeller_file, locations, shards
from ctrl_ft.weights.pretrained import Pretrained, Reader

Tensors = Iterable[tuple[str, np.ndarray]]

_WITHOUT_OPTIMIZER = "weights-*.safetensors", formats.CHECKPOINT.file
_WITH_OPTIMIZER = *_WITHOUT_OPTIMIZER, "optimizer-*.safetensors"


def path_of(run: Path, step: int) -> Path:
    """The folder of a run's checkpoint at this step."""
    return run / "checkpoints" / f"step-{step:08}"


def steps_in(run: Path) -> list[int]:
    """The steps at which a run has a checkpoint folder, in ascending order."""
    names = (path.name for path in (run / "checkpoints").glob("step-*"))
    return sorted(int(name.removeprefix("step-")) for name in names if re.fullmatch(r"step-\d{8,}", name))


def write_into(folder: Path, weights: Tensors, optimizer: Tensors, state: dict[str, Any]) -> None:
    """Write the files of a checkpoint, with their checksums, into a folder."""
    shards.write(folder, "weights", weights)
    shards.write(folder, "optimizer", optimizer)
    formats.CHECKPOINT.write(folder, state)
    checksums.write(folder, _WITH_OPTIMIZER)


def write(path: Path, weights: Tensors, optimizer: Tensors, state: dict[str, Any]) -> None:
    """Write a checkpoint folder. It appears at `path` only once it is complete."""
    with files.new_folder(path) as folder:
        write_into(folder, weights, optimizer, state)


def is_intact(folder: Path) -> bool:
    """Whether a checkpoint's files match their checksums."""
    return checksums.match(folder, _WITH_OPTIMIZER if has_optimizer(folder) else _WITHOUT_OPTIMIZER)


def has_optimizer(folder: Path) -> bool:
    """Whether a checkpoint holds the optimizer's state. That of a finished run may not."""
    return checksums.lists(folder, "optimizer")


def drop_optimizer(folder: Path) -> None:
    """Delete the optimizer's state from a checkpoint. A kill at any moment leaves the checkpoint intact."""
    checksums.drop(folder, "optimizer")
    for path in folder.glob("optimizer-*.safetensors"):
        path.unlink()


def intact_checkpoints(run: Path) -> Iterator[Path]:
    """Yield a run's undamaged checkpoints, newest first, and warn of each damaged one that is skipped."""
    for step in reversed(steps_in(run)):
        path = path_of(run, step)
        if is_intact(path):
            yield path
        else:
            console.warn(f"{path} is damaged (its checksums do not match), so it is skipped.")


def tensors(folder: Path, stem: str) -> shards.Shards:
    """Open one group of a checkpoint's tensors for reading. `stem` is "weights" or "optimizer"."""
    return shards.Shards(folder.glob(f"{stem}-*.safetensors"))


def row_keys(table: str) -> tuple[str, str]:
    """The names under which a checkpoint stores the trained rows of a frozen table: their ids, and their values."""
    return f"{table}.ids", f"{table}.rows"


def trained_weight(trained: shards.Shards, name: str) -> np.ndarray:
    """Read a weight from a checkpoint, and add back its mean row if that was stored separately.

    An embedding or softmax that was trained in bfloat16 is stored as it was held: with its mean row subtracted.
    """
    centre = f"{name}_centre"
    if centre in trained.names:
        return np.asarray(trained[name] + trained[centre])
    return trained[name]


def with_rows(weight: np.ndarray, name: str, replacements: Mapping[str, np.ndarray]) -> np.ndarray:
    """A copy of the table `name` with its trained rows from `replacements`, or the table itself if there are none."""
    ids, rows = row_keys(name)
    if ids in replacements:
        weight = weight.copy()
        weight[replacements[ids]] = replacements[rows]
    return weight


def _how_to_find_the_base() -> str:
    return f"Pass {flag('base_model')} with the place of the original."


def read(folder: Path, open_base: Callable[[dict[str, Any]], Pretrained]) -> Pretrained:
    """Open the model at a checkpoint: the trained tensors laid over the base, with any LoRA adapters merged in.

    `open_base` opens the base from the checkpoint's history. It is not called until the base is needed.
    """
    state = formats.CHECKPOINT.read(folder)
    history = locations.found_history(state["history"], folder)
    architecture = Architecture.from_json(state["architecture"])

    @functools.cache
    def base() -> Pretrained:
        try:
            return open_base(history)
        except InputError as error:
            raise InputError(
                f"{folder} needs the model that it was tuned from. {error} {_how_to_find_the_base()}"
            ) from None

    @functools.cache
    def frozen() -> Pretrained:
        return base() if architecture.tied else base().with_stored_softmax()

    def open_weights() -> Reader:
        trained = tensors(folder, "weights")
        names = trained.names
        has_every_weight = names >= architecture.shapes().keys()
        if not has_every_weight and frozen().fingerprint != history["base_fingerprint"]:
            raise InputError(
                f"{base().name} has changed since {folder} was tuned from it, or is another. {_how_to_find_the_base()}"
            )

        def read_one(name: str) -> np.ndarray:
            if name in names:
                return trained_weight(trained, name)
            weight = frozen().weights[name]
            layer = name.removesuffix("kernel")
            if layer + "lora_a" in names:
                scale = ModelSpec.of(history["settings"]).lora_scale
                weight = weight + scale * trained[layer + "lora_b"] @ trained[layer + "lora_a"]
            replacements = {key: trained[key] for key in row_keys(name) if key in names}
            return with_rows(weight, name, replacements)

        return read_one

    return Pretrained(
        name=str(folder.resolve()),
        architecture=architecture,
        open_tokenizer=lambda: base().tokenizer,
        open_weights=open_weights,
        stored_codes=Codes.from_json(state["codes"]),
        history=history,
        taught=Taught.from_json(state["taught"]),
        open_labeller=functools.partial(labeller_file.read, folder),  # An exported adapter has one.
    )
