"""Make the pairs that rewriting is learned from, with a model that has learned to fill in blanks."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from ctrl_ft.control.conditions import Condition, Labelled
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import Request
from ctrl_ft.labelling.labeller import Labeller
from ctrl_ft.rewriting import edits
from ctrl_ft.rewriting.pairs import Pair
from ctrl_ft.rewriting.rewriter import Asked, Draft, Rewriter, generate_rewrites
from ctrl_ft.rewriting.sentences import Sentences
from ctrl_ft.settings import config

_DRAFTS = 3  # For each sentence.
_SAMPLING = config.Sampling(temperature=0.7, guidance=1, max_tokens=1024)
_SURE = 0.9  # The least probability of the new codes in a draft that is kept, unless real rows get less.
_CANDIDATES = 2  # Of so many sentences, the one whose words are most distinctive for its length is tried.
_NAMED_TOO = 0.3  # The chance that a pair also names a code that stays.


def _source(
    sentences: Sentences, random: np.random.Generator, order: np.ndarray, number: int
) -> tuple[Labelled, Condition]:
    """The sentence to rewrite as pair `number`, and those of its codes that are to be replaced."""

    def score(candidate: tuple[Labelled, Condition]) -> float:
        odds = sentences.evidence(*candidate)
        return float(odds.max() / len(odds) ** 0.5)

    rows = [sentences.rows[order[(number * _CANDIDATES + turn) % len(order)]] for turn in range(_CANDIDATES)]
    return max([(row, sentences.to_change(row, random)) for row in rows], key=score)


def _best_rewrites(
    rewriter: Rewriter, labeller: Labeller, wanted: Sequence[Asked], requests: Sequence[Request]
) -> dict[Asked, str]:
    """For each sentence and its new codes, the text of its best draft, if any is good enough to learn from."""
    # Judging takes the model longer than generating did, so drafts that plainly fail are dropped first.
    hopeful, their_requests = [], []
    for (source, condition), request in zip(wanted, requests, strict=True):
        if request.text.strip() != source and not edits.lost(source, request.text) and "_" not in request.text:
            hopeful.append((source, condition))
            their_requests.append(request)
    good: dict[Asked, list[Draft]] = {asked: [] for asked in hopeful}
    for asked, draft in zip(hopeful, rewriter.judged(hopeful, their_requests), strict=True):
        usual = min(labeller.typical.get(code, 1) for code in asked[1])
        if draft.probability >= min(_SURE, usual) and not draft.fault:
            good[asked].append(draft)
    return {asked: max(drafts, key=lambda draft: draft.score).text for asked, drafts in good.items() if drafts}


def pairs(
    engine: Engine, labeller: Labeller, sentences: Sentences, rounds: Sequence[range], seed: int
) -> Iterator[list[Pair]]:
    """Yield the pairs of each round: each sentence with its best rewrite, if that is good enough, both ways round."""
    codes = engine.source.codes
    rewriter = Rewriter(engine.source, labeller, engine.finish, engine.score)
    order = np.random.default_rng([seed, 6]).permutation(len(sentences.rows))
    for numbers in rounds:
        random = np.random.default_rng([seed, 7, numbers.start])
        named_codes = {}  # Those that a pair asks for on the way there, and on the way back.
        blanked, wanted = [], []
        for number in numbers:
            row, old = _source(sentences, random, order, number)
            new = [str(random.choice(sentences.competing[code])) for code in old]
            staying = [code for code in row.codes if code not in old]
            named = [code for code in staying if code in sentences.competing and random.random() < _NAMED_TOO]
            condition = codes.ordered([*new, *staying])
            named_codes[row.text, condition] = codes.ordered([*new, *named]), codes.ordered([*old, *named])
            blanked += [(sentences.blanked(row, old, random), condition) for _ in range(_DRAFTS)]
            wanted += [(row.text, condition)] * _DRAFTS
        sampling = dataclasses.replace(_SAMPLING, seed=int(random.integers(2**31)))
        requests = generate_rewrites(engine.source, engine.finish, blanked, sampling)
        made = []
        for (source, condition), rewrite in _best_rewrites(rewriter, labeller, wanted, requests).items():
            there, back = named_codes[source, condition]
            made += [Pair(source, there, rewrite), Pair(rewrite, back, source)]
        yield made
