"""How an export names a base model that is a local folder. An absolute path would tell who made it, and where."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any


def shareable(name: str, start: Path) -> str:
    """A hub name as it is. A path as seen from the folder `start`, or only its last part if that would spell it out."""
    path, start, home = Path(name), start.resolve(), Path.home().resolve()
    if not path.is_absolute():
        return name
    shared = next((folder for folder in (start, *start.parents) if path.is_relative_to(folder)), None)
    if path.is_relative_to(home) and not start.is_relative_to(home):
        return f"~/{path.relative_to(home).as_posix()}"
    relative = Path(os.path.relpath(path, start)).as_posix() if shared and shared != shared.parent else path.name
    return relative if relative.startswith("../") else f"./{relative}"


def found(name: str, start: Path) -> str:
    """The inverse of `shareable`."""
    is_relative = name.startswith(("./", "../", "~/"))
    return str((start.resolve() / Path(name).expanduser()).resolve()) if is_relative else name


def shareable_history(history: Mapping[str, Any], start: Path) -> dict[str, Any]:
    return {**history, "base": shareable(history["base"], start)} if history else {}


def found_history(history: Mapping[str, Any], start: Path) -> dict[str, Any]:
    return {**history, "base": found(history["base"], start)} if history else {}
