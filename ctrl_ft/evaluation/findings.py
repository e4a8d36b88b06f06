"""The report in words: the answer to each of its questions, and advice for whatever is off."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from ctrl_ft.evaluation import fidelity, leaks, likeness, perplexities, readings, retention, rewrites, steering
from ctrl_ft.evaluation.figures import Figures


def _questions(figures: Figures) -> dict[ModuleType, Any]:
    """Each is a module with `QUESTION`, `answer` and `advice`, beside what those take. Some need not apply."""
    always = {steering: figures, leaks: figures.copying, likeness: figures.likeness}
    sometimes = {fidelity: figures.fidelity, retention: figures.retention, rewrites: figures.rewriting}
    return always | {question: found for question, found in sometimes.items() if found}


def answers(figures: Figures) -> dict[str, str]:
    return {question.QUESTION: question.answer(found) for question, found in _questions(figures).items()}


def advise(figures: Figures) -> list[str]:
    advice = [line for question, found in _questions(figures).items() for line in question.advice(found)]
    advice += [*perplexities.advice(figures.codes), *readings.advice(figures.real, figures.guided)]
    if figures.codes_left_out:
        advice.append(f"{figures.codes_left_out} smaller codes were left out. Raise --max_codes to judge them.")
    return advice


def about_comparing(models: Sequence[Figures]) -> list[str]:
    sizes = {tuple((name, code.scored_bytes) for name, code in figures.codes.items()) for figures in models}
    return (
        ["Each model was scored on its own held-out text. Pass --input to score all on one."] if len(sizes) > 1 else []
    )
