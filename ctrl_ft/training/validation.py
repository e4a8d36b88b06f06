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
from ctrl_ft.training.recipe import VALIDATION_TOKENS
from ctrl_ft.training.step import Step

_FADED = 0.03  # The share by which an earlier code's loss may rise without a warning.
_LARGEST_LOSS = 700  # `math.exp` overflows a little above this.


def _windows_of_earlier_codes(prepared: Prepared, windows: Windows) -> dict[str, Windows]:
    """For each earlier code whose text can be found, windows of it: the replayed text, or else the earlier run's."""
    records = prepared.records
    if records.replayed:
        return dict.fromkeys(sorted(records.replayed & records.codes.keys()), windows)
    earlier = prepared.earlier_codes
    found = lineage.trace(prepared.base).by_code if earlier else {}
    windows_of = {source: prepared.windows(source, windows.codes) for source in set(found.values())}
    return {name: windows_of[found[name]] for name in earlier if name in found}


class HeldOutLoss(Validator):
    """Measures each code's loss on held-out text, and warns of overfitting and of earlier codes that get worse."""

    def __init__(self, prepared: Prepared, windows: Windows, step: Step) -> None:
        self._prepared = prepared
        self._step = step
        earlier = prepared.earlier_codes
        self._own = self._rows({name: windows for name in prepared.records.codes if name not in earlier})
        self._earlier = self._rows(_windows_of_earlier_codes(prepared, windows))

    def _rows(self, windows: Mapping[str, Windows]) -> list[tuple[str, Batch]]:
        """Some held-out rows of each code, with its name. If the user chose the held-out text, all of it is used."""
        most = max(1, VALIDATION_TOKENS // self._prepared.resolved.data.sequence_len // max(1, len(windows)))
        rows = []
        for name, source in windows.items():
            limit = None if source.records.manifest.get("validates_whole") else most
            rows += [(name, packed.row) for packed in source.held_out(name, limit) if packed.row.weights.any()]
        return rows

    def _losses(self, rows: Sequence[tuple[str, Batch]]) -> dict[str, float]:
        """Each code's mean loss for a token of these rows."""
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
        by_code = self._losses(self._own)
        if not by_code:
            return {}
        loss = sum(by_code.values()) / len(by_code)
        each = console.listing([f"{name} {value:.3f}" for name, value in by_code.items()], 8)
        console.say(f"Step {progress.step}: validation loss {loss:.3f} ({each})")
        progress.validation = {name: value for name, value in by_code.items() if math.isfinite(value)}
        progress.count_validation(loss)
        if progress.overfits(loss) and not self._prepared.resolved.settings.keeps_best:
            _warn_of_overfitting(progress)

        metrics = {"validation_loss": loss, "validation_loss_by_code": by_code}
        earlier = self._losses(self._earlier)
        if earlier:
            metrics["earlier_loss_by_code"] = earlier
            if progress.step == self._prepared.resolved.steps or not self._prepared.records.replayed:
                _warn_of_fading(progress.earlier_codes, earlier)
        return metrics


def _warn_of_overfitting(progress: Progress) -> None:
    console.warn(
        f"The model is overfitting: validation loss was {progress.best_loss:.3f} at step {progress.best_step}. "
        "To end with that step, add --keep_best to this command."
    )


def _warn_of_fading(before: Mapping[str, float], now: Mapping[str, float]) -> None:
    faded = [name for name in before if before[name] * (1 + _FADED) < now.get(name, 0) < _LARGEST_LOSS]
    if not faded:
        return
    changes = [f"{name} from {math.exp(before[name]):,.1f} to {math.exp(now[name]):,.1f}" for name in faded]
    console.warn(
        f"The earlier codes are getting worse. Perplexity has risen for {console.listing(changes, 8)}. Raise --replay."
    )
