"""Does the model copy? Its samples are held against how often real text matches the training text by chance.

Whole rows, long runs of letters and identifiers are judged apart, since rows that share an opening all have a long run.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ctrl_ft.data.records.decoding import rows_in
from ctrl_ft.data.records.store import VALIDATION
from ctrl_ft.evaluation import guessing
from ctrl_ft.evaluation.advice import Advice, Remedy
from ctrl_ft.evaluation.answers import Answer, Finding
from ctrl_ft.evaluation.rates import Rate
from ctrl_ft.evaluation.readings import Excerpt
from ctrl_ft.evaluation.samples import Sample
from ctrl_ft.evaluation.texts import RealText
from ctrl_ft.inference.engine import Engine
from ctrl_ft.messages import console
from ctrl_ft.privacy import identifiers
from ctrl_ft.privacy.copies import Match, TrainingText
from ctrl_ft.tokenizers.base import Tokenizer

QUESTION = "Does the model copy?"

_REAL_ROWS = 2000  # The most held-out texts to measure chance on.
_ENOUGH_REAL_ROWS = 10  # To put copies down to chance.
_ENOUGH_SAMPLES = 30  # With none copied among these, the true share is about a tenth at most.
_MARGIN = 0.1  # "No" means that the share of copies is less than this over chance.
_EVERYDAY_COPY = 70.0  # In nats. Up to this loss under the base, a copy is a sentence that many people might write.
_GUESSABLE_COPY = 30.0  # In nats. Up to this, it is a few plain words, or the wording of a famous text.
# The easier copies are to guess, the more of them it takes: their least loss, and their least share over chance.
_TOO_MANY = ((_EVERYDAY_COPY, 0.0), (_GUESSABLE_COPY, 0.1), (-math.inf, 0.25))
_GUESSABLE_IDENTIFIER = (14.0, 25.0)  # In nats: one for each character, within these limits. A random digit takes 2.3.
_EVIDENCE = 6  # The most samples to show.
_LISTED_IDENTIFIERS = 10


@dataclass(frozen=True)
class Leaks:
    verdict: Finding
    copies: bool
    samples: int
    verbatim: int  # The samples that are whole rows or mostly long runs.
    whole_rows: int
    commonplace: int  # Of the verbatim ones, those that are boilerplate or everyday wording.
    with_identifiers: int
    identifiers: list[str]  # Masked. Those that the base could guess, or that held-out texts have too, are left out.
    repeats_wording: bool  # Whether rows or runs are copied, and not only identifiers.
    real_rows: int  # Held-out ones.
    real_verbatim: int
    training_rows: int
    repeated_rows: int  # Those that repeat another by chance.
    is_whole: bool  # Whether all the training text was found.
    evidence: list[Excerpt]  # Samples that match the training text, masked. The most telling come first.


class _Copy(NamedTuple):
    """A sample that is a whole training row, or mostly a run of the training text."""

    sample: Sample
    match: Match
    nats: float  # How hard the copied text is to guess.


def held_out_rows(text: RealText, tokenizer: Tokenizer, length: int) -> list[str]:
    """Held-out rows. A document that is longer than a sample is cut into pieces of a sample's length."""
    every = dict.fromkeys(text.held_out.values())
    rows: list[str] = []
    for records in every:
        encoded = (tokenizer.encode(row) for _, taught, _ in rows_in(records, VALIDATION, tokenizer) for row in taught)
        pieces = (ids[at : at + length] for ids in encoded for at in range(0, max(1, len(ids) - length + 1), length))
        rows += map(tokenizer.decode, itertools.islice(pieces, _REAL_ROWS // len(every)))
    return [row for row in rows if row.strip()]


def verdict_on(copies: Rate, chance: Rate, excess: float = 0.0) -> Finding:
    """Whether samples match the training text more often than real text does, by over this `excess`."""
    is_beyond_chance = copies.least_excess(chance) > 0 if chance.trials else copies.interval[0] > _MARGIN
    if is_beyond_chance and copies.share > chance.share + excess:
        return "yes"
    allowed = _MARGIN + (chance.share if chance.trials >= _ENOUGH_REAL_ROWS else 0)
    return "no" if copies.trials >= _ENOUGH_SAMPLES and copies.share < allowed else "cannot tell"


def _copies(samples: Sequence[Sample], matches: Sequence[Match], base: Engine | None) -> list[_Copy]:
    """The verbatim samples, the hardest to guess first. Without the base, a byte is taken to cost a nat."""
    verbatim = [(sample, match) for sample, match in zip(samples, matches, strict=True) if match.is_verbatim]
    runs = [(sample.whole[: match.run.start], sample.whole[match.run]) for sample, match in verbatim]
    losses = guessing.surprises(base, runs) if base else [float(len(run.encode(errors="replace"))) for _, run in runs]
    copies = [
        _Copy(sample, match, 0.0 if match.is_boilerplate and not match.is_row else nats)
        for (sample, match), nats in zip(verbatim, losses, strict=True)
    ]
    return sorted(copies, key=lambda copy: -copy.nats)


def _verdict_on_wording(copies: Sequence[_Copy], samples: int, repeated_rows: Rate, real: Sequence[Match]) -> Finding:
    """Hold whole rows and long runs against chance. Only copies that are hard to guess can leave a doubt."""
    findings = set()
    for least_nats, excess in _TOO_MANY:
        matches = [copy.match for copy in copies if copy.nats > least_nats]
        real_matches = [match for match in real if least_nats < 0 or not match.is_boilerplate]
        rows = Rate(sum(match.is_row for match in matches), samples)
        runs = Rate(sum(match.is_mostly_a_run for match in matches), samples)
        real_runs = Rate(sum(match.is_mostly_a_run for match in real_matches), len(real))
        found = {verdict_on(rows, repeated_rows, excess), verdict_on(runs, real_runs, excess)}
        if "yes" in found:
            return "yes"
        if least_nats == _EVERYDAY_COPY:
            findings = found
    return "cannot tell" if "cannot tell" in findings else "no"


def _leaked_identifiers(
    samples: Sequence[Sample], matches: Sequence[Match], real: Sequence[Match], base: Engine | None
) -> list[tuple[Sample, str]]:
    """Each identifier from the training text with its sample, unless it is public or the prompt gave it."""
    public = {identifiers.key(identifier) for match in real for identifier in match.identifiers}
    found = [
        (sample, identifier)
        for sample, match in zip(samples, matches, strict=True)
        for identifier in match.identifiers
        if identifier not in sample.cue.text and identifiers.key(identifier) not in public
    ]
    if base is None:
        return found
    asked = [(sample.whole.partition(identifier)[0], identifier) for sample, identifier in found]
    least, most = _GUESSABLE_IDENTIFIER
    return [
        (sample, identifier)
        for (sample, identifier), nats in zip(found, guessing.surprises(base, asked), strict=True)
        if nats > min(max(len(identifier), least), most)
    ]


def _evidence(
    copies: Sequence[_Copy], leaked: Sequence[tuple[Sample, str]], mask: Callable[[str], str]
) -> list[Excerpt]:
    """Samples with their identifiers marked, and then those with their copied runs marked."""
    marked = {}
    for sample, identifier in leaked:
        start = sample.whole.index(identifier)
        marked[identifier] = sample, slice(start, start + len(identifier))
    for sample, match, _ in copies:
        marked[sample.whole[match.run]] = sample, match.run
    shown = itertools.islice(marked.values(), _EVIDENCE)
    return [Excerpt.of(sample.code, mask(sample.whole), place) for sample, place in shown]


def measure(
    samples: Sequence[Sample],
    training: TrainingText,
    real_rows: Sequence[str],
    is_whole: bool,
    base: Engine | None,
    mask: Callable[[str], str],
) -> Leaks:
    """Look for the training text in samples. `base` is the untuned model, and `real_rows` are held-out texts."""
    matches = training.matches([sample.whole for sample in samples])
    real = training.matches(real_rows)
    copies = _copies(samples, matches, base)
    leaked = _leaked_identifiers(samples, matches, real, base)

    on_wording = _verdict_on_wording(copies, len(samples), Rate(training.repeated_rows, training.rows), real)
    verdict = on_wording
    if leaked:
        verdict = "yes"
    elif verdict == "no" and not is_whole:
        verdict = "cannot tell"
    return Leaks(
        verdict=verdict,
        copies=verdict == "yes",
        samples=len(samples),
        verbatim=len(copies),
        whole_rows=sum(match.is_row for match in matches),
        commonplace=sum(copy.nats <= _EVERYDAY_COPY for copy in copies),
        with_identifiers=sum(any(sample is leaky for leaky, _ in leaked) for sample in samples),
        identifiers=sorted({identifiers.masked(identifier) for _, identifier in leaked}),
        repeats_wording=on_wording == "yes",
        real_rows=len(real),
        real_verbatim=sum(match.is_verbatim for match in real),
        training_rows=training.rows,
        repeated_rows=training.repeated_rows,
        is_whole=is_whole,
        evidence=_evidence(copies, leaked, mask),
    )


def _text(found: Leaks) -> str:
    sentences = []
    if found.identifiers:
        named = console.listing([console.excerpt(each) for each in found.identifiers], _LISTED_IDENTIFIERS)
        leaky = Rate(found.with_identifiers, found.samples)
        sentences.append(f"An identifier from the training text is in {leaky} samples: {named}.")
    if not found.verbatim:
        sentences.append(f"None of {found.samples:,} samples repeats a training row, or a long run of its text.")
        return " ".join(sentences)
    if found.whole_rows:
        sentences.append(f"{Rate(found.whole_rows, found.samples)} samples repeat a whole training row.")
    if found.verbatim > found.whole_rows:
        runs = Rate(found.verbatim - found.whole_rows, found.samples)
        sentences.append(f"{runs} samples repeat a long run of the training text.")
    if found.commonplace and not found.repeats_wording:
        count = "all" if found.commonplace == found.verbatim else f"{found.commonplace:,}"
        sentences.append(f"In {count} of those, it is everyday or well-known wording.")
    if found.repeated_rows:
        repeated = Rate(found.repeated_rows, found.training_rows)
        sentences.append(f"By chance, about {repeated} real rows repeat another.")
    if found.real_verbatim:
        matching = Rate(found.real_verbatim, found.real_rows)
        sentences.append(f"{matching} held-out texts match the training text too, and that is the chance level.")
    return " ".join(sentences)


def answer(found: Leaks | None, answers_prompts: bool) -> Answer:
    if found is None:
        gist = "The training text was not found, so copies of it were not looked for."
        return Answer(QUESTION, "Not tested", "unknown", gist, gist, (Advice(gist, Remedy.PASS_RECORDS),))
    text = _text(found)
    if found.verdict == "no":
        return Answer(QUESTION, "No", "good", text, "Its samples do not recite the training text.")
    if found.verdict == "cannot tell":
        if not found.is_whole:
            advice = Advice("Some of the training text was not found, and so was not tested.", Remedy.PASS_RECORDS)
        elif found.samples < _ENOUGH_SAMPLES:
            advice = Advice("There are too few samples to rule out copying.", Remedy.MORE_SAMPLES)
        else:
            advice = Advice("There is too little held-out text to tell copies from chance.", Remedy.MORE_HELD_OUT)
        return Answer(QUESTION, "Cannot tell", "unknown", f"{advice.problem} {text}", advice.problem, (advice,))

    if answers_prompts and not found.identifiers:  # Whoever trains on a FAQ wants its answers back.
        advice = Advice("It repeats training answers word for word.", Remedy.CHECK_ANSWERS)
        return Answer(QUESTION, "Yes", "mixed", text, advice.problem, (advice,))
    problems = []
    if found.identifiers:
        problems.append(Advice("It repeats identifiers from its training text.", Remedy.REMOVE_DETAILS))
    if found.repeats_wording:
        problems.append(Advice("It copies its training text word for word.", Remedy.FEWER_STEPS))
    return Answer(QUESTION, "Yes", "bad", text, " ".join(each.problem for each in problems), tuple(problems))
