"""Does it rewrite? Held-out texts are given a competing code, in one plain pass as an export would do it."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from ctrl_ft.evaluation.judge import Judge, wilson_interval
from ctrl_ft.evaluation.readings import masked
from ctrl_ft.evaluation.trial import Trial
from ctrl_ft.inference.engine import Engine
from ctrl_ft.rewriting import edits, rewriter
from ctrl_ft.settings import config

QUESTION = "Does it rewrite?"
_EXAMPLES, _TAKEN, _KEPT = 6, 0.6, 0.5


@dataclass(frozen=True)
class Rewrites:
    texts: int
    took_the_code: float
    had_it_before: float  # What the judge finds in the same texts, unchanged.
    kept: float  # The mean share of the words.
    lost_content: float
    examples: list[tuple[str, list[tuple[str, str]]]]  # A code, and the changes that it made.


def measure(engine: Engine, judge: Judge, trial: Trial) -> Rewrites | None:
    """A text is cut to its longest sentence, since that is what a pass takes."""
    asked = [
        (max(edits.sentences(text.strip()), key=len), (rivals[at % len(rivals)],))
        for column, names in trial.rivals.items()
        for name in (names if column not in engine.source.codes.numbers else ())
        if (rivals := [other for other in names if other != name])
        for at, text in enumerate(filter(str.strip, trial.held_texts[name]))
    ]
    if not asked:
        return None
    written = [each.text.strip() for each in rewriter.written(engine.source, engine.finish, asked, config.Rewording())]
    rows = [(source, code, text) for (source, (code,)), text in zip(asked, written, strict=True)]
    shown = rows[:: max(1, len(rows) // _EXAMPLES)][:_EXAMPLES]
    return Rewrites(
        len(rows),
        statistics.fmean(judge.seen_as(code, [text]) == [code] for _, code, text in rows),
        statistics.fmean(judge.seen_as(code, [source]) == [code] for source, code, _ in rows),
        statistics.fmean(edits.share_kept(source, text) for source, _, text in rows),
        statistics.fmean(bool(edits.lost(source, text)) for source, _, text in rows),
        [(code, edits.changes(masked(source), masked(text))) for source, code, text in shown],
    )


def answer(found: Rewrites) -> str:
    low, high = wilson_interval(round(found.took_the_code * found.texts), found.texts)
    verdict = (
        "No"
        if high < _TAKEN or found.kept < _KEPT
        else "Yes"
        if low > max(_TAKEN - 0.1, found.had_it_before)
        else "Partly"
    )
    return (
        f"{verdict}. Of {found.texts:,} held-out sentences, {found.took_the_code:.0%} ({low:.0%} to {high:.0%}) took "
        f"another code in one pass, and the judge saw that code in {found.had_it_before:.0%} before. They kept "
        f"{found.kept:.0%} of their words, and {found.lost_content:.0%} lost a name, a number or most of the text."
    )


def advice(found: Rewrites) -> Iterator[str]:
    if found.took_the_code < _TAKEN or found.kept < _KEPT:
        yield "Many rewrites miss the code or lose the text. Train with more --rewrite_steps, or on more short rows."
