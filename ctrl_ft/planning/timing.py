"""Estimate how long each phase of a run takes, from counts of its work and the kind of processor alone.

Nothing here is timed, so the same command on the same machine always gets the same estimate.
"""

import math
from dataclasses import dataclass

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.runtime.placement import Placement

# Work is counted in multiply-adds. Work of other kinds counts as the multiply-adds that take as long.
_FOR_AN_ACTIVATION = {"CPU": 450, "GPU": 100}  # Norms, attention and casts, for each element of a product's output.
_FOR_AN_UPDATE = {"CPU": 1000, "GPU": 1500}  # For each trained parameter in each step. Memory sets its pace.
_FOR_GENERATING = 1.5  # Times a forward pass, for each token. Small batches wait for memory.

# Forward passes that a token costs. The backward pass is one more for the activations, and one for the weights.
_FULL_TUNING_PASSES = 3
_LORA_PASSES = 2
_DISTILLING_PASSES = 4  # Two for the teacher, and two for the student.
_LABELLER_PASSES = 0.5
_DRAFTING_PASSES = 4  # For a token of a sentence: to read it with its instructions, and to generate its draft.
_JUDGING_PASSES = 1.5  # The labeller reads the sentence to be fitted, and then the sentence and its draft.

_PHASE_START_SECONDS = 10  # Tracing and compiling.
_SECONDS_TO_LOAD = 1.2e-8  # For each parameter, in each phase, and again to save the model.
_SECONDS_TO_CHECKPOINT = 1.5e-8  # For each trained parameter, with its optimizer state.
_ENCODER_TOKENS_A_SECOND = 20_000


@dataclass(frozen=True)
class Workload:
    """The work of a run, in counts that hold for any base with the same tokenizer."""

    steps: int
    step_tokens: int  # Over all replicas.
    validations: int
    validation_tokens: int  # In each.
    replayed_tokens: int  # That the base generates.
    rewriting_steps: int  # On given pairs, or on those of a teacher's drafts.
    refining_steps: int  # On the pairs of the model's own drafts.
    teacher: Architecture | None  # The model that drafts the pairs which rewriting learns.
    drafted_tokens: int  # Of the sentences that it drafts.
    redrafted_tokens: int  # Of the drafts that the model then samples itself.
    distilling_steps: int
    distilling_step_tokens: int
    labeller_tokens: int
    shown_tokens: int  # Of the samples that the run ends with.


class _Costs:
    """The seconds that each kind of work takes, for one model on one placement."""

    def __init__(self, architecture: Architecture, placement: Placement, replicas: int) -> None:
        kernels = [shape for block in architecture.blocks for shape in architecture.linears(block).values()]
        products = sum(map(math.prod, kernels)) + architecture.vocabulary * architecture.width
        activations = sum(outputs for outputs, _ in kernels)
        self.forward = (products + _FOR_AN_ACTIVATION[placement.kind] * activations) / placement.speed  # For a token.
        self.update = _FOR_AN_UPDATE[placement.kind] * architecture.parameters / placement.speed
        self.load = _SECONDS_TO_LOAD * architecture.parameters
        self.start = _PHASE_START_SECONDS + self.load
        self.checkpoint = _SECONDS_TO_CHECKPOINT * architecture.parameters
        self.replicas = replicas if placement.kind == "GPU" else 1  # Logical CPUs share the same cores.

    def generating(self, tokens: int) -> float:
        return self.start + _FOR_GENERATING * tokens * self.forward if tokens else 0.0

    def steps(self, count: int, tokens: int, passes: float, updates_all: bool) -> float:
        """A phase of `count` steps of so many tokens."""
        step = tokens * passes * self.forward / self.replicas
        if updates_all:
            step += self.update
        return self.start + count * step if count else 0.0


def drafting_seconds(sentence_tokens: int, teacher: Architecture, placement: Placement) -> float:
    """The seconds in which a teacher is loaded, and drafts sentences of so many tokens."""
    costs = _Costs(teacher, placement, replicas=1)
    return costs.start + _DRAFTING_PASSES * sentence_tokens * costs.forward


def seconds_by_phase(
    work: Workload, architecture: Architecture, method: str, placement: Placement, replicas: int
) -> dict[str, float]:
    """The seconds of each phase that a run has, in their order. Downloads and the reading of the text are left out."""
    costs = _Costs(architecture, placement, replicas)
    is_full = method != "lora"
    passes = _FULL_TUNING_PASSES if is_full else _LORA_PASSES

    validation = work.validation_tokens * costs.forward + (costs.checkpoint if is_full else 0)
    tuning = costs.steps(work.steps, work.step_tokens, passes, is_full) + work.validations * validation
    rewriting = costs.steps(work.rewriting_steps, work.step_tokens, passes, is_full)
    refining = costs.steps(work.refining_steps, work.step_tokens, passes, is_full)
    drafting = 0.0
    if work.teacher:
        drafting = drafting_seconds(work.drafted_tokens, work.teacher, placement)
        drafting += costs.start + _JUDGING_PASSES * work.drafted_tokens * costs.forward
        refining += costs.generating(work.redrafted_tokens)
        refining += costs.start + _JUDGING_PASSES * work.redrafted_tokens * costs.forward
    distilling = costs.steps(work.distilling_steps, work.distilling_step_tokens, _DISTILLING_PASSES, updates_all=False)
    labelling = work.labeller_tokens * (_LABELLER_PASSES * costs.forward + 1 / _ENCODER_TOKENS_A_SECOND)
    seconds = {
        "replay": costs.generating(work.replayed_tokens),
        "tuning": tuning,
        "drafting": drafting,
        "rewriting": rewriting,
        "refining": refining,
        "distilling": distilling,
        "labeller": labelling + costs.load / 2 if work.labeller_tokens else 0.0,
        "saving": costs.load + costs.generating(work.shown_tokens),
    }
    return {phase: time for phase, time in seconds.items() if time}


def spoken(seconds: float) -> str:
    """A time as a phrase, in a unit that suits a rough estimate."""
    if seconds < 1.5:
        return "1 second"
    if seconds < 90:
        return f"{seconds:.0f} seconds"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:.1f} hours"
