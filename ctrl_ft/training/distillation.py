"""The last phase of a run: teach a second set of tokens for each code to write, in one pass, as guidance does.

Every weight stays frozen, so the teacher is the same model under its plain codes. The phase has a folder of its own
inside the run, and goes through the same step, loop and checkpoints as the tuning.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.recovery.run import Run
from ctrl_ft.training.prepare import Prepared, Teacher
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.pretrained import Pretrained

# Small steps, and a few more than the tuning took, add up to a third of its tokens.
_BATCH_SHARE, _STEPS_SHARE, _MOST_STEPS_FOR_A_CODE = 1 / 4, 4 / 3, 150
_RATE, _RATE_FOR_JOINED_CODES = 0.4, 0.15  # Of the usual size of an embedding's entries.
_FLOOR_FOR_JOINED_CODES = 0.1
_OVERSHOOT = 3  # A few tokens learn only part of what guidance does, so the teacher guides harder than the default.


def _names(prepared: Prepared) -> list[str]:
    """The codes to distil. A model that is asked for `rejected` may guide."""
    codes = prepared.start.codes
    tuned = {*prepared.start.tuned_codes, *prepared.records.codes}.difference(codes.opposites.values())
    return [name for name in codes.prefixes if name in tuned and codes.own_ids(name)]


def steps_after(prepared: Prepared, tuning_steps: int) -> int:
    """How many steps distil the model of that step. There are none for a model that does not guide."""
    if prepared.start.codes.default_guidance <= 1 or not _names(prepared):
        return 0
    if prepared.settings.distill_steps is not None:
        return prepared.settings.distill_steps
    most = _MOST_STEPS_FOR_A_CODE * len(_names(prepared))
    return min(math.ceil(_STEPS_SHARE * (tuning_steps or prepared.base.history.get("steps") or most)), most)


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


def _teacher(codes: Codes) -> Teacher:
    """Guided harder, joined codes repeat one attribute and leave out another. So a higher floor steers them."""
    if codes.columns:
        return Teacher(codes.default_guidance, _FLOOR_FOR_JOINED_CODES)
    return Teacher(1 + _OVERSHOOT * (codes.default_guidance - 1), codes.default_plausibility)


def prepare(tuning: Prepared, tuned: Pretrained) -> Prepared | None:
    """The phase that follows `tuning`, whose result is `tuned`. It keeps that plan, with smaller batches."""
    if not (steps := steps_after(tuning, tuned.history["steps"])):
        return None
    teacher = _teacher(tuned.codes)
    spec, student = tuning.spec, _student(tuned, _names(tuning), teacher.floor)
    data = dataclasses.replace(spec.data, batch_size=math.ceil(spec.data.batch_size * _BATCH_SHARE))
    rate = (_RATE_FOR_JOINED_CODES if tuned.codes.columns else _RATE) * float(student.weights["code_embedding"].std())
    optimization = dataclasses.replace(
        spec.optimization, learning_rate=rate, code_learning_rate=rate, warmup_steps=steps // 20, schedule="linear"
    )
    micro_batch_size = min(tuning.plan.micro_batch_size, math.ceil(data.batch_size / tuning.plan.replicas))
    return dataclasses.replace(
        tuning,
        run=Run(tuning.run.distilling / f"step-{tuned.history['steps']}-for-{steps}"),
        spec=dataclasses.replace(spec, data=data, optimization=optimization, steps=steps),
        plan=dataclasses.replace(tuning.plan, micro_batch_size=micro_batch_size, half_gradients=False),
        start=student,
        fresh_rows={},
        teacher=teacher,
    )


def result(prepared: Prepared) -> Pretrained:
    """The model with its distilled codes, once the phase is over."""
    student, steps = prepared.start, prepared.spec.steps
    trained = checkpoint.tensors(checkpoint.path_of(prepared.run.path, steps), "weights")
    distilled = _with_code_rows(student, student.architecture.code_rows, lambda: trained["code_embedding"])
    return dataclasses.replace(distilled, history={**student.history, "distill_steps": steps})
