"""Does it resemble the real text? Whole samples are set beside real rows, for their lengths, ends and words."""

import collections
import dataclasses
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from scipy.stats import mannwhitneyu

from ctrl_ft.evaluation import repetition
from ctrl_ft.evaluation.advice import Advice, Remedy
from ctrl_ft.evaluation.answers import Answer, News
from ctrl_ft.evaluation.judge import TextsByCode
from ctrl_ft.evaluation.rates import Rate
from ctrl_ft.evaluation.repetition import Overuse
from ctrl_ft.evaluation.samples import Sample
from ctrl_ft.text import variety, words
from ctrl_ft.text.separability import separability

QUESTION = "Does it resemble the real text?"

_FEWEST_TEXTS = 20  # Of samples and of real texts, for the classifier's five folds.
_BEYOND_CHANCE = 0.01  # The p-value that a fault needs.
_LONGER = 1.25  # Times the mean length of real rows.
_SHORTER = 0.6  # Times the mean length of real rows. Sampling prefers short rows, so this is the laxer limit.
_ENDED = 0.85  # The share of samples that must end. They have room for 95% of real rows.
_COMMONER_OPENING = 0.25  # Over the share of real rows that open with the same word.
_MORE_LOOPS = 0.1  # Over the share of real texts that loop.
_MORE_REPEATS = 0.15  # Under real text's share of distinct word pairs.
_TOLD_APART = 0.9  # The AUC of a classifier that tells samples from real texts.
_LESS_FLUENT = 1.5  # Times the perplexity of real text.
_LISTED_WORDS = 3

Fault = Literal["overused", "loops", "unended", "garbled", "told apart", "long", "short", "alike"]


class _Meaning(NamedTuple):
    sentence: str
    is_serious: bool
    is_from_guidance: bool  # Whether guidance is the usual cause. Otherwise the model has not learned enough.


_FAULTS: dict[Fault, _Meaning] = {
    "overused": _Meaning("Samples overuse some words.", is_serious=False, is_from_guidance=True),
    "loops": _Meaning("Samples loop, and repeat themselves.", is_serious=True, is_from_guidance=True),
    "unended": _Meaning("Many samples never end.", is_serious=True, is_from_guidance=True),
    "garbled": _Meaning("Samples are much less fluent than real text.", is_serious=True, is_from_guidance=False),
    "told apart": _Meaning("Samples are easy to tell from real text.", is_serious=True, is_from_guidance=False),
    "long": _Meaning("Samples are longer than real texts.", is_serious=False, is_from_guidance=True),
    "short": _Meaning("Samples stop well before real texts do.", is_serious=False, is_from_guidance=True),
    "alike": _Meaning("Samples open alike.", is_serious=False, is_from_guidance=True),
}


@dataclass(frozen=True)
class Likeness:
    faults: list[Fault]
    samples: int
    separability: float  # The area under the ROC curve of a classifier that tells samples from real texts.
    overused: list[Overuse] = field(default_factory=list)  # At most one word for each code.
    loops: float = 0.0  # The share of samples that loop.
    real_loops: float = 0.0
    words: float | None = None  # This is a mean. It and the rest are None for passages of long documents.
    real_words: float | None = None
    ended: float | None = None
    is_overuse_tested: bool = True
    opening: str | None = None  # The word that most exceeds its real share of first words.
    opening_share: float | None = None
    real_opening_share: float | None = None


def _inside(text: str) -> str:
    """The text without its first and last words, which tell a passage from a sample only by where it was cut."""
    found = list(words.WORD.finditer(text))
    return text[found[2].start() : found[-2].end()] if len(found) > 4 else text


def _commonest_opening(texts: Sequence[str], real: Sequence[str]) -> tuple[str, Rate, Rate]:
    """The first word that most exceeds its real share, with its rate in the samples and in real texts."""
    ours, theirs = (collections.Counter("".join(words.tokens(text)[:1]) for text in some) for some in (texts, real))
    word = max(ours, key=lambda word: ours[word] / len(texts) - theirs[word] / len(real))
    return word, Rate(ours[word], len(texts)), Rate(theirs[word], len(real))


def _with_form(found: Likeness, samples: Sequence[Sample], real: Sequence[str]) -> Likeness:
    """Add the lengths, ends and openings of rows. A fault must be both large and beyond chance."""
    texts = [sample.text for sample in samples]
    lengths = [len(words.split(text)) for text in texts]
    real_lengths = [len(words.split(text)) for text in real]
    mean, real_mean = statistics.fmean(lengths), statistics.fmean(real_lengths)
    lengths_differ = mannwhitneyu(lengths, real_lengths).pvalue < _BEYOND_CHANCE
    ended = Rate(sum(sample.is_ended for sample in samples), len(samples))
    word, opened, really_opened = _commonest_opening(texts, real)
    tests: dict[Fault, bool] = {
        "unended": ended.interval[1] < _ENDED,
        "long": lengths_differ and mean > _LONGER * real_mean,
        "short": lengths_differ and mean < _SHORTER * real_mean,
        "alike": opened.interval[0] > really_opened.share + _COMMONER_OPENING,
    }
    return dataclasses.replace(
        found,
        faults=found.faults + [fault for fault, is_found in tests.items() if is_found],
        words=mean,
        real_words=real_mean,
        ended=ended.share,
        opening=word,
        opening_share=opened.share,
        real_opening_share=really_opened.share,
    )


def _overuse(code: str, samples: Sequence[Sample], real: Sequence[str]) -> Overuse | None:
    """An overused word of a code. Answers are compared with their own references, since prompts set their words."""
    distinct = {sample.cue: sample for sample in samples if sample.cue.answer is not None}
    if not distinct:
        return repetition.overused_word(code, [sample.text for sample in samples], real)
    answers = [sample.text for sample in distinct.values()]
    return repetition.overused_word(code, answers, [f"{cue.text} {cue.answer}" for cue in distinct])


def _repeats_more(texts: Sequence[str], real: Sequence[str]) -> bool:
    """Whether samples repeat pairs of words more than real texts do, though not back to back."""
    ours, theirs = ([variety.distinct_pairs([text]) or 1.0 for text in some] for some in (texts, real))
    is_large = statistics.fmean(ours) < statistics.fmean(theirs) - _MORE_REPEATS
    return is_large and bool(mannwhitneyu(ours, theirs).pvalue < _BEYOND_CHANCE)


def measure(samples: Sequence[Sample], real: TextsByCode, are_rows: bool) -> Likeness | None:
    """Compare samples with real texts of the same codes. Returns None if either are too few."""
    by_code = {code: [sample for sample in samples if sample.code == code] for code in real}
    # The classifier gets as many of each code on either side, so that it cannot tell them apart by their codes.
    pairs = [pair for code in real for pair in zip(by_code[code], real[code], strict=False)]
    if len(pairs) < _FEWEST_TEXTS:
        return None
    trim = str.strip if are_rows else _inside
    told_apart = separability([trim(sample.text) for sample, _ in pairs], [trim(text) for _, text in pairs])

    texts = [sample.text for sample in samples]
    all_real = [text for of_code in real.values() for text in of_code]
    overused = list(filter(None, (_overuse(code, by_code[code], real[code]) for code in real)))
    looping, really_looping = (Rate(sum(map(repetition.loops, some)), len(some)) for some in (texts, all_real))
    has_loops = looping.share >= really_looping.share + _MORE_LOOPS and looping.p_value(really_looping) < _BEYOND_CHANCE
    tests: dict[Fault, bool] = {
        "overused": bool(overused),
        "loops": has_loops or _repeats_more(texts, all_real),
        "told apart": told_apart > _TOLD_APART,
    }
    faults = [fault for fault, is_found in tests.items() if is_found]
    found = Likeness(faults, len(samples), told_apart, overused, looping.share, really_looping.share)
    has_too_few = all(len(by_code[code]) < repetition.FEWEST_FOR_OVERUSE for code in real)
    found = dataclasses.replace(found, is_overuse_tested=not has_too_few)
    return _with_form(found, samples, all_real) if are_rows else found


def with_fluency(found: Likeness, perplexity: float | None, real_perplexity: float | None) -> Likeness:
    """Add the fault of samples that another model finds far less likely than real text."""
    if perplexity and real_perplexity and perplexity > _LESS_FLUENT * real_perplexity:
        return dataclasses.replace(found, faults=[*found.faults, "garbled"])
    return found


def masked(found: Likeness, mask: Callable[[str], str]) -> Likeness:
    """Mask the words that the figures quote."""
    overused = [dataclasses.replace(each, word=mask(each.word)) for each in found.overused]
    return dataclasses.replace(found, overused=overused, opening=found.opening and mask(found.opening))


def _evidence(found: Likeness) -> list[str]:
    sentences = [
        f'"{each.word}" is in {each.samples.share:.0%} of the samples of {each.code}, and in {each.real.share:.0%} of '
        "its real texts."
        for each in found.overused[:_LISTED_WORDS]
    ]
    if not found.is_overuse_tested:
        sentences.append(f"Overused words were not looked for, which takes --samples {repetition.FEWEST_FOR_OVERUSE}.")
    if "loops" in found.faults and found.loops:
        sentences.append(f"{found.loops:.0%} of the samples loop, and {found.real_loops:.0%} of real texts.")
    if "alike" in found.faults:
        sentences.append(
            f'"{found.opening}" opens {found.opening_share:.0%} of the samples, and {found.real_opening_share:.0%} of '
            "real texts."
        )
    if found.words is not None:
        sentences.append(
            f"Samples have {found.words:,.1f} words and real texts {found.real_words:,.1f}, and {found.ended:.0%} of "
            f"{found.samples:,} samples end by themselves."
        )
    sentences.append(
        f"A classifier tells samples from real texts with an AUC of {found.separability:.2f}, where 0.5 is never "
        "and 1 is always."
    )
    return sentences


def _advice(fault: Fault, is_guided: bool) -> Advice:
    meaning = _FAULTS[fault]
    if is_guided and meaning.is_from_guidance:
        return Advice(meaning.sentence, Remedy.NO_GUIDANCE)
    return Advice(meaning.sentence, Remedy.LARGER_BASE)


def answer(found: Likeness | None, is_guided: bool) -> Answer:
    if found is None:
        gist = "There are too few texts to compare samples with real ones."
        advice = Advice(gist, Remedy.MORE_SAMPLES)
        return Answer(QUESTION, "Cannot tell", "unknown", f"It takes {_FEWEST_TEXTS} of each.", gist, (advice,))
    if not found.faults:
        gist = "Samples resemble the real text. No test tells whether they make sense, so read some."
        return Answer(QUESTION, "Yes", "good", " ".join(_evidence(found)), gist)
    gist = " ".join(_FAULTS[fault].sentence for fault in found.faults)
    news: News = "bad" if any(_FAULTS[fault].is_serious for fault in found.faults) else "mixed"
    text = " ".join([gist, *_evidence(found)])
    return Answer(QUESTION, "No", news, text, gist, tuple(_advice(fault, is_guided) for fault in found.faults))
