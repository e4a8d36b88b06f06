"""The run folder: its lock, its settings, its metrics, and which of its checkpoints are kept."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.storage import files, formats
from ctrl_ft.weights import checkpoint, folder


def require_run_or_unused(path: Path) -> None:
    if not formats.RUN.is_in(path):
        files.require_unused(path)


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.records, self.model, self.metrics = path / "records", path / "model", path / "metrics.jsonl"
        self.replay, self.rewriting, self.distilling = path / "replay", path / "rewriting", path / "distilling"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the run if it is new. If its input then turns out to be wrong, leave nothing behind."""
        is_new, existed = not formats.RUN.is_in(self.path), self.path.exists()
        if is_new:
            with files.new_folder(self.path) as new:
                formats.RUN.write(new, {})
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(f"Another process is training {self.path}. Stop it, or choose another --output.") from None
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
        """A folder that was there stays, since it may be a mount point or a shell's."""
        for name in ("records", "replay", "rewriting", "distilling", "tensorboard"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        with contextlib.suppress(OSError):
            for name in (formats.RUN.file, self.metrics.name, ".lock"):
                (self.path / name).unlink(missing_ok=True)
            if not existed:
                self.path.rmdir()

    @property
    def has_progress(self) -> bool:
        phases = "", "rewriting/*/*/", "distilling/*/"
        return self.model.exists() or any(any(self.path.glob(f"{phase}checkpoints/step-*")) for phase in phases)

    @property
    def is_under_way(self) -> bool:
        """Or finished."""
        return formats.RUN.is_in(self.path) and self.has_progress

    @property
    def recipe(self) -> Recipe | None:
        return Recipe.from_json(stored) if self.is_under_way and (stored := self.read()["recipe"]) else None

    @property
    def latest(self) -> Path | None:
        """The checkpoint to go on from."""
        return next(checkpoint.whole_ones(self.path), None)

    def read(self) -> dict[str, Any]:
        return formats.RUN.read(self.path)

    def write(self, description: dict[str, Any]) -> None:
        formats.RUN.write(self.path, description)

    def log(self, line: Mapping[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")

    def sync_metrics(self) -> None:
        """Before a checkpoint, so that it is never ahead of the metrics after a power cut."""
        with self.metrics.open("ab") as file:
            os.fsync(file.fileno())

    def read_metrics(self) -> list[dict[str, Any]]:
        lines = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(ValueError):  # A kill can cut the last line short.
                lines.append(json.loads(line))
        return lines

    def rewind(self, step: int) -> None:
        """Forget the metrics after `step`, and set aside the checkpoints after it, which were found damaged."""
        files.write_text(self.metrics, "".join(json.dumps(m) + "\n" for m in self.read_metrics() if m["step"] <= step))
        for later in (checkpoint.path_of(self.path, n) for n in checkpoint.steps_in(self.path) if n > step):
            _set_aside(later, "damaged")

    def model_history(self) -> Mapping[str, Any]:
        """How the finished model was tuned. It is empty if there is none."""
        return folder.read(self.model).history if self.model.exists() else {}

    def set_damaged_model_aside(self) -> None:
        """If a checkpoint can make it anew."""
        if not self.model.exists():
            return
        try:
            for _ in folder.read(self.model).weights.values():
                pass
        except InputError:
            if not self.latest:
                raise
            console.warn(f"{self.model} is damaged, so it is set aside and made again from a checkpoint.")
            _set_aside(self.model, "damaged")

    def set_model_aside(self) -> None:
        if history := self.model_history():
            _set_aside(self.model, f"step-{history['steps']}")

    def discard_checkpoints(self) -> None:
        for step in checkpoint.steps_in(self.path):
            files.remove_folder(checkpoint.path_of(self.path, step))

    def prune(self, keep: int, best: int | None) -> None:
        for step in checkpoint.steps_in(self.path)[:-keep]:
            if step != best:
                files.remove_folder(checkpoint.path_of(self.path, step))


def _set_aside(path: Path, label: str) -> None:
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    names = (path.with_name(f"{path.name}-{label}{suffix}") for suffix in suffixes)
    path.rename(next(name for name in names if not name.exists()))
