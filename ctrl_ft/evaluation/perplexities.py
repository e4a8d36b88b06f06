"""How likely each code's held-out text is: before tuning, under that code, and under its rivals."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ctrl_ft.data.records.store import TRAIN, Record
from ctrl_ft.evaluation.trial import Trial
from ctrl_ft.inference.engine import Engine
from ctrl_ft.tokenizers.base import Ids

_WRONG_CODES = 3
_FADED = 1.03  # A loss may rise by this factor without a word.


@dataclass(frozen=True)
class CodeFigures:
    train_tokens: int
    perplexity: float | None
    perplexity_before: float | None
    perplexity_wrong_code: float | None
    perplexity_per_byte: float | None  # Unlike the others, it can be compared between tokenizers.
    scored_tokens: int
    scored_bytes: int
    is_earlier: bool  # Whether the model had the code before its last run, which had no text of it.
    column: str | None
    same_text_as: str | None


def log_probability(engine: Engine, codes: Sequence[str | None], passages: Sequence[Record]) -> float:
    """Of all the passages, after their prompts, as a mean over the codes."""
    added = [p.tokens[:end] for p in passages for end in (len(p.tokens), *(start for start, _ in p.prompts))]
    taken = [p.tokens[:end] for p in passages for _, end in p.prompts]
    totals = [
        engine.score([(code, ids) for code in codes for ids in passages_ids]).sum() for passages_ids in (added, taken)
    ]
    return float(totals[0] - totals[1]) / len(codes)


def _per(count: int, log_probability: float | None) -> float | None:
    return math.exp(min(-log_probability / count, 700)) if count and log_probability is not None else None


def perplexity(engine: Engine | None, texts: Sequence[Ids]) -> float | None:
    total = engine.score([(None, ids) for ids in texts]).sum() if engine else None
    return _per(sum(map(len, texts)), total)


def of_code(tuned: Engine, trial: Trial, name: str) -> CodeFigures:
    """All but the perplexity before tuning, which takes another model."""
    model, held, text, real = tuned.source, trial.held[name], trial.text, trial.for_the_judge
    scored = [passage.tokens[passage.scored()] for passage in held]
    tokens, size = sum(map(len, scored)), sum(len(model.tokenizer.decode(ids).encode()) for ids in scored)
    right = log_probability(tuned, [name], held)
    wrong = log_probability(tuned, trial.others(name)[:_WRONG_CODES] or [None], held)
    twins = (
        other for other in trial.others(name) if 2 * len(set(real[name]) & set(real[other])) > len(set(real[name]))
    )
    return CodeFigures(
        train_tokens=text.training[name].codes[name].tokens_in(TRAIN) if name in text.training else 0,
        perplexity=_per(tokens, right),
        perplexity_before=None,
        perplexity_wrong_code=_per(tokens, wrong),
        perplexity_per_byte=_per(size, right),
        scored_tokens=tokens,
        scored_bytes=size,
        is_earlier=name in text.earlier,
        column=model.codes.column_of.get(name),
        same_text_as=next(twins, None),
    )


def with_the_bases(base: Engine, trial: Trial, name: str, code: CodeFigures) -> CodeFigures:
    before = log_probability(base, [name if name in base.source.codes.prefixes else None], trial.held[name])
    return dataclasses.replace(code, perplexity_before=_per(code.scored_tokens, before))


def advice(codes: Mapping[str, CodeFigures]) -> Iterator[str]:
    for name, code in codes.items():
        if code.perplexity is None:
            yield f"{name} has no held-out text, so its perplexity is not measured. Give it more text."
        elif code.is_earlier:
            if code.perplexity_before and code.perplexity > code.perplexity_before**_FADED:
                change = f"from {code.perplexity_before:,.1f} to {code.perplexity:,.1f}"
                yield f"The last run had no text of {name}, whose perplexity rose {change}. Raise --replay."
        elif code.perplexity_before and code.perplexity > code.perplexity_before:
            yield f"Tuning made {name} worse on held-out text. Use fewer --steps or a lower --learning_rate."
