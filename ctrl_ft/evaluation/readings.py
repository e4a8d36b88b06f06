"""The figures of one set of texts, real or written: whether they match their codes, repeat themselves, or copy."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ctrl_ft.evaluation import copying, variety
from ctrl_ft.evaluation.judge import Judge, TextsByCode, Verdict
from ctrl_ft.evaluation.perplexities import perplexity
from ctrl_ft.evaluation.trial import Cue
from ctrl_ft.inference.engine import Engine
from ctrl_ft.privacy import identifiers, stand_ins
from ctrl_ft.weights.pretrained import Pretrained


@dataclass(frozen=True)
class Example:
    """The text is cut in three around its longest copied run."""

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
    control: Verdict | None
    distinct_pairs: float | None
    fluency: float | None
    longest_copy: int
    copies: int
    empty: int  # Samples without any text, which are not judged.
    samples: list[Example]


def whole_texts(texts: TextsByCode, cues: Mapping[str, Sequence[Cue]]) -> list[tuple[str, Cue, str, str]]:
    """Each with its code, its cue, and the start of it that its cue gave. An answer stands apart from its prompt."""
    flat = (
        (code, cue, text) for code, of_code in texts.items() for cue, text in zip(cues[code], of_code, strict=False)
    )
    return [(code, cue, cue.text if cue.answer is None else "", text) for code, cue, text in flat]


def masked(text: str) -> str:
    """A report gets passed on."""
    return identifiers.mask_in(text, identifiers.find(stand_ins.blanked(text)))


def read(
    texts: TextsByCode,
    cues: Mapping[str, Sequence[Cue]],
    model: Pretrained,
    training: copying.TrainingText,
    judge: Judge | None,
    reference: Engine | None,
) -> Reading:
    flat, encode, samples = whole_texts(texts, cues), model.tokenizer.encode, []
    for (code, cue, begun, text), match in zip(flat, training.matches([a + b for *_, a, b in flat]), strict=True):
        start, end = (max(0, at - len(begun)) for at in (match.run.start, match.run.stop))
        counts = len(encode(text[start:end])), len(encode(text))
        text, prompt, answer = masked(text), masked(cue.text), cue.answer and masked(cue.answer)
        samples.append(Example(code, prompt, text[:start], text[start:end], text[end:], *counts, match.is_copy, answer))
    written = {code: [text for text in of_code if text.strip()] for code, of_code in texts.items()}
    every = [text for of_code in written.values() for text in of_code]
    return Reading(
        control=judge.verdict(written) if judge else None,
        distinct_pairs=variety.within_each(every),
        fluency=perplexity(reference, list(map(reference.source.tokenizer.encode, every)) if reference else []),
        longest_copy=max((sample.copied_tokens for sample in samples), default=0),
        copies=sum(sample.is_copy for sample in samples),
        empty=len(samples) - len(every),
        samples=samples,
    )


def _about_fluency(samples: float, real: float) -> Iterator[str]:
    found = f"than real text (perplexity {samples:,.0f} against {real:,.0f})"
    if samples > 1.5 * real:
        yield f"Samples are much less fluent {found}. Lower --guidance or --temperature, or train longer."
    elif samples < 0.4 * real:
        yield f"Samples are much more predictable {found}. For bolder ones, raise --temperature or pass --top_k 0."


def advice(real: Reading, written: Reading) -> Iterator[str]:
    if written.distinct_pairs and written.distinct_pairs < (real.distinct_pairs or 1) - 0.1:
        yield "Samples repeat themselves more than real text does. Lower --guidance, or pass --penalty 1.2."
    if written.fluency and real.fluency:
        yield from _about_fluency(written.fluency, real.fluency)
