"""What a report calls a model. A report gets passed on, so it shows no more of a local path than it must."""

from collections.abc import Sequence
from pathlib import Path

# A run's model or checkpoint is named with its run.
_PARTS_BY_FOLDER = {"model": 2, "step": 3}


def _parts(model: str) -> tuple[tuple[str, ...], int]:
    """The parts of a model's path, and how many of the last ones name it. A name on the hub is one part."""
    path = Path(model).expanduser()
    if not path.is_absolute() and not path.exists():
        return (model,), 1
    path = path.resolve()
    return path.parts[1:], _PARTS_BY_FOLDER.get(path.name.partition("-")[0], 1)


def distinct_names(models: Sequence[str]) -> list[str]:
    """For each model, the shortest end of its path that no other has. One that is given twice is numbered."""
    paths = list(map(_parts, models))
    names = []
    for index, (parts, count) in enumerate(paths):
        others = [other for other, _ in paths if other != parts]
        while count < len(parts) and any(other[-count:] == parts[-count:] for other in others):
            count += 1
        repeat = sum(other == parts for other, _ in paths[: index + 1])
        name = "/".join(parts[-count:])
        names.append(f"{name} ({repeat})" if repeat > 1 else name)
    return names


def short_name(model: str) -> str:
    return distinct_names([model])[0]
