"""The first phase of a run: learn the text under its codes."""

import dataclasses
from typing import Self

import numpy as np

from ctrl_ft.data.windows.shapes import shape_classes
from ctrl_ft.data.windows.window import Batch
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.recovery import tidying
from ctrl_ft.recovery.progress import Progress
from ctrl_ft.training import distilling
from ctrl_ft.training.announcement import announce
from ctrl_ft.training.objectives import NextToken
from ctrl_ft.training.phase import Phase, Validator
from ctrl_ft.training.prepare import Prepared
from ctrl_ft.training.step import Step
from ctrl_ft.training.validation import HeldOutLoss
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.pretrained import Pretrained


class Tuning(Phase):
    """The phase that trains the model on next-token prediction, with each text after its codes."""

    title = "Training"
    estimated_as = "tuning"
    only_codes = False

    @classmethod
    def of(cls, prepared: Prepared) -> Self:
        return cls(prepared, prepared.run, prepared.resolved, prepared.start)

    def announce(self) -> None:
        announce(self.prepared, self.windows, distilling.steps_of(self.prepared))

    def rows(self, numbers: range, progress: Progress) -> list[Batch]:
        return self.windows.training_rows(numbers)

    def objective(self, model: Transformer) -> NextToken:
        lexicon = self.prepared.records.lexicon
        size = self.start.architecture.vocabulary
        classes = shape_classes(self.start.tokenizer, lexicon.common, size) if lexicon else None
        return NextToken(model.softmax, self.tile(), classes)

    def validator(self, step: Step) -> Validator:
        return HeldOutLoss(self.prepared, self.windows, step)

    @property
    def replaced_rows(self) -> dict[str, np.ndarray]:
        return self.prepared.fresh_rows if self.resolved.model.method == "lora" else {}

    def _ending(self, progress: Progress) -> Progress:
        """The progress that tells whether the tuning is over. A run that kept its best step may have gone further."""
        return tidying.furthest(self.run, progress) if self.resolved.settings.keeps_best else progress

    def is_over(self, progress: Progress) -> bool:
        progress = self._ending(progress)
        return progress.step == self.resolved.steps or progress.is_out_of_patience(self.resolved.settings.patience)

    def kept_step(self, progress: Progress) -> int:
        """The step whose weights become the run's model: the best one if the run keeps that, or else the latest."""
        return progress.best_step if self.resolved.settings.keeps_best and progress.best_step else progress.step

    def steps_to_keep(self) -> set[int]:
        if not self.resolved.steps:
            return set()
        progress = Progress.at(self.last_checkpoint())
        return {self.kept_step(progress), progress.best_step or progress.step}

    def result(self) -> Pretrained:
        if not self.resolved.steps:
            return dataclasses.replace(self.start, history=self.prepared.history(Progress()))
        progress = self._ending(Progress.at(self.last_checkpoint()))
        step = self.kept_step(progress)
        path = checkpoint.path_of(self.run.path, step)
        if progress.step < self.resolved.steps:
            console.say(f"Stopped early, at step {progress.step}.")
        has_overfitted = step != progress.step
        if has_overfitted:
            console.say(f"The model is that of step {step}, which had the best validation loss.")
            if not checkpoint.is_intact(path):
                raise InputError(f"{path} is damaged. Pass {flag('keep_best', False)} to take the latest checkpoint.")
        model = checkpoint.read(path, lambda _: self.prepared.base)
        return dataclasses.replace(model, history={**model.history, "has_overfitted": has_overfitted})
