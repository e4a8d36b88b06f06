"""The labeller's file, which travels with a model's weights. `labelling/storing.py` says what is in it."""

from pathlib import Path

from ctrl_ft.storage import formats
from ctrl_ft.weights.pretrained import Pretrained


def read(folder: Path) -> bytes | None:
    """The content of the labeller's file in a folder, or None if it has none."""
    return (folder / formats.LABELLER.file).read_bytes() if formats.LABELLER.is_in(folder) else None


def write(model: Pretrained, folder: Path) -> None:
    """Write the labeller that a model carries, if any, into a folder."""
    content = model.open_labeller()
    if content:
        (folder / formats.LABELLER.file).write_bytes(content)
