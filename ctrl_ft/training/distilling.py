"""The last phase of a run: teach a second set of tokens for each code to write, in one pass, as guidance does.

Every weight stays frozen, so the teacher is the same model under its plain codes.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from ctrl_ft.data.windows.guided import GuidedBatch, guided_rows
from ctrl_ft.messages import console
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.recovery.progress import Progress
from ctrl_ft.recovery.run import Run
from ctrl_ft.training.harm import HarmCheck
from ctrl_ft.training.objectives import Distillation
from ctrl_ft.training.phase import Phase
from ctrl_ft.training.prepare import Prepared
from ctrl_ft.training.step import Step
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.pretrained import Pretrained


def _names(prepared: Prepared) -> list[str]:
    """The codes to distil. `rejected` is not among them."""
    codes = prepared.start.codes
    tuned = {*prepared.start.tuned_codes, *prepared.records.codes}.difference(codes.opposites.values())
    return [name for name in codes.prefixes if name in tuned and codes.own_ids(name)]


def steps_after(prepared: Prepared, tuning_steps: int) -> int:
    """How many steps distil the model of that step. There are none for a model that does not guide."""
    if prepared.start.codes.default_guidance <= 1 or not _names(prepared):
        return 0
    if prepared.resolved.settings.distill_steps is not None:
        return prepared.resolved.settings.distill_steps
    recipe, tuned = prepared.resolved.recipe, tuning_steps or prepared.base.history.get("steps")
    most = recipe.distill_steps_for_a_code * len(_names(prepared))
    return min(math.ceil(recipe.distill_steps_share * (tuned or most)), most)


def _with_code_rows(model: Pretrained, count: int, rows: Callable[[], np.ndarray]) -> Pretrained:
    return dataclasses.replace(
        model,
        architecture=dataclasses.replace(model.architecture, code_rows=count),
        open_weights=lambda: lambda name: rows() if name == "code_embedding" else model.weights[name],
    )


def _student(tuned: Pretrained, names: list[str], floor: float) -> Pretrained:
    """Each distilled token starts as a copy of the plain one."""
    architecture, codes = tuned.architecture, tuned.codes
    plain = [index for name in names for index in codes.own_ids(name)]
    twins = {index: new for new, index in enumerate(plain, architecture.vocabulary + architecture.code_rows)}
    distilled = {name: tuple(twins.get(index, index) for index in codes.prefixes[name]) for name in names}

    def rows() -> np.ndarray:
        known, size = tuned.weights["code_embedding"], architecture.vocabulary
        words = tuned.weights["embedding"] if min(plain) < size else known  # CTRL's own codes are words.
        return np.vstack([known, *(words[index] if index < size else known[index - size] for index in plain)])

    student = _with_code_rows(tuned, architecture.code_rows + len(plain), rows)
    codes = dataclasses.replace(codes, distilled=distilled, distilled_min_p=floor)
    return dataclasses.replace(student, stored_codes=codes)


@dataclass(frozen=True)
class Distilling(Phase):
    title, only_codes = "Distilling", True

    tuned: Pretrained

    @classmethod
    def after(cls, prepared: Prepared, before: Pretrained) -> Self | None:
        """It keeps the tuning's plan, with smaller batches."""
        steps = steps_after(prepared, before.history["steps"])
        if not steps:
            return None
        tuning, recipe = prepared.resolved, prepared.resolved.recipe
        student = _student(before, _names(prepared), recipe.teacher_floor)
        batch_size = math.ceil(tuning.data.batch_size * recipe.distill_batch_share)
        rate = recipe.distill_rate * float(student.weights["code_embedding"].std())
        resolved = tuning.with_options(
            steps=steps,
            batch_size=batch_size,
            learning_rate=rate,
            code_learning_rate=rate,
            warmup_steps=steps // 20,
            schedule="linear",
        )
        micro_batch_size = min(tuning.plan.micro_batch_size, math.ceil(batch_size / tuning.plan.replicas))
        plan = dataclasses.replace(tuning.plan, micro_batch_size=micro_batch_size, half_gradients=False)
        trained = f"step-{before.history['steps']}"
        if tuning.rewrite_steps:
            trained += f"-and-{tuning.rewrite_steps}"
        run = Run(prepared.run.distilling / f"{trained}-for-{steps}")
        return cls(prepared, run, dataclasses.replace(resolved, plan=plan), student, before)

    def announce(self) -> None:
        console.say(
            f"Distilling guidance into the codes: {self.resolved.steps:,} steps. --distill_steps 0 does without."
        )

    def rows(self, numbers: range, progress: Progress) -> list[GuidedBatch]:
        return guided_rows(
            self.windows, numbers, progress.guidance or 1.0, self.prepared.resolved.recipe.distills_on_own_text
        )

    def objective(self, model: Transformer) -> Distillation:
        return Distillation(model, self.prepared.resolved.recipe, self.plan.loss_chunk, self.plan.vocabulary_slice)

    def validator(self, step: Step) -> HarmCheck:
        return HarmCheck(self, step)

    def is_over(self, progress: Progress) -> bool:
        return progress.step == self.resolved.steps or progress.guidance == 1

    def result(self) -> Pretrained:
        """A model is guided by default no harder than its teacher was, since more was found to do harm."""
        path = checkpoint.path_of(self.run.path, checkpoint.steps_in(self.run.path)[-1])
        model, guidance = self.tuned, Progress.at(path).guidance or self.tuned.codes.default_guidance
        if guidance > 1:
            trained = checkpoint.tensors(path, "weights")
            model = _with_code_rows(self.start, self.start.architecture.code_rows, lambda: trained["code_embedding"])
        codes = dataclasses.replace(model.codes, default_guidance=min(guidance, model.codes.default_guidance))
        history = {**model.history, "distill_steps": self.resolved.steps, "teacher_guidance": guidance}
        return dataclasses.replace(model, stored_codes=codes, history=history)
