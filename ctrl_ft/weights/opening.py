"""Tell what a `--model` value is, and open it."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import ScratchSpec
from ctrl_ft.storage import formats
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.weights import checkpoint, folder, huggingface, original, peft, scratch
from ctrl_ft.weights.pretrained import Pretrained

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\S+)?")


def open_base(history: Mapping[str, Any], moved_to: str | None = None) -> Pretrained:
    """The model that a tuned one started from."""
    commit = None if moved_to else history.get("base_commit")
    base = open_model(moved_to or history["base"], ScratchSpec.of(history["settings"]), commit)
    return base.as_fingerprinted(history["base_fingerprint"])


def open_model(
    name: str | None, sizes: ScratchSpec | None = None, commit: str | None = None, base_model: str | None = None
) -> Pretrained:
    """`sizes` shape a model from scratch, `commit` pins one on the hub, and `base_model` lies under an adapter."""
    if not name:
        raise InputError(f"Pass --model: a run folder, a model folder, or a hub name such as {config.DEFAULT_MODEL}.")
    path = Path(name).expanduser()
    if name == config.SCRATCH:
        return scratch.build(sizes or ScratchSpec.of({}))
    its_base = functools.partial(open_base, moved_to=base_model)
    if formats.RUN.is_in(path):
        if (path / "model").is_dir():
            if not formats.RUN.read(path).get("is_finished", True):
                console.say(f"{path} is not finished, so the model from before it was trained further is used.")
            return folder.read(path / "model")
        for latest in checkpoint.whole_ones(path):
            console.say(f"{path} is not finished, so its checkpoint {latest.name} is used.")
            return checkpoint.read(latest, its_base)
        raise InputError(f"{path} has no checkpoint yet. Run its train command again to go on with it.")
    if formats.MODEL.is_in(path):
        return folder.read(path)
    if formats.CHECKPOINT.is_in(path):
        if not checkpoint.is_whole(path):
            raise InputError(
                f"{path} is damaged: its checksums do not match. Copy it again, or use another checkpoint."
            )
        return checkpoint.read(path, its_base)
    if (path / peft.CONFIG).is_file():
        return peft.read(
            path, lambda base, revision: open_model(base_model or base, None, None if base_model else revision)
        )
    if (path / "config.json").is_file():
        return huggingface.read(str(path.resolve()), path)
    if path.suffix in (".bin", ".safetensors") and path.is_file():
        if not (path.parent / "config.json").is_file():
            raise InputError(f"{path} holds only weights. Put the model's config.json and tokenizer files beside it.")
        return huggingface.read(str(path.resolve()), path.parent, weights=path)
    if path.name and (prefix := original.find_prefix(path)):
        return original.read(prefix)
    if path.exists():
        hint = " A SavedModel is for TensorFlow alone: pass the run." if (path / "saved_model.pb").exists() else ""
        raise InputError(f"{path} is not a model: it has no run.json, model.json, config.json or .index file.{hint}")
    if not _HUB_NAME.fullmatch(name) or (len(path.parts) > 1 and Path(path.parts[0]).is_dir()):
        raise InputError(f"The model {name} does not exist. Check the path.")
    from ctrl_ft.weights import hub

    return hub.read(name, commit)


def open_tokenizer(name: str) -> Tokenizer:
    """Building records needs no more than a folder with the tokenizer's files."""
    path = Path(name).expanduser()
    if any((path / file).is_file() for file in ("vocab", "vocab.json", "tokenizer.json")):
        return loading.load(path)
    return open_model(name).tokenizer


def run_folder_of(model: Pretrained) -> Path | None:
    """The run that a model folder or a checkpoint lies in."""
    return next((path for path in Path(model.name).parents[:2] if formats.RUN.is_in(path)), None)
