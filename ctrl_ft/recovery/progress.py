"""The state of a run besides its tensors, and the rules that move it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ctrl_ft.messages.errors import Diverged
from ctrl_ft.storage import formats

MAX_SKIPPED = 25  # More than float16's scale needs to come down from its start to 1.
_OVERFIT_MARGIN = 0.05
Callback = Callable[[dict[str, Any]], object]  # It is given each line of the metrics, and returns True to end the run.


@dataclass
class Progress:
    step: int = 0
    updates: int = 0
    loss_scale: float = 2.0**15
    good_streak: int = 0
    bad_streak: int = 0
    best_step: int | None = None
    best_loss: float | None = None
    validations_since_best: int = 0
    guidance: float | None = None  # The teacher's, in distilling. It is 1 once distilling has been found to do harm.
    validation: dict[str, float] = field(default_factory=dict)  # Each code's latest loss.
    earlier_codes: dict[str, float] = field(default_factory=dict)  # The loss, before this run, of the base's codes.

    @classmethod
    def at(cls, path: Path | None) -> Self:
        """As it was at a checkpoint, or at the start."""
        stored = formats.CHECKPOINT.read(path)["progress"] if path else {}
        return cls(**{name: stored[name] for name in stored.keys() & cls.__annotations__})

    def count_skip(self) -> None:
        self.bad_streak += 1
        if self.bad_streak >= MAX_SKIPPED:
            raise diverged(f"The loss or its gradients were not finite for {MAX_SKIPPED} steps in a row", self.step)

    def count_validation(self, loss: float) -> None:
        if math.isfinite(loss) and (self.best_loss is None or loss < self.best_loss):
            self.best_step, self.best_loss, self.validations_since_best = self.step, loss, 0
        else:
            self.validations_since_best += 1

    def overfits(self, loss: float) -> bool:
        return self.best_loss is not None and loss > self.best_loss + _OVERFIT_MARGIN


def diverged(what: str, step: int) -> Diverged:
    return Diverged(
        f"{what}, at step {step}. No weights from those steps were saved. Start a new run with a lower "
        "--learning_rate, or resume this one with --precision float32."
    )


def schedule(kind: str, step: int, warmup: int, steps: int) -> float:
    """The share of the peak rate at a step counted from 1: up in a line, and then down to 0 or level."""
    if step <= warmup:
        return step / warmup
    left = (steps - step + 1) / (steps - warmup)
    return {"linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2, "constant": 1.0}[kind]
