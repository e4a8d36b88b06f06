"""Did it learn from the text? Each code's held-out text is scored before tuning, after it, and under other codes."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ctrl_ft.data.records.store import TRAIN, Record
from ctrl_ft.evaluation.advice import Advice, Remedy
from ctrl_ft.evaluation.answers import Answer, Verdict, news_of
from ctrl_ft.evaluation.trial import Trial
from ctrl_ft.inference.engine import Engine
from ctrl_ft.messages import console
from ctrl_ft.tokenizers.base import Ids

QUESTION = "Did it learn from the text?"

_WRONG_CODES = 3  # The most competing codes to score a text under.
_FADED = 1.03  # The loss of a code from an earlier run may rise by this factor.
_LARGEST_LOSS = 700  # The exponential of more would overflow.
_LISTED_CODES = 5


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


def log_probability(engine: Engine, codes: Sequence[str | None], passages: Sequence[Record]) -> float:
    """The log-probability of all the passages, after their prompts, as a mean over the codes."""
    added = [p.tokens[:end] for p in passages for end in (len(p.tokens), *(start for start, _ in p.prompts))]
    taken = [p.tokens[:end] for p in passages for _, end in p.prompts]
    totals = [engine.score([(code, ids) for code in codes for ids in texts]).sum() for texts in (added, taken)]
    return float(totals[0] - totals[1]) / len(codes)


def _perplexity_per(count: int, log_probability: float) -> float | None:
    return math.exp(min(-log_probability / count, _LARGEST_LOSS)) if count else None


def perplexity(engine: Engine, texts: Sequence[Ids]) -> float | None:
    """The perplexity of the texts under no code, or None if they are empty."""
    return _perplexity_per(sum(map(len, texts)), engine.score([(None, ids) for ids in texts]).sum())


def of_code(tuned: Engine, trial: Trial, name: str) -> CodeFigures:
    """The figures of a code, but for its perplexity before tuning, which takes another model."""
    model = tuned.source
    held = trial.held[name]
    training = trial.text.training.get(name)
    scored = [passage.tokens[passage.scored()] for passage in held]
    tokens = sum(map(len, scored))
    size = sum(len(model.tokenizer.decode(ids).encode()) for ids in scored)
    right = log_probability(tuned, [name], held)
    wrong = log_probability(tuned, trial.others(name)[:_WRONG_CODES] or [None], held)
    return CodeFigures(
        train_tokens=training.codes[name].tokens_in(TRAIN) if training else 0,
        perplexity=_perplexity_per(tokens, right),
        perplexity_before=None,
        perplexity_wrong_code=_perplexity_per(tokens, wrong),
        perplexity_per_byte=_perplexity_per(size, right),
        scored_tokens=tokens,
        scored_bytes=size,
        is_earlier=name in trial.text.earlier,
        column=model.codes.column_of.get(name),
    )


def with_the_bases(base: Engine, trial: Trial, name: str, code: CodeFigures) -> CodeFigures:
    """The figures of a code, with its perplexity under the base."""
    before = log_probability(base, [name if name in base.source.codes.prefixes else None], trial.held[name])
    return dataclasses.replace(code, perplexity_before=_perplexity_per(code.scored_tokens, before))


def _mean(perplexities: Sequence[float], tokens: Sequence[int]) -> float:
    """The perplexity of all the texts together."""
    loss = sum(math.log(each) * count for each, count in zip(perplexities, tokens, strict=True))
    return math.exp(loss / sum(tokens))


def _regressions(codes: Mapping[str, CodeFigures]) -> Iterator[Advice]:
    overfitted = []
    for name, code in codes.items():
        before, after = code.perplexity_before, code.perplexity
        if before is None or after is None or after <= before**_FADED:
            continue
        if code.is_earlier:
            change = f"from {before:,.1f} to {after:,.1f}"
            yield Advice(f"The last run had no text of {name}, whose perplexity rose {change}.", Remedy.MORE_REPLAY)
        else:
            overfitted.append(name)
    if overfitted:
        names = console.listing(overfitted, _LISTED_CODES)
        yield Advice(f"Tuning made the model worse on held-out text of {names}.", Remedy.FEWER_STEPS)


def answer(codes: Mapping[str, CodeFigures], is_tuned: bool) -> Answer:
    if not is_tuned:
        return Answer(QUESTION, "Not tested", "unknown", "This model has not been tuned. Evaluate a run of train.")
    if not any(code.perplexity for code in codes.values()):
        gist = "No text was held out, so what it learned was not tested."
        return Answer(QUESTION, "Not tested", "unknown", gist, gist, (Advice(gist, Remedy.MORE_HELD_OUT),))
    compared = [
        (code.perplexity_before, code.perplexity, code.scored_tokens)
        for code in codes.values()
        if code.perplexity_before and code.perplexity
    ]
    if not compared:
        gist = "The base model was not found, so what tuning added was not tested."
        return Answer(QUESTION, "Not tested", "unknown", gist, gist, (Advice(gist, Remedy.PASS_BASE),))

    befores, afters, tokens = zip(*compared, strict=True)
    before, after = _mean(befores, tokens), _mean(afters, tokens)
    advice = tuple(_regressions(codes))
    verdict: Verdict = "Yes"
    gist = "It predicts held-out text better than its base."
    if advice and after > before:
        verdict, gist = "No", "It predicts held-out text worse than its base."
    elif advice:
        verdict, gist = "Partly", "It predicts some held-out text worse than its base."
    elif after >= before:
        verdict, gist = "No", "It predicts held-out text no better than its base."
        advice = (Advice(gist, Remedy.MORE_STEPS),)
    text = f"Its perplexity on held-out text went from {before:,.1f} before tuning to {after:,.1f}. Lower is better."
    unscored = [name for name, code in codes.items() if code.perplexity is None]
    if unscored:
        text += f" There is no held-out text of {console.listing(unscored, _LISTED_CODES)}."
    return Answer(QUESTION, verdict, news_of(verdict), text, gist, advice)
