"""Our own model folder, for another machine."""

import dataclasses
from pathlib import Path

from ctrl_ft.weights import folder, locations
from ctrl_ft.weights.pretrained import Pretrained


def write(model: Pretrained, path: Path, precision: str) -> None:
    folder.write(dataclasses.replace(model, history=locations.shareable_history(model.history, path)), path, precision)
