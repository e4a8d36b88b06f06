"""The two questions that every report answers in words."""

from typing import Literal

from ctrl_ft.evaluation import leaks
from ctrl_ft.evaluation.figures import Figures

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


def _about_steering(figures: Figures) -> str:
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


def answers(figures: Figures) -> dict[str, str]:
    return {"Do the codes steer?": _about_steering(figures), "Does the model copy?": leaks.answer(figures.copying)}
