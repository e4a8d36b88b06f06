"""A run is phases, one after another. Each goes through the same step, loop and checkpoints."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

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
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.pretrained import Pretrained

_TRIAL_BATCHES = 16  # Micro-batches that are read to see how many of their tokens count in the loss.
_CHUNK_MULTIPLE = 32  # Tokens.
_WORTH_A_WAIT = 0.8  # A GPU skips the tokens that count in no loss only if no more than this share counts.


class Validator:
    """Checks a phase on held-out rows as it trains. This base class checks nothing.

    Every worker validates the same rows, so all of them reach the same decisions.
    """

    def begin(self, progress: Progress) -> None:
        """Measure or decide what is needed before the first step that this process takes."""

    def validate(self, progress: Progress) -> dict[str, Any]:
        """Validate the model as it is now, note the outcome in `progress`, and return the metrics to log."""
        return {}


@dataclass(frozen=True)
class Phase(abc.ABC):
    """One stage of training, with its own rows, objective, validator and checkpoints."""

    title: ClassVar[str]
    estimated_as: ClassVar[str]  # The phase of `planning/timing.py` that it is, or is a part of.
    only_codes: ClassVar[bool]  # Whether every weight is frozen but the codes' embeddings.

    prepared: Prepared
    run: Run  # The folder of its checkpoints and metrics.
    resolved: ResolvedRun  # The run's, with this phase's own steps and rates.
    start: Pretrained

    @classmethod  # noqa: B027
    def check(cls, prepared: Prepared) -> None:
        """Raise `InputError` if the run asks for this phase and cannot do it. It is called before any training."""

    @classmethod
    def after(cls, prepared: Prepared, before: Pretrained) -> Self | None:
        """Make this phase for `before`, the result of the earlier phases. Returns None if the run does not need it."""
        return None

    @property
    def plan(self) -> Plan:
        return self.resolved.plan

    @functools.cached_property
    def windows(self) -> Windows:
        return self.prepared.windows(self.prepared.records, self.start.codes)

    @abc.abstractmethod
    def announce(self) -> None:
        """Tell the user what this phase is about to do."""

    @abc.abstractmethod
    def rows(self, numbers: range, progress: Progress) -> Sequence[Any]:
        """The training rows with these numbers, in the form that the objective takes."""

    @abc.abstractmethod
    def objective(self, model: Transformer) -> Objective: ...

    @abc.abstractmethod
    def validator(self, step: Step) -> Validator: ...

    @abc.abstractmethod
    def is_over(self, progress: Progress) -> bool: ...

    @abc.abstractmethod
    def result(self) -> Pretrained:
        """The model that this phase has trained. It is read from a checkpoint, so a kill from here on loses nothing."""

    def get_ready(self) -> None:  # noqa: B027
        """Make whatever `rows` needs. Only the chief calls this, before the first step."""

    def tidy(self) -> None:  # noqa: B027
        """Remove the files that no resumed run will need. Only the chief calls this, once the phase is over."""

    def steps_to_keep(self) -> set[int]:
        """The steps whose weights a finished run still needs from this phase."""
        return {self.resolved.steps}

    @property
    def first_weights(self) -> Path | None:
        """The checkpoint whose weights replace those of `start` before the first step, if there is one."""
        return None

    @property
    def replaced_rows(self) -> dict[str, np.ndarray]:
        """The replaced rows of frozen embedding tables. A checkpoint must hold them, since the base lacks them."""
        return {}

    def last_checkpoint(self) -> Path:
        """The path of this phase's checkpoint with the highest step, whether or not it is damaged."""
        return checkpoint.path_of(self.run.path, checkpoint.steps_in(self.run.path)[-1])

    def tile(self) -> Tile:
        """How many tokens and vocabulary entries the loss computes at once, and whether it skips unscored tokens.

        A chunk is sized for the scored tokens of a micro-batch, so that one is nearly always enough.
        """
        plan = self.plan
        rows = self.rows(range(_TRIAL_BATCHES * plan.micro_batch_size), Progress())
        scored_by_row = [np.count_nonzero(row.weights) for row in rows]
        scored_by_batch = np.reshape(scored_by_row, [_TRIAL_BATCHES, -1]).sum(1)
        most = _CHUNK_MULTIPLE * (int(scored_by_batch.max()) // _CHUNK_MULTIPLE + 1)
        is_dense = most > _WORTH_A_WAIT * plan.micro_batch_size * self.resolved.data.sequence_len
        if plan.placement.kind == "GPU" and is_dense:
            return Tile(plan.loss_chunk, plan.vocabulary_slice)
        chunks = math.ceil(most / plan.loss_chunk)
        return Tile(math.ceil(most / chunks), plan.vocabulary_slice, skips=True)


class Later(NamedTuple):
    """What follows the tuning of a run."""

    phases: Sequence[type[Phase]]  # In their order. Each decides whether the run needs it.
    finish: Callable[[Prepared, Pretrained], Pretrained]  # The chief calls it on the model that is about to be written.
