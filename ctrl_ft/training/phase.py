"""A run is phases, one after another. Each goes through the same step, loop and checkpoints."""

import abc
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from ctrl_ft.data.windows.packing import Windows
from ctrl_ft.model.loss import Tile
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.planning.plan import Plan
from ctrl_ft.recovery.progress import Progress
from ctrl_ft.recovery.run import Run
from ctrl_ft.training.objectives import Objective
from ctrl_ft.training.prepare import Prepared
from ctrl_ft.training.resolved import ResolvedRun
from ctrl_ft.training.step import Step
from ctrl_ft.weights.pretrained import Pretrained

_TRIAL_BATCHES = 16
_WORTH_A_WAIT = 0.8  # A GPU skips the tokens that count in no loss only if no more than this share counts.


class Validator:
    """This one does nothing. Every worker validates the same rows, so all of them reach the same decisions."""

    def begin(self, progress: Progress) -> None:
        """Before the first step that this process takes."""

    def validate(self, progress: Progress) -> dict[str, Any]:
        """Count a validation, say what it found, and return its metrics."""
        return {}


@dataclass(frozen=True)
class Phase(abc.ABC):
    title: ClassVar[str]
    only_codes: ClassVar[bool]  # Whether every weight is frozen but the codes' embeddings.

    prepared: Prepared
    run: Run  # The folder of its checkpoints and metrics.
    resolved: ResolvedRun  # The run's, with this phase's own steps and rates.
    start: Pretrained

    @classmethod  # noqa: B027
    def check(cls, prepared: Prepared) -> None:
        """Raise `InputError` before the run's first step, if it asks for this phase and could not go through it."""

    @classmethod
    def after(cls, prepared: Prepared, before: Pretrained) -> Self | None:
        """This phase, for the model that the phases before it have made. It is None if the run has no need of it."""
        return None

    @property
    def plan(self) -> Plan:
        return self.resolved.plan

    @functools.cached_property
    def windows(self) -> Windows:
        return self.prepared.windows(self.prepared.records, self.start.codes)

    @abc.abstractmethod
    def announce(self) -> None: ...

    @abc.abstractmethod
    def rows(self, numbers: range, progress: Progress) -> Sequence[Any]:
        """In the form that its objective takes."""

    @abc.abstractmethod
    def objective(self, model: Transformer) -> Objective: ...

    @abc.abstractmethod
    def validator(self, step: Step) -> Validator: ...

    @abc.abstractmethod
    def is_over(self, progress: Progress) -> bool: ...

    @abc.abstractmethod
    def result(self) -> Pretrained:
        """The model that it has made. That is read from a checkpoint, so a kill from here on loses nothing."""

    def get_ready(self) -> None:  # noqa: B027
        """The chief makes what `rows` needs."""

    def tidy(self) -> None:  # noqa: B027
        """Once it is over, the chief removes what no resumed run will need."""

    @property
    def first_weights(self) -> Path | None:
        """A checkpoint that is laid over `start` before the first step."""
        return None

    @property
    def replaced_rows(self) -> dict[str, np.ndarray]:
        """Those of frozen tables that a checkpoint must hold, since the base lacks them."""
        return {}

    def tile(self) -> Tile:
        """Its chunks are as large as the tokens that count in a micro-batch, so that one is nearly always enough."""
        plan, tile = self.plan, Tile(self.plan.loss_chunk, self.plan.vocabulary_slice)
        rows = self.rows(range(_TRIAL_BATCHES * plan.micro_batch_size), Progress())
        counts = np.reshape([np.count_nonzero(row.weights) for row in rows], [_TRIAL_BATCHES, -1]).sum(1)
        most = 32 * (int(counts.max()) // 32 + 1)
        if (
            plan.placement.kind == "GPU"
            and most > _WORTH_A_WAIT * plan.micro_batch_size * self.resolved.data.sequence_len
        ):
            return tile
        return Tile(math.ceil(most / math.ceil(most / tile.tokens)), tile.entries, skips=True)
