"""Do the codes steer? A judge that knows only the real text says which code each sample has."""

import collections
from collections.abc import Iterator
from typing import Literal

from ctrl_ft.evaluation.combinations import SEEN, UNSEEN
from ctrl_ft.evaluation.figures import Figures

QUESTION = "Do the codes steer?"
_FEW_TOKENS = 10_000
STEERS = 0.8  # A code counts as steering at this accuracy.
FEWEST_SAMPLES = 5  # Of a code, to say anything about it.


Steering = Literal["not measured", "too few samples", "no", "partly", "yes"]


def _chance(figures: Figures) -> float:
    return len({code.column for code in figures.codes.values()}) / len(figures.codes)


def _judged(figures: Figures) -> int:
    return len(figures.guided.samples) - figures.guided.empty


def steering(figures: Figures) -> Steering:
    """The headline and the advice both follow from this."""
    if _chance(figures) == 1:
        return "not measured"
    judged, chance = figures.guided.control, _chance(figures)
    if judged is None or _judged(figures) < FEWEST_SAMPLES * len(figures.codes):
        return "too few samples"
    if judged.low <= chance:
        return "too few samples" if judged.high >= STEERS else "no"
    return "partly" if any((judged.of_code(index) or 0) < STEERS for index in range(len(figures.codes))) else "yes"


def answer(figures: Figures) -> str:
    verdict, judged, empty = steering(figures), figures.guided.control, figures.guided.empty
    if verdict == "not measured":
        return "Not measured. With one code there is nothing to tell it from."
    found = ""
    if judged:
        found = f" {judged.accuracy:.0%} of {_judged(figures):,} samples match their code, "
        found += f"and chance is {_chance(figures):.0%}."
    if empty:
        found += f" {empty:,} samples were empty, and are not judged."
    if verdict == "too few samples":
        return f"There are too few samples to tell.{found} Pass more --samples."
    return f"No. The codes do not steer:{found}" if verdict == "no" else f"{verdict.capitalize()}.{found}"


def _real_accuracy_between(figures: Figures, first: int, second: int) -> float:
    """On real text, of two codes against each other. A judge that cannot tell them apart may always name the same."""
    if not figures.real.control:
        return 1.0
    (a, b), (c, d) = ([figures.real.control.confusion[row][at] for at in (first, second)] for row in (first, second))
    return (a / (a + b) + d / (c + d)) / 2 if a + b and c + d else 1.0


def _about_each_code(figures: Figures) -> Iterator[str]:
    names, judged = list(figures.codes), figures.guided.control
    verdict = steering(figures)
    if verdict == "not measured":
        yield "With one code there is nothing to tell it from, so control accuracy is not measured."
    if judged is None:
        return
    sizes = collections.Counter(code.column for code in figures.codes.values())
    for index, (name, code) in enumerate(figures.codes.items()):
        accuracy, row = judged.of_code(index) or 0, judged.confusion[index]
        if code.same_text_as:
            yield f"{name} has the same text as {code.same_text_as}, so no model can tell them apart. Check --input."
        if code.same_text_as or accuracy >= STEERS or verdict not in ("no", "partly"):
            continue
        rival = max((other for other in range(len(names)) if other != index), key=row.__getitem__)
        if _real_accuracy_between(figures, index, rival) < 0.75:
            cause = (
                f"even its real text is hard to tell from that of {names[rival]}. Check the labels, or merge the two"
            )
        elif 0 < code.train_tokens < _FEW_TOKENS:
            cause = f"it has only {code.train_tokens:,} tokens. Give it more text"
        else:
            cause = f"its samples pass for {names[rival]}. Train for more --steps"
        is_weak = verdict == "partly" and accuracy >= (1 + 1 / sizes[code.column]) / 2
        finding = "steers weakly" if is_weak else "does not steer"
        yield f"{name} {finding} ({accuracy:.0%}): {cause}."


def advice(figures: Figures) -> Iterator[str]:
    yield from _about_each_code(figures)
    seen, unseen = map(figures.combinations.get, (SEEN, UNSEEN))
    if seen and unseen and unseen.high < seen.low:
        yield (
            f"Combinations that training never held steer less well: {unseen.all_correct:.0%} have every code right, "
            f"against {seen.all_correct:.0%}. Add some rows of them, or generate with more --guidance."
        )
