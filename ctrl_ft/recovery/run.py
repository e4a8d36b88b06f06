"""The run folder: its lock, its settings, its metrics, and which of its checkpoints are kept."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.storage import files, formats
from ctrl_ft.weights import checkpoint, folder


def require_run_or_unused(path: Path) -> None:
    """Raise unless `path` is a run folder, or is free to become one."""
    if not formats.RUN.is_in(path):
        files.require_unused(path)


class Run:
    """The folder of a run, or of one of its later phases. It need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.records = path / "records"
        self.replay = path / "replay"
        self.metrics = path / "metrics.jsonl"
        self.discarded_progress = path / "discarded_progress.json"  # Of the last step, once its checkpoint is deleted.
        self.rewriting = path / "rewriting"
        self.distilling = path / "distilling"
        self.model = path / "model"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the run's lock, and create its folder if it is new.

        If a new run's input then turns out to be wrong, nothing is left behind.
        """
        is_new = not formats.RUN.is_in(self.path)
        existed = self.path.exists()
        if is_new:
            with files.new_folder(self.path) as new:
                formats.RUN.write(new, {})
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"Another process is training {self.path}. Stop it, or choose another {flag('output')}."
            ) from None
        try:
            files.remove_partials(self.path)
            files.remove_partials(self.path / "checkpoints")
            yield
        except InputError:
            if is_new and not self.has_progress:
                self._undo(existed)
            raise
        finally:
            lock.release()

    def _undo(self, existed: bool) -> None:
        """Remove what a new run has made. A folder that `existed` stays: it may be a mount point, or a shell's."""
        for name in ("records", "replay", "rewriting", "distilling", "tensorboard"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        with contextlib.suppress(OSError):
            for name in (formats.RUN.file, self.metrics.name, ".lock"):
                (self.path / name).unlink(missing_ok=True)
            if not existed:
                self.path.rmdir()

    def drop_unfinished_blank_filling(self) -> None:
        """Migrate a run that stopped while it learned to rewrite by filling blanks. It keeps its tuning."""
        for blanks in list(self.rewriting.glob("*/blanks")):
            files.remove_folder(blanks.parent)

    @property
    def has_progress(self) -> bool:
        """Whether the folder holds a finished model, or a checkpoint of any phase."""
        if self.model.exists():
            return True
        phases = "", "rewriting/*/*/", "distilling/*/"
        return any(any(self.path.glob(f"{phase}checkpoints/step-*")) for phase in phases)

    @property
    def is_under_way(self) -> bool:
        """Whether this is a run folder with a checkpoint or a finished model."""
        return formats.RUN.is_in(self.path) and self.has_progress

    @property
    def recipe(self) -> Recipe | None:
        """The stored recipe of a run under way. A new run has none."""
        stored = self.read()["recipe"] if self.is_under_way else None
        return Recipe.from_json(stored) if stored else None

    @property
    def latest(self) -> Path | None:
        """The newest checkpoint that is not damaged, if there is one."""
        return next(checkpoint.intact_checkpoints(self.path), None)

    def read(self) -> dict[str, Any]:
        """The content of run.json."""
        return formats.RUN.read(self.path)

    def write(self, description: dict[str, Any]) -> None:
        """Replace the content of run.json."""
        formats.RUN.write(self.path, description)

    def log(self, line: Mapping[str, Any]) -> None:
        """Append a line to metrics.jsonl."""
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def sync_metrics(self) -> None:
        """Flush the metrics to disk, so that the next checkpoint is not ahead of them after a power cut."""
        with self.metrics.open("ab") as file:
            os.fsync(file.fileno())

    def read_metrics(self) -> list[dict[str, Any]]:
        if not self.metrics.exists():
            return []
        lines = []
        for line in self.metrics.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # A kill can cut the last line short.
                lines.append(json.loads(line))
        return lines

    def rewind(self, step: int) -> None:
        """Forget the metrics after `step`, and set aside the checkpoints after it, which were found damaged."""
        self.discarded_progress.unlink(missing_ok=True)
        kept = [line for line in self.read_metrics() if line["step"] <= step]
        files.write_text(self.metrics, "".join(json.dumps(line) + "\n" for line in kept))
        for saved_step in checkpoint.steps_in(self.path):
            if saved_step > step:
                _set_aside(checkpoint.path_of(self.path, saved_step), "damaged")

    def model_history(self) -> Mapping[str, Any]:
        """How the finished model was tuned. It is empty if there is none."""
        return folder.read(self.model).history if self.model.exists() else {}

    def set_damaged_model_aside(self) -> None:
        """Rename a damaged model, so that it is made again from a checkpoint. Raises if there is no checkpoint."""
        if not self.model.exists():
            return
        try:
            for _ in folder.read(self.model).weights.values():
                pass  # Reading a damaged weight raises.
        except InputError:
            if not self.latest:
                raise
            console.warn(f"{self.model} is damaged, so it is set aside and made again from a checkpoint.")
            _set_aside(self.model, "damaged")

    def set_model_aside(self) -> None:
        """Rename the finished model, if there is one, to `model-step-N`, to make way for a newer one."""
        if history := self.model_history():
            _set_aside(self.model, f"step-{history['steps']}")

    def discard_checkpoints(self) -> None:
        for step in checkpoint.steps_in(self.path):
            files.remove_folder(checkpoint.path_of(self.path, step))

    def prune(self, keep: int, best: int | None) -> None:
        """Delete all checkpoints but the newest `keep` and that of step `best`."""
        for step in checkpoint.steps_in(self.path)[:-keep]:
            if step != best:
                files.remove_folder(checkpoint.path_of(self.path, step))


def _set_aside(path: Path, label: str) -> None:
    """Rename `path` to `NAME-label`, with a number after that if the name is taken."""
    target = path.with_name(f"{path.name}-{label}")
    number = 1
    while target.exists():
        number += 1
        target = path.with_name(f"{path.name}-{label}-{number}")
    path.rename(target)
