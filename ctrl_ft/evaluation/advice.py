"""What to do about each problem, chosen so that no two pieces of advice pull a setting in opposite ways."""

import enum
from collections.abc import Sequence
from typing import NamedTuple


class Remedy(enum.Enum):
    MORE_STEPS = "Train for more --steps."
    FEWER_STEPS = "Train again with fewer --steps."
    MORE_TEXT = "Train on more text."
    MORE_GUIDANCE = "Generate with more --guidance."
    NO_GUIDANCE = "Generate with --guidance 1. If that helps, train with --distill_steps 0. If not, try --penalty 1.2."
    LARGER_BASE = "Train from a larger --model, or from one that knows the language better."
    MORE_REPLAY = "Train again with more --replay, such as 0.6."
    BETTER_REWRITES = "Train again with a larger --teacher and --model, or on pairs."
    READ_REWRITES = "Read the rewrites before you use them."
    CHECK_LABELS = "Check the labels, and drop or merge codes whose texts do not differ."
    ADD_COMBINATIONS = "Add some rows of those combinations."
    WITHHOLD_NAMES = "Train again from the untuned base, on new records, without --keep_names or --keep_identifiers."
    REMOVE_DETAILS = "Take those details out of the text, and train again from the untuned base."
    CHECK_ANSWERS = "Share it only with people who may read those answers."
    MORE_SAMPLES = "Evaluate with more --samples."
    MORE_HELD_OUT = "Evaluate with more held-out text as --input."
    MORE_CODES = "Evaluate with a higher --max_codes."
    PASS_RECORDS = "Evaluate with the records of the training text as --records."
    PASS_BASE = "Evaluate with the base model as --base_model."


# For a remedy: the opposite one, which rests on better evidence and so wins, and what is then advised instead.
_OVERRULED = {
    Remedy.MORE_STEPS: (Remedy.FEWER_STEPS, Remedy.MORE_TEXT),
    Remedy.MORE_GUIDANCE: (Remedy.NO_GUIDANCE, Remedy.ADD_COMBINATIONS),
}


class Advice(NamedTuple):
    problem: str  # A whole sentence.
    remedy: Remedy


def reconcile(advice: Sequence[Advice], has_overfitted: bool = False) -> list[str]:
    """One line for each remedy, after the problems that it is for, in the order of `advice`.

    A run that `has_overfitted` has already tried more steps.
    """
    wanted = {each.remedy for each in advice}
    if has_overfitted:
        wanted.add(Remedy.FEWER_STEPS)
    instead = {remedy: other for remedy, (opposite, other) in _OVERRULED.items() if opposite in wanted}
    problems: dict[Remedy, list[str]] = {}
    for problem, remedy in dict.fromkeys(advice):
        problems.setdefault(instead.get(remedy, remedy), []).append(problem)
    return [" ".join([*sentences, remedy.value]) for remedy, sentences in problems.items()]
