"""Does it rewrite? Held-out sentences are given a competing code, in one greedy pass as an export would do it."""

import random
import statistics
from collections.abc import Callable
from dataclasses import dataclass

from ctrl_ft.evaluation.advice import Advice, Remedy
from ctrl_ft.evaluation.answers import Answer
from ctrl_ft.evaluation.judge import Judge, TextsByCode
from ctrl_ft.evaluation.rates import wilson_interval, with_interval
from ctrl_ft.evaluation.trial import Trial
from ctrl_ft.inference.engine import Engine
from ctrl_ft.labelling.entailment import Entailment
from ctrl_ft.rewriting import edits, judging, rewriter, segments
from ctrl_ft.rewriting.sentences import is_for_the_report
from ctrl_ft.settings import config

QUESTION = "Does it rewrite?"

_EXAMPLES = 6
_FEWEST_SENTENCES = 20  # Of a code, for the judge to learn from. With fewer in its half, it takes them all.
# The shares of the rewrites that must take the code and keep the content.
_GOOD = 0.6
_PARTLY = 0.35


@dataclass(frozen=True)
class Rewrites:
    texts: int
    took_the_code: float
    had_it_before: float  # What the judge finds in the same texts, unchanged.
    kept: float  # The mean share of the words.
    lost_content: float
    usable: float  # The share that changed, took the code and kept the content.
    examples: list[tuple[str, edits.Changes]]  # A code, and the changes that it made.
    is_kind_known: bool = True  # Whether training measured which codes are about style, and must keep the meaning.


def _unused_sentences(real: TextsByCode) -> TextsByCode:
    """Of each code, the real sentences that the judge of the training pairs was not fitted on."""
    found = {}
    for code, texts in real.items():
        sentences = [sentence for text in texts for sentence in segments.sentences(text)]
        unused = list(filter(is_for_the_report, sentences))
        found[code] = unused if len(unused) >= _FEWEST_SENTENCES else sentences
    return found


def _asked(engine: Engine, trial: Trial) -> list[rewriter.Asked]:
    """The longest sentence of each held-out text, since one pass takes one sentence, with a competing code."""
    asked: list[rewriter.Asked] = []
    for column, names in trial.competing.items():
        if column in engine.source.codes.numbers or len(names) == 1:
            continue
        for name in names:
            others = trial.others(name)
            for at, sentences in enumerate(filter(None, map(segments.sentences, trial.held_texts[name]))):
                asked.append((max(sentences, key=len), (others[at % len(others)],)))
    return asked


def measure(
    engine: Engine, judge: Judge, entailment: Entailment | None, trial: Trial, mask: Callable[[str], str]
) -> Rewrites | None:
    """Rewrite held-out sentences, and judge them by a labeller that had no part in choosing the training pairs."""
    asked = _asked(engine, trial)
    if not asked:
        return None
    requests = rewriter.generate_rewrites(engine.source, engine.finish, asked, config.Rewording())
    candidates = [judging.Candidate(*each, request.text.strip()) for each, request in zip(asked, requests, strict=True)]
    labeller = judge.of_the_same_columns(_unused_sentences(trial.for_the_judge)).labeller
    taught = engine.source.taught
    of_rewrites = judging.Judge(labeller, taught, entailment)
    verdicts = of_rewrites(candidates)
    kept = [edits.share_kept(each.source, each.text) for each in candidates]
    shown = random.Random(0).sample(candidates, min(_EXAMPLES, len(candidates)))
    return Rewrites(
        texts=len(candidates),
        took_the_code=statistics.fmean(verdict.probability >= judging.TAKEN for verdict in verdicts),
        had_it_before=statistics.fmean(before >= judging.TAKEN for before in of_rewrites.probabilities(asked)),
        kept=statistics.fmean(kept),
        lost_content=statistics.fmean(bool(verdict.fault) for verdict in verdicts),
        usable=statistics.fmean(verdict.is_good and share < 1 for verdict, share in zip(verdicts, kept, strict=True)),
        examples=[(code, edits.changes(mask(source), mask(text))) for source, (code,), text in shown],
        is_kind_known=taught.style_codes is not None,
    )


def answer(found: Rewrites) -> Answer:
    low, high = wilson_interval(found.usable * found.texts, found.texts)
    text = (
        f"Of {found.texts:,} held-out sentences, {with_interval(found.usable, low, high)} took another code in one "
        f"pass and kept their content. {found.took_the_code:.0%} took the code, where {found.had_it_before:.0%} seemed "
        f"to have it before, and {found.lost_content:.0%} lost a detail or the meaning. These checks miss some changes "
        "of meaning, so read the examples."
    )
    if found.usable >= _PARTLY and not found.is_kind_known:
        gist = "The model learned to swap words, which suits a sentiment and loses the meaning in a change of style."
        return Answer(QUESTION, "Partly", "mixed", f"{text} {gist}", gist, (Advice(gist, Remedy.READ_REWRITES),))
    if found.usable >= _GOOD and low >= _PARTLY:
        return Answer(QUESTION, "Yes", "good", text, "Most rewrites take the code and keep the content.")
    if found.usable >= _PARTLY:
        gist = "Many rewrites miss the code or lose content."
        return Answer(QUESTION, "Partly", "mixed", text, gist, (Advice(gist, Remedy.READ_REWRITES),))
    gist = "Most rewrites miss the code or lose content."
    return Answer(QUESTION, "No", "bad", text, gist, (Advice(gist, Remedy.BETTER_REWRITES),))
