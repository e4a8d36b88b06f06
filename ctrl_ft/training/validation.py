"""The loss on held-out text: that of the run's own codes, and that of the codes which its base model had."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ctrl_ft.data.windows.packing import Windows
from ctrl_ft.data.windows.window import Batch
from ctrl_ft.messages import console
from ctrl_ft.recovery import lineage
from ctrl_ft.recovery.progress import Progress
from ctrl_ft.training.phase import Validator
from ctrl_ft.training.prepare import Prepared
from ctrl_ft.training.step import Step

_TOKENS = 4096  # Over all codes, but each gets at least one window.
_FADED = 0.03  # The share by which a loss may rise without a word.


class HeldOutLoss(Validator):
    def __init__(self, prepared: Prepared, windows: Windows, step: Step) -> None:
        self._prepared, self._step = prepared, step
        records, earlier = prepared.records, prepared.earlier_codes
        self._own = self._rows({name: windows for name in records.codes if name not in earlier})
        found = lineage.trace(prepared.base).by_code if earlier and not records.replayed else {}
        of_records = {held: prepared.windows(held, windows.codes) for held in set(found.values())}
        of_earlier = {name: of_records[found[name]] for name in earlier if name in found}
        self._earlier = self._rows(of_earlier | dict.fromkeys(sorted(records.replayed & records.codes.keys()), windows))

    def _rows(self, windows: Mapping[str, Windows]) -> list[tuple[str, Batch]]:
        """All of the held-out text is used if the user chose it."""
        most = max(1, _TOKENS // self._prepared.resolved.data.sequence_len // max(1, len(windows)))
        return [
            (name, packed.row)
            for name, source in windows.items()
            for packed in source.held_out(name, None if source.records.manifest.get("validates_whole") else most)
            if packed.row.weights.any()
        ]

    def _losses(self, rows: Sequence[tuple[str, Batch]]) -> dict[str, float]:
        if not rows:
            return {}
        with console.waiting("Validating"):
            losses = self._step.validate([row for _, row in rows])
        sums: dict[str, np.ndarray] = {}
        for (name, row), loss in zip(rows, losses, strict=True):
            sums[name] = sums.get(name, 0) + np.array([loss, row.weights.sum()], np.float64)
        return {name: float(loss / tokens) for name, (loss, tokens) in sums.items()}

    def begin(self, progress: Progress) -> None:
        if not progress.step:
            progress.earlier_codes = self._losses(self._earlier)

    def validate(self, progress: Progress) -> dict[str, Any]:
        if not (by_code := self._losses(self._own)):
            return {}
        loss = sum(by_code.values()) / len(by_code)
        each = console.listing([f"{name} {value:.3f}" for name, value in by_code.items()], 8)
        console.say(f"Step {progress.step}: validation loss {loss:.3f} ({each})")
        progress.validation = {name: value for name, value in by_code.items() if math.isfinite(value)}
        progress.count_validation(loss)
        if progress.overfits(loss) and progress.best_step is not None:
            advice = (
                "That step is kept."
                if self._prepared.resolved.keeps_best
                else "To end with that step, add --keep_best to this command."
            )
            console.warn(
                f"The model is overfitting: validation loss was {progress.best_loss:.3f} at step {progress.best_step}. "
                + advice
            )
        metrics = {"validation_loss": loss, "validation_loss_by_code": by_code}
        if earlier := self._losses(self._earlier):
            metrics["earlier_loss_by_code"] = earlier
        if earlier and (progress.step == self._prepared.resolved.steps or not self._prepared.records.replayed):
            _warn_of_fading(progress.earlier_codes, earlier)
        return metrics


def _warn_of_fading(before: Mapping[str, float], now: Mapping[str, float]) -> None:
    faded = [name for name in before if before[name] * (1 + _FADED) < now.get(name, 0) < 700]
    if changes := [f"{name} from {math.exp(before[name]):,.1f} to {math.exp(now[name]):,.1f}" for name in faded]:
        console.warn(
            f"The earlier codes are getting worse. Perplexity has risen for {console.listing(changes, 8)}. "
            "Raise --replay."
        )
