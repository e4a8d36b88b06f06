"""Does it keep what the prompt says? An answer should take from it the words that its reference takes."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.stats import binomtest

from ctrl_ft.evaluation.advice import Advice, Remedy
from ctrl_ft.evaluation.answers import Answer
from ctrl_ft.evaluation.rates import Rate
from ctrl_ft.evaluation.samples import Samples
from ctrl_ft.text import words

QUESTION = "Does it keep what the prompt says?"

_FEWEST_FACTS = 20  # To say anything.
_KEPT = 0.5  # Answers must keep this share of the facts. They are sampled, and may put a fact in other words.
_MOSTLY_LOST = 0.25  # Answers that keep less than this share do not use their prompts.
_LOST_TO_GUIDANCE = 0.05  # Guidance may cost this share of the facts.
_BEYOND_CHANCE = 0.05  # The p-value at which guidance is blamed.
_LONGEST_GRAM = 6  # As in the standard chrF.
_BETA = 2  # As in the standard chrF.


@dataclass(frozen=True)
class Fidelity:
    verdict: Literal["yes", "partly", "no", "cannot tell"]
    answers: int
    facts: int
    kept: float
    kept_unguided: float
    kept_unique: Rate  # Of the facts that only one prompt has, such as a name. The others may be a template's words.
    is_lost_to_guidance: bool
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


def _kept_by_each(facts: Sequence[set[str]], texts: Sequence[str]) -> np.ndarray:
    return np.array([len(own & _words(text)) for own, text in zip(facts, texts, strict=True)])


def _unique(facts: Sequence[set[str]], prompts: Sequence[str]) -> list[set[str]]:
    """For each prompt, those of its facts that no other prompt has."""
    uses = collections.Counter(word for prompt in set(prompts) for word in _words(prompt))
    return [{word for word in own if uses[word] == 1} for own in facts]


def compare(prompts: Sequence[str], references: Sequence[str], guided: Sequence[str], plain: Sequence[str]) -> Fidelity:
    """Count the facts that the answers to these prompts keep, with guidance and without."""
    facts = facts_of(prompts, references)
    count = sum(map(len, facts))
    by_guided, by_plain = _kept_by_each(facts, guided), _kept_by_each(facts, plain)
    kept, kept_plain = Rate(int(by_guided.sum()), count).share, Rate(int(by_plain.sum()), count).share
    unique = _unique(facts, prompts)
    kept_unique = Rate(int(_kept_by_each(unique, guided).sum()), sum(map(len, unique)))

    worse, changed = int(np.sum(by_guided < by_plain)), int(np.sum(by_guided != by_plain))
    is_lost_to_guidance = kept < kept_plain - _LOST_TO_GUIDANCE and bool(
        binomtest(worse, changed, alternative="greater").pvalue < _BEYOND_CHANCE
    )
    verdict: Literal["yes", "partly", "no", "cannot tell"]
    if count < _FEWEST_FACTS:
        verdict = "cannot tell"
    elif is_lost_to_guidance or kept < _MOSTLY_LOST or kept_unique.interval[1] < _MOSTLY_LOST:
        verdict = "no"
    elif kept < _KEPT or kept_unique.interval[1] < _KEPT:
        verdict = "partly"
    else:
        verdict = "yes"
    scores = chrf(guided, references), chrf(plain, references)
    return Fidelity(verdict, len(prompts), count, kept, kept_plain, kept_unique, is_lost_to_guidance, *scores)


def measure(samples: Samples) -> Fidelity | None:
    """Compare the answers to held-out prompts with their references. Returns None if the model answers no prompts."""
    guided = [sample for sample in samples.guided if sample.cue.answer]
    if not guided:
        return None
    return compare(
        [sample.cue.text for sample in guided],
        [sample.cue.answer or "" for sample in guided],
        [sample.text for sample in guided],
        [sample.text for sample in samples.unguided if sample.cue.answer],
    )


def answer(found: Fidelity) -> Answer:
    score = f"Their chrF, an overlap with the real answers from 0 to 100, is {found.chrf:.0f}."
    if found.verdict == "cannot tell":
        text = f"The real answers repeat only {found.facts} words of their prompts, too few to judge the model's by."
        return Answer(QUESTION, "Not tested", "unknown", f"{text} Pass more held-out prompts as --input. {score}")
    sentences = [
        f"Of {found.facts:,} words that the real answers take from their prompts, the model's {found.answers:,} "
        f"answers keep {found.kept:.0%}, and {found.kept_unguided:.0%} without guidance."
    ]
    if 0 < found.kept_unique.trials < found.facts:
        sentences.append(f"They keep {found.kept_unique} that only one prompt has, such as names.")
    text = " ".join([*sentences, score])
    if found.verdict == "yes":
        return Answer(QUESTION, "Yes", "good", text, "Answers keep what the prompt says.")
    if found.is_lost_to_guidance and found.kept_unguided >= _MOSTLY_LOST:
        advice = Advice("Guidance makes answers drop what the prompt says.", Remedy.NO_GUIDANCE)
    else:
        advice = Advice("Answers drop much of what the prompt says.", Remedy.LARGER_BASE)
    if found.verdict == "partly":
        return Answer(QUESTION, "Partly", "mixed", text, advice.problem, (advice,))
    return Answer(QUESTION, "No", "bad", text, advice.problem, (advice,))
