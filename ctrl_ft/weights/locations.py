"""Name a local base model in an export without its absolute path, which would tell who made it, and where."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def shareable(name: str, start: Path) -> str:
    """A model's name in a form that is safe to publish from the folder `start`. A hub name is unchanged.

    An absolute path becomes relative to `start`, or to `~` if only the model is in the home folder. If the two share
    no folder but the root, only its last part is kept, since a relative path would spell all of it out.
    """
    path = Path(name)
    if not path.is_absolute():
        return name
    start = start.resolve()
    home = Path.home().resolve()
    if path.is_relative_to(home) and not start.is_relative_to(home):
        return f"~/{path.relative_to(home).as_posix()}"
    below_root = [folder for folder in (start, *start.parents) if folder != folder.parent]
    shares_a_folder = any(path.is_relative_to(folder) for folder in below_root)
    relative = Path(os.path.relpath(path, start)).as_posix() if shares_a_folder else path.name
    return relative if relative.startswith("../") else f"./{relative}"


def found(name: str, start: Path) -> str:
    """Make a model's name absolute if it is a path relative to `start` or to `~`. This undoes `shareable`."""
    if not name.startswith(("./", "../", "~/")):
        return name
    path = start.resolve() / Path(name).expanduser()
    return str(path.resolve())


def shareable_history(history: Mapping[str, Any], start: Path) -> dict[str, Any]:
    """A copy of a model's history in which the base's path is safe to publish from the folder `start`."""
    return {**history, "base": shareable(history["base"], start)} if history else {}


def found_history(history: Mapping[str, Any], start: Path) -> dict[str, Any]:
    """A copy of a history that was stored in the folder `start`, in which the base's path is absolute again."""
    return {**history, "base": found(history["base"], start)} if history else {}
