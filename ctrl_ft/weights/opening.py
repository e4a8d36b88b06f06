"""Open a model by name, whatever it is: a run, a checkpoint, a folder in any layout, or a name on the hub."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import ScratchSpec
from ctrl_ft.storage import formats
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.weights import checkpoint, folder, huggingface, original, peft, scratch
from ctrl_ft.weights.pretrained import Pretrained

_WORD = r"\w[\w.-]*"
_HUB_NAME = re.compile(rf"{_WORD}(/{_WORD})?(@\S+)?")  # name or owner/name, and perhaps @revision.


def open_base(history: Mapping[str, Any], moved_to: str | None = None) -> Pretrained:
    """Open the model that a tuned one started from, as its history names it, or at `moved_to` if that is given."""
    commit = None if moved_to else history.get("base_commit")
    base = open_model(moved_to or history["base"], ScratchSpec.of(history["settings"]), commit)
    return base.as_fingerprinted(history["base_fingerprint"])


def _open_checkpoint(path: Path, base_model: str | None) -> Pretrained:
    return checkpoint.read(path, functools.partial(open_base, moved_to=base_model))


def _open_run(path: Path, base_model: str | None) -> Pretrained:
    """Open a run's model, or its newest undamaged checkpoint if it has no model yet."""
    if (path / "model").is_dir():
        if not formats.RUN.read(path).get("is_finished", True):
            console.say(f"{path} is not finished, so the model from before it was trained further is used.")
        return folder.read(path / "model")
    latest = next(checkpoint.intact_checkpoints(path), None)
    if latest is None:
        raise InputError(f"{path} has no checkpoint yet. Run its train command again to go on with it.")
    console.say(f"{path} is not finished, so its checkpoint {latest.name} is used.")
    return _open_checkpoint(latest, base_model)


def _open_peft(path: Path, base_model: str | None) -> Pretrained:
    def open_its_base(name: str, revision: str | None) -> Pretrained:
        return open_model(base_model) if base_model else open_model(name, commit=revision)

    return peft.read(path, open_its_base)


def _open_local(path: Path, base_model: str | None) -> Pretrained | None:
    """Open the model at a path, in whichever layout it has. Return None if nothing is there."""
    if formats.RUN.is_in(path):
        return _open_run(path, base_model)
    if formats.MODEL.is_in(path):
        return folder.read(path)
    if formats.CHECKPOINT.is_in(path):
        if not checkpoint.is_intact(path):
            raise InputError(
                f"{path} is damaged: its checksums do not match. Copy it again, or use another checkpoint."
            )
        return _open_checkpoint(path, base_model)
    if (path / peft.CONFIG).is_file():
        return _open_peft(path, base_model)
    if (path / "config.json").is_file():
        return huggingface.read(str(path.resolve()), path)
    if path.suffix in (".bin", ".safetensors") and path.is_file():
        if not (path.parent / "config.json").is_file():
            raise InputError(f"{path} holds only weights. Put the model's config.json and tokenizer files beside it.")
        return huggingface.read(str(path.resolve()), path.parent, weights=path)
    prefix = original.find_prefix(path) if path.name else None
    if prefix:
        return original.read(prefix)
    if path.exists():
        hint = " A SavedModel is for TensorFlow alone: pass the run." if (path / "saved_model.pb").exists() else ""
        raise InputError(f"{path} is not a model: it has no run.json, model.json, config.json or .index file.{hint}")
    return None


def open_model(
    name: str | None, sizes: ScratchSpec | None = None, commit: str | None = None, base_model: str | None = None
) -> Pretrained:
    """Open a model, given a path, a name on the hub, or "scratch". Its weights are not read yet.

    `sizes` shape a model from scratch, and `commit` pins one on the hub. `base_model` takes the place of the base that
    an adapter or a checkpoint names.
    """
    if not name:
        raise InputError(
            f"Pass {flag('model')}: a run folder, a model folder, or a hub name such as {config.DEFAULT_MODEL}."
        )
    if name == config.SCRATCH:
        return scratch.build(sizes or ScratchSpec.of({}))
    path = Path(name).expanduser()
    local = _open_local(path, base_model)
    if local is not None:
        return local
    starts_with_a_folder = len(path.parts) > 1 and Path(path.parts[0]).is_dir()
    if starts_with_a_folder or not _HUB_NAME.fullmatch(name):
        raise InputError(f"The model {name} does not exist. Check the path.")
    from ctrl_ft.weights import hub

    return hub.read(name, commit)


def open_tokenizer(name: str) -> Tokenizer:
    """Open the tokenizer of a model, or of a folder with only a tokenizer's files, which is enough to build records."""
    path = Path(name).expanduser()
    if any((path / file).is_file() for file in ("vocab", "vocab.json", "tokenizer.json")):
        return loading.load(path)
    return open_model(name).tokenizer


def run_folder_of(model: Pretrained) -> Path | None:
    """The run folder that holds a model folder or a checkpoint, or None if it is not in one."""
    return next((path for path in Path(model.name).parents[:2] if formats.RUN.is_in(path)), None)
