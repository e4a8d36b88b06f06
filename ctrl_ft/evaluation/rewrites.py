"""Does it rewrite? Held-out texts are given a competing code, in one plain pass as an export would do it."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from ctrl_ft.evaluation.advice import Advice, Remedy
from ctrl_ft.evaluation.answers import Answer
from ctrl_ft.evaluation.judge import Judge
from ctrl_ft.evaluation.rates import wilson_interval, with_interval
from ctrl_ft.evaluation.trial import Trial
from ctrl_ft.inference.engine import Engine
from ctrl_ft.rewriting import edits, rewriter
from ctrl_ft.settings import config

QUESTION = "Does it rewrite?"

_EXAMPLES = 6
_TAKEN = 0.6  # The share of rewrites that must take the code.
_KEPT = 0.5  # The share of their words that rewrites must keep.


@dataclass(frozen=True)
class Rewrites:
    texts: int
    took_the_code: float
    had_it_before: float  # What the judge finds in the same texts, unchanged.
    kept: float  # The mean share of the words.
    lost_content: float
    examples: list[tuple[str, list[tuple[str, str]]]]  # A code, and the changes that it made.


def measure(engine: Engine, judge: Judge, trial: Trial, mask: Callable[[str], str]) -> Rewrites | None:
    """Rewrite the longest sentence of each held-out text, since one pass takes one sentence."""
    asked = [
        (max(edits.sentences(text.strip()), key=len), (rivals[at % len(rivals)],))
        for column, names in trial.competing.items()
        for name in (names if column not in engine.source.codes.numbers else ())
        if (rivals := [other for other in names if other != name])
        for at, text in enumerate(filter(str.strip, trial.held_texts[name]))
    ]
    if not asked:
        return None
    written = [
        each.text.strip()
        for each in rewriter.generate_rewrites(engine.source, engine.finish, asked, config.Rewording())
    ]
    rows = [(source, code, text) for (source, (code,)), text in zip(asked, written, strict=True)]
    shown = rows[:: max(1, len(rows) // _EXAMPLES)][:_EXAMPLES]
    return Rewrites(
        len(rows),
        statistics.fmean(judge.seen_as(code, [text]) == [code] for _, code, text in rows),
        statistics.fmean(judge.seen_as(code, [source]) == [code] for source, code, _ in rows),
        statistics.fmean(edits.share_kept(source, text) for source, _, text in rows),
        statistics.fmean(bool(edits.lost(source, text)) for source, _, text in rows),
        [(code, edits.changes(mask(source), mask(text))) for source, code, text in shown],
    )


def answer(found: Rewrites) -> Answer:
    """The answer is never "Yes", since nothing here tests whether a rewrite still means what its source did."""
    low, high = wilson_interval(found.took_the_code * found.texts, found.texts)
    text = (
        f"Of {found.texts:,} held-out sentences, {with_interval(found.took_the_code, low, high)} took another code in "
        f"one pass, and {found.had_it_before:.0%} seemed to have it before. They kept {found.kept:.0%} of their words, "
        f"and {found.lost_content:.0%} lost a name, a number or most of the text. Their meaning was not checked, and "
        "a classifier like this judge chose the training pairs, so read the rewrites yourself."
    )
    if high < _TAKEN or found.kept < _KEPT:
        gist = "Many rewrites miss the code or lose the text."
        return Answer(QUESTION, "No", "bad", text, gist, (Advice(gist, Remedy.MORE_REWRITE_STEPS),))
    gist = "The meaning of rewrites was not checked."
    return Answer(QUESTION, "Cannot tell", "unknown", text, gist, (Advice(gist, Remedy.READ_REWRITES),))
