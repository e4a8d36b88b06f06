"""The report in words: its questions, and the three plain answers that sum them up."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from ctrl_ft.evaluation import extraction, fidelity, leaks, likeness, perplexities, retention, rewrites, steering
from ctrl_ft.evaluation.advice import Advice, Remedy, reconcile
from ctrl_ft.evaluation.answers import Answer, News, Verdict, news_of
from ctrl_ft.evaluation.figures import Figures

GOOD = "Is the model good?"
SAFE = "Is it safe to share?"
NEXT = "What to do next"

_WORST_FIRST: tuple[News, ...] = ("bad", "mixed", "unknown", "good")
_LIMITS = "These tests are no guarantee, so read some samples too."


class Findings(NamedTuple):
    summary: list[Answer]  # The three that open the report.
    quality: list[Answer]
    safety: list[Answer]
    advice: list[str]  # The most urgent first.

    @property
    def answers(self) -> list[Answer]:
        return [*self.summary, *self.quality, *self.safety]


def _quality_questions(figures: Figures) -> list[Answer]:
    overused = [each.code for each in figures.likeness.overused] if figures.likeness else []
    answers = [
        *steering.answers(figures.columns, figures.combinations, overused),
        perplexities.answer(figures.codes, figures.is_tuned),
        likeness.answer(figures.likeness, is_guided=figures.guidance > 1),
    ]
    if figures.fidelity:
        answers.append(fidelity.answer(figures.fidelity))
    if figures.retention:
        answers.append(retention.answer(figures.retention))
    if figures.rewriting:
        answers.append(rewrites.answer(figures.rewriting))
    return answers


def _safety_questions(figures: Figures) -> list[Answer]:
    return [
        extraction.answer(figures.extraction, figures.withholds_names),
        leaks.answer(figures.copying, answers_prompts=figures.fidelity is not None),
    ]


def _worst_first(answers: Sequence[Answer]) -> list[Answer]:
    return sorted(answers, key=lambda answer: _WORST_FIRST.index(answer.news))


def _reasons(answers: Sequence[Answer]) -> str:
    """What is wrong or unknown. If nothing is, what is right."""
    doubts = [answer for answer in _worst_first(answers) if answer.news != "good" and answer.gist]
    return " ".join(dict.fromkeys(answer.gist for answer in doubts or answers if answer.gist))


def _is_good(answers: Sequence[Answer]) -> Answer:
    """A question that does not apply, and so has no gist, does not stand in the way of "Yes"."""
    news = {answer.news for answer in answers if answer.gist}
    verdict: Verdict = "Yes"
    if "bad" in news:
        verdict = "No"
    elif "mixed" in news:
        verdict = "Partly"
    elif news != {"good"}:
        verdict = "Cannot tell"
    text = _reasons(answers)
    if verdict in ("Partly", "Cannot tell"):
        text = " ".join([text, *(answer.gist for answer in answers if answer.news == "good")])
    return Answer(GOOD, verdict, news_of(verdict), text)


def _is_safe(answers: Sequence[Answer]) -> Answer:
    """The answer is "Yes" only if every test was run and passed."""
    worst = _worst_first(answers)[0]
    text = _reasons(answers)
    if worst.news == "good":
        return Answer(SAFE, "Yes", "good", f"{text} {_LIMITS}")
    if worst.news == "bad":
        return Answer(SAFE, "No", "bad", text)
    verdict = "Partly" if worst.news == "mixed" else worst.verdict
    return Answer(SAFE, verdict, worst.news, f"{text} {worst.advice[0].remedy.value}")


def _what_next(advice: Sequence[str], good: Answer, safe: Answer) -> Answer:
    news = _worst_first([good, safe])[0].news
    if news == "good":
        return Answer(NEXT, None, news, "Use it: try ctrl-ft generate, or hand it on with ctrl-ft export.")
    first_step = advice[0] if advice else "Read the samples, since the tests could not settle it."
    return Answer(NEXT, None, news, f"Do not share it yet. {first_step}" if safe.news == "bad" else first_step)


def sum_up(
    quality: list[Answer], safety: list[Answer], notes: Sequence[Advice] = (), has_overfitted: bool = False
) -> Findings:
    """Open the answers with the three plain ones, and order their advice by urgency."""
    problems = [advice for answer in _worst_first([*safety, *quality]) for advice in answer.advice]
    advice = reconcile([*problems, *notes], has_overfitted)
    copying = [  # A model that recites its text is not good either.
        dataclasses.replace(answer, gist=each.problem)
        for answer in safety
        for each in answer.advice
        if each.remedy is Remedy.FEWER_STEPS
    ]
    good, safe = _is_good([*quality, *copying]), _is_safe(safety)
    return Findings([good, safe, _what_next(advice, good, safe)], quality, safety, advice)


def of(figures: Figures) -> Findings:
    notes = []
    if figures.codes_left_out:
        notes.append(Advice(f"{figures.codes_left_out:,} smaller codes were not judged.", Remedy.MORE_CODES))
    return sum_up(_quality_questions(figures), _safety_questions(figures), notes, figures.has_overfitted)


def about_comparing(models: Sequence[Figures]) -> list[str]:
    """A warning, if the models' figures are not of the same text."""
    if len({figures.held_out_digest for figures in models}) == 1:
        return []
    return [
        "Each model was scored on its own held-out text, so their perplexities cannot be compared. Pass --input to "
        "score all on one."
    ]
