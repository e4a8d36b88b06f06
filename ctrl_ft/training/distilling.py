"""The last phase of a run: train a second set of tokens for each code, to steer in one pass as guidance does.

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
from ctrl_ft.training import recipe
from ctrl_ft.training.objectives import Distillation
from ctrl_ft.training.phase import Phase
from ctrl_ft.training.prepare import Prepared
from ctrl_ft.training.regressions import RegressionCheck
from ctrl_ft.training.resolved import ResolvedRun
from ctrl_ft.training.step import Step
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.pretrained import Pretrained


def steps_of(prepared: Prepared) -> int:
    """The number of distillation steps in this run. A model that overfitted early needs no fewer than another."""
    resolved = prepared.resolved
    tuned_for = resolved.steps or prepared.base.history.get("steps", 0)
    return recipe.distill_steps(resolved.settings, resolved.recipe, prepared.start, prepared.records, tuned_for)


def _with_code_embedding(model: Pretrained, count: int, read_rows: Callable[[], np.ndarray]) -> Pretrained:
    """The model with another code embedding, of `count` rows. `read_rows` is called only when that is needed."""

    def read(name: str) -> np.ndarray:
        return read_rows() if name == "code_embedding" else model.weights[name]

    architecture = dataclasses.replace(model.architecture, code_rows=count)
    return dataclasses.replace(model, architecture=architecture, open_weights=lambda: read)


def _student(tuned: Pretrained, names: list[str], min_p: float) -> Pretrained:
    """The tuned model with new, distilled tokens for these codes. Each starts as a copy of the plain token."""
    architecture = tuned.architecture
    vocabulary = architecture.vocabulary
    codes = tuned.codes
    plain_ids = [index for name in names for index in codes.own_ids(name)]
    distilled_id = {index: new for new, index in enumerate(plain_ids, vocabulary + architecture.code_rows)}
    distilled = {name: tuple(distilled_id.get(index, index) for index in codes.prefixes[name]) for name in names}

    def read_rows() -> np.ndarray:
        code_rows = tuned.weights["code_embedding"]
        has_words = min(plain_ids) < vocabulary  # CTRL's own codes are words.
        word_rows = tuned.weights["embedding"] if has_words else code_rows
        copies = [word_rows[index] if index < vocabulary else code_rows[index - vocabulary] for index in plain_ids]
        return np.vstack([code_rows, *copies])

    student = _with_code_embedding(tuned, architecture.code_rows + len(plain_ids), read_rows)
    student_codes = dataclasses.replace(codes, distilled=distilled, distilled_min_p=min_p)
    return dataclasses.replace(student, stored_codes=student_codes)


def _resolved_for(tuning: ResolvedRun, student: Pretrained, steps: int) -> ResolvedRun:
    """The options and the plan for distilling: those of the tuning, with smaller batches and a rate of its own."""
    batch_size = math.ceil(tuning.data.batch_size * tuning.recipe.distill_batch_share)
    rate = tuning.recipe.distill_rate * float(student.weights["code_embedding"].std())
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
    return dataclasses.replace(resolved, plan=plan)


@dataclass(frozen=True)
class Distilling(Phase):
    """The phase that trains each code's distilled tokens to match the guided distribution under its plain ones."""

    title = "Distilling"
    estimated_as = "distilling"
    only_codes = True

    tuned: Pretrained  # The model without distilled tokens.

    @classmethod
    def after(cls, prepared: Prepared, before: Pretrained) -> Self | None:
        steps = steps_of(prepared)
        if not steps:
            return None
        tuning = prepared.resolved
        student = _student(
            before, recipe.codes_to_distil(prepared.start, prepared.records), tuning.recipe.teacher_floor
        )
        trained = f"step-{before.history['steps']}"
        if tuning.rewrite_steps:
            trained += f"-and-{tuning.rewrite_steps}"
        run = Run(prepared.run.distilling / f"{trained}-for-{steps}")
        return cls(prepared, run, _resolved_for(tuning, student, steps), student, before)

    def announce(self) -> None:
        console.say(
            f"Distilling guidance into the codes: {self.resolved.steps:,} steps. --distill_steps 0 does without."
        )

    def rows(self, numbers: range, progress: Progress) -> list[GuidedBatch]:
        guidance = progress.guidance or 1.0
        return guided_rows(self.windows, numbers, guidance, self.resolved.recipe.distills_on_own_text)

    def objective(self, model: Transformer) -> Distillation:
        return Distillation(model, self.resolved.recipe, self.plan.loss_chunk, self.plan.vocabulary_slice)

    def validator(self, step: Step) -> RegressionCheck:
        return RegressionCheck(self, step)

    def is_over(self, progress: Progress) -> bool:
        return progress.step == self.resolved.steps or progress.guidance == 1

    def result(self) -> Pretrained:
        """The model with its distilled tokens, or without them if the validator rejected them.

        Its default guidance is at most the teacher's, since stronger guidance regressed on the held-out rows.
        """
        path = self.last_checkpoint()
        guidance = Progress.at(path).guidance or self.tuned.codes.default_guidance
        model = self.tuned
        if guidance > 1:
            trained = checkpoint.tensors(path, "weights")
            count = self.start.architecture.code_rows
            model = _with_code_embedding(self.start, count, lambda: trained["code_embedding"])
        codes = dataclasses.replace(model.codes, default_guidance=min(guidance, model.codes.default_guidance))
        history = {**model.history, "distill_steps": self.resolved.steps, "teacher_guidance": guidance}
        return dataclasses.replace(model, stored_codes=codes, history=history)
