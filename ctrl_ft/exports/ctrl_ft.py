"""Export our own model folder, for another machine."""

import dataclasses
from pathlib import Path

from ctrl_ft.weights import folder, locations
from ctrl_ft.weights.pretrained import Pretrained


def write(model: Pretrained, path: Path, precision: str) -> None:
    """Write a model folder whose history does not reveal the absolute path of its base."""
    history = locations.shareable_history(model.history, path)
    folder.write(dataclasses.replace(model, history=history), path, precision)
