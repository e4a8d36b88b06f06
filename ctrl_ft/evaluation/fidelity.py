"""Does it keep what the prompt says? An answer should take from it the words that its reference takes."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.stats import binomtest

from ctrl_ft.evaluation.likeness import Whole
from ctrl_ft.evaluation.trial import Trial, write_samples
from ctrl_ft.inference.engine import Engine
from ctrl_ft.text import words

QUESTION = "Does it keep what the prompt says?"
_FEWEST_FACTS, _LOST, _KEPT = 20, 0.05, 0.5
_LONGEST_GRAM, _BETA = 6, 2


@dataclass(frozen=True)
class Fidelity:
    verdict: Literal["yes", "partly", "no", "cannot tell"]
    answers: int
    facts: int
    kept: float
    kept_unguided: float
    chrf: float
    chrf_unguided: float


def chrf(texts: Sequence[str], references: Sequence[str]) -> float:
    """Popović's F-score of runs of characters, over all the texts together, from 0 to 100."""
    counts = np.zeros((_LONGEST_GRAM, 3))
    for pair in zip(texts, references, strict=True):
        for size in range(1, _LONGEST_GRAM + 1):
            bare = ("".join(text.split()) for text in pair)
            ours, theirs = (collections.Counter(t[at : at + size] for at in range(len(t) - size + 1)) for t in bare)
            counts[size - 1] += (ours & theirs).total(), ours.total(), theirs.total()
    if not counts[0, 0]:
        return 0.0
    counts = counts[counts[:, 1:].all(axis=1)]
    precision, recall = (counts[:, :1] / counts[:, 1:]).mean(axis=0)
    return float(100 * (1 + _BETA**2) * precision * recall / (_BETA**2 * precision + recall))


def _words(text: str) -> set[str]:
    return set(words.split(words.folded(words.ascii_digits(text))))


def facts_of(prompts: Sequence[str], references: Sequence[str]) -> list[set[str]]:
    """The words that each pair shares. One that most prompts or most references have is their wording, and no fact."""
    sides = [list(map(_words, texts)) for texts in (prompts, references)]
    uses = [collections.Counter(word for text in side for word in text) for side in sides]
    usual = {word for count in uses for word in count if 2 * count[word] > len(prompts)}
    return [(prompt & reference) - usual for prompt, reference in zip(*sides, strict=True)]


def compare(
    prompts: Sequence[str], references: Sequence[str], steered: Sequence[str], plain: Sequence[str]
) -> Fidelity:
    """Steering is to blame where it loses over 5 points, and loses facts in clearly more answers than it gains them."""
    facts = facts_of(prompts, references)
    ours, theirs = (
        np.array([len(some & _words(text)) for some, text in zip(facts, texts, strict=True)])
        for texts in (steered, plain)
    )
    count, worse, changed = sum(map(len, facts)), int(np.sum(ours < theirs)), int(np.sum(ours != theirs))
    kept, kept_plain = float(ours.sum() / max(1, count)), float(theirs.sum() / max(1, count))
    is_lost = kept < kept_plain - _LOST and binomtest(worse, changed, alternative="greater").pvalue < 0.05
    return Fidelity(
        "cannot tell" if count < _FEWEST_FACTS else "no" if is_lost else "partly" if kept < _KEPT else "yes",
        len(prompts),
        count,
        kept,
        kept_plain,
        chrf(steered, references),
        chrf(plain, references),
    )


def measure(engine: Engine, trial: Trial, whole: Whole) -> Fidelity | None:
    if not (asked := {name: cues for name, cues in trial.cues.items() if cues[0].answer}):
        return None
    steered = [request for name in asked for request in whole.samples[name]]
    sampling = dataclasses.replace(steered[0].settings, guidance=1.0, seed=trial.sampling.seed)
    plain = write_samples(engine, {name: trial.prompts[name] for name in asked}, sampling)
    cues = [cue for of_code in asked.values() for cue in of_code]
    written = [request.text for request in steered], [text for of_code in plain.values() for text in of_code]
    return compare([cue.text for cue in cues], [cue.answer or "" for cue in cues], *written)


def answer(found: Fidelity) -> str:
    score = f"chrF against the references is {found.chrf:.0f}, and {found.chrf_unguided:.0f} without guidance."
    if found.verdict == "cannot tell":
        return f"Cannot tell, since the references repeat only {found.facts} words of their prompts. {score}"
    return (
        f"{found.verdict.capitalize()}. Of {found.facts:,} words that the references take from their prompts, "
        f"{found.answers:,} answers keep {found.kept:.0%}, and {found.kept_unguided:.0%} without guidance. {score}"
    )


def advice(found: Fidelity) -> Iterator[str]:
    if found.verdict == "no":
        yield "Steering makes answers drop what the prompt says. Pass --guidance 1, or train with --distill_steps 0."
    elif found.verdict == "partly":
        yield "Answers drop much of what the prompt says. Lower --temperature, or train for more --steps."
