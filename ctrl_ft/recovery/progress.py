"""The state of a run besides its tensors, and the rules that move it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ctrl_ft.messages.errors import Diverged
from ctrl_ft.messages.flags import flag
from ctrl_ft.storage import formats

MAX_SKIPPED = 25  # Steps in a row. It is more than float16's loss scale needs to come down from its start to 1.
_OVERFIT_MARGIN = 0.05  # In nats, above the best validation loss.

Callback = Callable[[dict[str, Any]], object]  # It is given each line of the metrics, and returns True to end the run.


@dataclass
class Progress:
    """How far a phase has come: its counters, loss scale and validation results. Each checkpoint stores it."""

    step: int = 0
    updates: int = 0  # The steps that were not skipped.
    loss_scale: float = 2.0**15
    good_streak: int = 0  # Finite steps in a row, which let the loss scale grow.
    bad_streak: int = 0  # Skipped steps in a row.
    best_step: int | None = None
    best_loss: float | None = None
    validations_since_best: int = 0
    guidance: float | None = None  # The teacher's, in distilling. It is 1 once distilling is found to regress.
    validation: dict[str, float] = field(default_factory=dict)  # Each code's latest loss.
    earlier_codes: dict[str, float] = field(default_factory=dict)  # The loss, before this run, of the base's codes.

    @classmethod
    def at(cls, path: Path | None) -> Self:
        """The progress that is stored in the checkpoint at `path`, or with None, that before the first step."""
        return cls.from_json(formats.CHECKPOINT.read(path)["progress"] if path else {})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{name: stored[name] for name in stored.keys() & cls.__annotations__})

    def count_skip(self) -> None:
        """Count a step that was skipped for not being finite. Raises `Diverged` after too many in a row."""
        self.bad_streak += 1
        if self.bad_streak >= MAX_SKIPPED:
            raise diverged(f"The loss or its gradients were not finite for {MAX_SKIPPED} steps in a row", self.step)

    def count_validation(self, loss: float) -> None:
        """Note this step as the best if its validation loss is the lowest so far, or else count one more since."""
        if math.isfinite(loss) and (self.best_loss is None or loss < self.best_loss):
            self.best_step = self.step
            self.best_loss = loss
            self.validations_since_best = 0
        else:
            self.validations_since_best += 1

    def is_out_of_patience(self, patience: int) -> bool:
        """Whether `patience` validations in a row have found no new best. A patience of 0 never runs out."""
        return 0 < patience <= self.validations_since_best

    def overfits(self, loss: float) -> bool:
        """Whether this validation loss is clearly above the best one."""
        return self.best_loss is not None and loss > self.best_loss + _OVERFIT_MARGIN


def diverged(what: str, step: int) -> Diverged:
    """The error for a run whose numbers are no longer finite. `what` says which."""
    return Diverged(
        f"{what}, at step {step}. No weights from those steps were saved. Start a new run with a lower "
        f"{flag('learning_rate')}, or resume this one with {flag('precision', 'float32')}."
    )
