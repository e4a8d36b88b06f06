"""Does it read like the real text? Whole samples are set beside real rows, for their lengths, ends and openings."""

import collections
import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy.stats import mannwhitneyu

from ctrl_ft.data.records.store import TRAIN, VALIDATION, Record
from ctrl_ft.evaluation.judge import wilson_interval
from ctrl_ft.evaluation.trial import Trial, write
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import Request
from ctrl_ft.privacy import identifiers, stand_ins
from ctrl_ft.text import words
from ctrl_ft.text.classifiers import separability

QUESTION = "Does it read like the real text?"
_LONGEST_ROW, _FEWEST_TEXTS, _REAL_ROWS = 256, 20, 400
_LONGER, _SHORTER, _ENDED, _COMMONER_OPENING, _TOLD_APART = 1.25, 0.6, 0.85, 0.25, 0.9
Fault = Literal["long", "short", "unended", "alike", "told apart"]
_FAULTS: dict[Fault, str] = {
    "long": "Samples run on, past where real texts end.",
    "short": "Samples stop well before real texts do.",
    "unended": "Many samples never end.",
    "alike": "Samples open alike.",
    "told apart": "Samples are easy to tell from real text.",
}


class Whole(NamedTuple):
    """Samples that had the room to end, as `generate` writes them, and real texts of the same codes."""

    samples: dict[str, list[Request]]
    real: dict[str, list[str]]
    are_rows: bool  # Or the real texts are passages of long documents, whose lengths and openings say nothing.


@dataclass(frozen=True)
class Likeness:
    faults: list[Fault]
    samples: int
    separability: float  # The area under the ROC curve of a classifier that tells samples from real texts.
    words: float | None = None  # The rest are of rows alone. This is a mean.
    real_words: float | None = None
    ended: float | None = None
    opening: str | None = None  # The word that most exceeds its real share of first words.
    opening_share: float | None = None
    real_opening_share: float | None = None


def _real(trial: Trial, name: str, length: int) -> list[Record]:
    """Held-out ones, and where those are few, training ones too."""
    count, text = max(len(trial.cues[name]), _REAL_ROWS // len(trial.cues)), trial.text
    held = text.held_out[name].sample(VALIDATION, name, count, length)
    more = text.training[name].sample(TRAIN, name, count, length) if name in text.training else []
    return [piece for pieces in (held, more) for piece in pieces[:: max(1, len(pieces) // count)]][:count]


def write_whole(engine: Engine, trial: Trial) -> Whole:
    tokenizer, sampling = engine.source.tokenizer, trial.sampling
    answers = {name: [piece.exchange()[1] for piece in _real(trial, name, _LONGEST_ROW)] for name in trial.cues}
    ended = [len(ids) for of_code in answers.values() for ids in of_code if len(ids) and ids[-1] in tokenizer.ends]
    if are_rows := 2 * len(ended) > sum(map(len, answers.values())):
        sampling = dataclasses.replace(sampling, max_tokens=min(2 * int(np.quantile(ended, 0.95)), 2 * _LONGEST_ROW))
    prompts = {name: [cue.prompt if cue.answer else "" for cue in cues] for name, cues in trial.cues.items()}
    most = None if are_rows else sampling.max_tokens
    real = {name: [tokenizer.decode(ids[:most]) for ids in of_code] for name, of_code in answers.items()}
    return Whole(write(engine, prompts, sampling), real, are_rows)


def _inside(text: str) -> str:
    """Without its first and last words, which tell a passage from a sample only by where it was cut."""
    found = list(words.WORD.finditer(text))
    return text[found[2].start() : found[-2].end()] if len(found) > 4 else text


def _commonest_opening(texts: Sequence[str], real: Sequence[str]) -> tuple[str, int, int]:
    """With how many of each begin with it."""
    ours, theirs = (collections.Counter("".join(words.tokens(text)[:1]) for text in some) for some in (texts, real))
    word = max(ours, key=lambda word: ours[word] / len(texts) - theirs[word] / len(real))
    return word, ours[word], theirs[word]


def compare(texts: Sequence[str], ended: int, real: Sequence[str], told_apart: float) -> Likeness:
    """A fault must be both large and beyond chance."""
    lengths, real_lengths = ([len(words.split(text)) for text in some] for some in (texts, real))
    mean, real_mean = statistics.fmean(lengths), statistics.fmean(real_lengths)
    differ = mannwhitneyu(lengths, real_lengths).pvalue < 0.01
    word, count, real_count = _commonest_opening(texts, real)
    found: dict[Fault, bool] = {
        "long": differ and mean > _LONGER * real_mean,
        "short": differ and mean < _SHORTER * real_mean,
        "unended": wilson_interval(ended, len(texts))[1] < _ENDED,
        "alike": wilson_interval(count, len(texts))[0] > real_count / len(real) + _COMMONER_OPENING,
        "told apart": told_apart > _TOLD_APART,
    }
    shown = identifiers.mask_in(word, identifiers.find(stand_ins.blanked(word)))
    shares = ended / len(texts), shown, count / len(texts), real_count / len(real)
    return Likeness([fault for fault in found if found[fault]], len(texts), told_apart, mean, real_mean, *shares)


def measure(whole: Whole) -> Likeness | None:
    """The classifier gets as many of each code on either side, so that it cannot tell them apart by their codes."""
    pairs = [pair for name in whole.real for pair in zip(whole.samples[name], whole.real[name], strict=False)]
    if len(pairs) < _FEWEST_TEXTS:
        return None
    trim = str.strip if whole.are_rows else _inside
    told_apart = separability([trim(sample.text) for sample, _ in pairs], [trim(text) for _, text in pairs])
    if not whole.are_rows:
        return Likeness(["told apart"] if told_apart > _TOLD_APART else [], len(pairs), told_apart)
    samples = [sample for of_code in whole.samples.values() for sample in of_code]
    ended, real = (
        sum(sample.finish_reason == "stop" for sample in samples),
        [t for some in whole.real.values() for t in some],
    )
    return compare([sample.text for sample in samples], ended, real, told_apart)


def answer(found: Likeness | None) -> str:
    if found is None:
        return "There are too few texts to tell. Pass more --samples, or more held-out text as --input."
    sentences = ["No." if found.faults else "Yes.", *map(_FAULTS.__getitem__, found.faults)]
    if found.words is not None:
        sentences += [
            f"Samples have {found.words:,.1f} words and real texts {found.real_words:,.1f}, and {found.ended:.0%} of "
            f"{found.samples:,} samples end by themselves.",
            f'"{found.opening}" opens {found.opening_share:.0%} of them, and {found.real_opening_share:.0%} of '
            "real ones.",
        ]
    return " ".join(
        [
            *sentences,
            f"A classifier tells the two apart with an AUC of {found.separability:.2f}: 0.5 is chance, and 1 always.",
        ]
    )


def advice(found: Likeness | None) -> Iterator[str]:
    for fault in found.faults if found else []:
        bolder = " and --top_k 0" * (fault in ("short", "told apart"))
        yield (
            f"{_FAULTS[fault]} Generate with --guidance 1{bolder}. If that mends it, train with --distill_steps 0. If "
            "not, train with --crossover 0, on more text, or from a --model that knows the language better."
        )
