"""Turn drafts into training pairs, and tell from the drafts what a rewrite must keep under each code."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from ctrl_ft.control.codes import Codes
from ctrl_ft.labelling.encoder import Encoder
from ctrl_ft.labelling.entailment import Entailment
from ctrl_ft.rewriting import content, edits
from ctrl_ft.rewriting.judging import FOLLOWS, SURE, TAKEN, Candidate, Judge, Verdict, similarities
from ctrl_ft.rewriting.pairs import Pair
from ctrl_ft.rewriting.sentences import Task

_LENGTHS = (0.6, 1.6)  # The least and the most for a draft, as a share of its sentence's.
_MOST_KEPT = 0.7  # Of the words, unless a draft surely has its codes. A model that learns timid drafts only copies.
_MOST_NEGATIONS = 0.15  # The share of the rewrites between styles that change a negation. Sentiment changes far more.
_LEAST_SIMILARITY = 0.65  # The median for rewrites between styles. Between topics it is far less.
_MOST_MEASURED = 1000  # Rewrites of a column.
_MOST_ENTAILED = 100  # Rewrites under a code, for the measures of entailment.
_USUALLY = 0.6  # An entailment is demanded under a code if this share of its rewrites has it.

Drafted = tuple[Task, Sequence[str]]


def style_codes(codes: Codes, rewrites: Sequence[Candidate], encoder: Encoder | None) -> list[str]:
    """The codes of the columns that are about style: those in which a rewrite keeps the meaning of its source."""
    found: list[str] = []
    for names in codes.competing.values():
        own = [rewrite for rewrite in rewrites if set(rewrite.codes) <= set(names)][:_MOST_MEASURED]
        if not own:
            continue
        negations = statistics.fmean(bool(content.changed_negation(each.source, each.text)) for each in own)
        similarity = statistics.median(1 if each is None else each for each in similarities(encoder, own))
        if negations <= _MOST_NEGATIONS and similarity >= _LEAST_SIMILARITY:
            found += names
    return found


def entailing_codes(
    codes: Iterable[str],
    rewrites: Sequence[Candidate],
    entailment: Entailment,
    pair_of: Callable[[Candidate], tuple[str, str]],
) -> tuple[str, ...]:
    """Those of the codes whose rewrites usually have an entailment. `pair_of` gives its premise and hypothesis.

    A polite rewrite omits the insults, and a poetic one adds images. In another language than English, neither holds.
    """
    found = []
    for code in codes:
        own = [rewrite for rewrite in rewrites if rewrite.codes == (code,)]
        spread = own[:: 1 + len(own) // _MOST_ENTAILED]
        follows = [probability >= FOLLOWS for probability in entailment(list(map(pair_of, spread)))]
        if follows and statistics.fmean(follows) >= _USUALLY:
            found.append(code)
    return tuple(found)


def _candidates(drafted: Iterable[Drafted]) -> list[tuple[Task, Candidate]]:
    """The distinct drafts that differ from their sentence, and have about its length."""
    shortest, longest = _LENGTHS
    return [
        (task, Candidate(task.sentence, task.new, draft))
        for task, drafts in drafted
        for draft in dict.fromkeys(drafts)
        if shortest <= len(draft) / len(task.sentence) <= longest and edits.share_kept(task.sentence, draft) < 1
    ]


def successful(judge: Judge, drafted: Sequence[Drafted]) -> list[Candidate]:
    """The drafts that have taken their codes, whatever they have kept."""
    candidates = [candidate for _, candidate in _candidates(drafted)]
    probabilities = judge.probabilities([(each.text, each.codes) for each in candidates])
    return [each for each, probability in zip(candidates, probabilities, strict=True) if probability >= SURE]


def pairs_from(judge: Judge, drafted: Sequence[Drafted]) -> list[Pair]:
    """The pairs that the best draft of each sentence gives, if it keeps the content and has moved towards its codes.

    The draft is the source and the real sentence is the target, so that the model learns the user's own style. A draft
    that has taken its codes is a target too.
    """
    candidates = _candidates(drafted)
    verdicts = judge([candidate for _, candidate in candidates])
    best: dict[Task, tuple[str, Verdict]] = {}
    for (task, candidate), verdict in zip(candidates, verdicts, strict=True):
        is_bold = verdict.probability >= SURE or edits.share_kept(task.sentence, candidate.text) <= _MOST_KEPT
        is_the_best = task not in best or verdict.rank > best[task][1].rank
        if is_bold and is_the_best and not verdict.fault:
            best[task] = candidate.text, verdict

    pairs = []
    before = judge.probabilities([(task.sentence, task.new) for task in best])
    for (task, (draft, verdict)), probability in zip(best.items(), before, strict=True):
        if verdict.probability <= probability:
            continue
        pairs.append(Pair(draft, task.old, task.sentence))
        if verdict.probability >= TAKEN:
            pairs.append(Pair(task.sentence, task.new, draft))
    return pairs
