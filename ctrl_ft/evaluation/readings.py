"""The figures of one set of texts, real or generated: whether they match their codes, repeat themselves, or copy."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from ctrl_ft.evaluation.judge import Control, Judge
from ctrl_ft.evaluation.perplexities import perplexity
from ctrl_ft.evaluation.samples import Sample, texts_by_code
from ctrl_ft.inference.engine import Engine
from ctrl_ft.privacy.copies import Match, TrainingText
from ctrl_ft.text import variety
from ctrl_ft.tokenizers.base import Tokenizer

_SHOWN_CONTEXT = 120  # The most characters to show on either side of what an excerpt marks.


@dataclass(frozen=True)
class Excerpt:
    """A masked text, cut in three around what it is evidence of."""

    title: str
    before: str
    marked: str
    after: str

    @classmethod
    def of(cls, title: str, text: str, place: slice) -> Self:
        before, after = text[: place.start], text[place.stop :]
        if len(before) > _SHOWN_CONTEXT:
            before = f"...{before[-_SHOWN_CONTEXT:]}"
        if len(after) > _SHOWN_CONTEXT:
            after = f"{after[:_SHOWN_CONTEXT]}..."
        return cls(title, before, text[place], after)


@dataclass(frozen=True)
class Example:
    """A masked sample. Its text is cut in three around its longest copied run."""

    code: str
    prompt: str
    before: str
    copied: str
    after: str
    copied_tokens: int
    tokens: int
    is_copy: bool
    reference: str | None = None  # The real answer to a held-out prompt.

    @property
    def text(self) -> str:
        return self.before + self.copied + self.after


@dataclass(frozen=True)
class Reading:
    control: Control | None
    distinct_pairs: float | None
    fluency: float | None
    longest_copy: int
    copies: int
    empty: int  # Samples without any text, which are not judged.
    samples: list[Example]


def _example(sample: Sample, match: Match, tokenizer: Tokenizer, mask: Callable[[str], str]) -> Example:
    opening = len(sample.cue.opening)
    start, end = max(0, match.run.start - opening), max(0, match.run.stop - opening)
    whole = mask(sample.whole)  # A name may begin in the opening.
    text = whole[opening:]
    return Example(
        code=sample.code,
        prompt=whole[:opening] or mask(sample.cue.text),
        before=text[:start],
        copied=text[start:end],
        after=text[end:],
        copied_tokens=len(tokenizer.encode(sample.text[start:end])),
        tokens=len(tokenizer.encode(sample.text)),
        is_copy=match.is_copy,
        reference=sample.cue.answer and mask(sample.cue.answer),
    )


def read(
    samples: Sequence[Sample],
    tokenizer: Tokenizer,
    training: TrainingText,
    judge: Judge | None,
    mask: Callable[[str], str],
) -> Reading:
    """The figures of these samples, but for their fluency, which takes another model."""
    matches = training.matches([sample.whole for sample in samples])
    examples = [_example(sample, match, tokenizer, mask) for sample, match in zip(samples, matches, strict=True)]
    by_code = texts_by_code(samples, [sample.code for sample in samples])
    texts = [text for of_code in by_code.values() for text in of_code]
    return Reading(
        control=judge.verdict(by_code) if judge else None,
        distinct_pairs=variety.within_each(texts),
        fluency=None,
        longest_copy=max((example.copied_tokens for example in examples), default=0),
        copies=sum(example.is_copy for example in examples),
        empty=len(samples) - len(texts),
        samples=examples,
    )


def with_fluency(reading: Reading, samples: Sequence[Sample], reference: Engine) -> Reading:
    """Add the perplexity of the samples under the reference model."""
    encoded = [reference.source.tokenizer.encode(sample.whole) for sample in samples if sample.text.strip()]
    return dataclasses.replace(reading, fluency=perplexity(reference, encoded))
