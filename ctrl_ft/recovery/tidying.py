"""Remove from a finished run what it no longer needs. With every weight tuned, that is most of its disk space."""

import dataclasses
from collections.abc import Collection

from ctrl_ft.recovery.progress import Progress
from ctrl_ft.recovery.run import Run
from ctrl_ft.storage import files
from ctrl_ft.weights import checkpoint


def keep_only(run: Run, steps: Collection[int]) -> None:
    """Delete a phase's checkpoints but those of these steps, and the optimizer's state in those.

    If the last is deleted, its progress is kept, so that the phase is still known to be over.
    """
    saved = checkpoint.steps_in(run.path)
    if not set(saved) & set(steps):
        return
    if saved[-1] not in steps:
        last = Progress.at(checkpoint.path_of(run.path, saved[-1]))
        files.write_json(run.discarded_progress, dataclasses.asdict(last))
    for step in saved:
        path = checkpoint.path_of(run.path, step)
        if step in steps:
            checkpoint.drop_optimizer(path)
        else:
            files.remove_folder(path)


def furthest(run: Run, progress: Progress) -> Progress:
    """The progress of the furthest step that a phase has taken: this one, or that of a later, deleted checkpoint."""
    if not run.discarded_progress.exists():
        return progress
    discarded = Progress.from_json(files.read_json(run.discarded_progress))
    return discarded if discarded.step > progress.step else progress
