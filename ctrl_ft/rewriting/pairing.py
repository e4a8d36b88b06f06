"""Make the pairs that rewriting is learned from, with a model that has learned to fill in blanks."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from ctrl_ft.control.conditions import Labelled
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.labeller import Labeller
from ctrl_ft.rewriting import edits
from ctrl_ft.rewriting.pairs import Pair
from ctrl_ft.rewriting.rewriter import Draft, Rewriter, written
from ctrl_ft.rewriting.sentences import Sentences
from ctrl_ft.settings import config

_DRAFTS, _SAMPLING = 3, config.Sampling(temperature=0.7, guidance=1, max_tokens=1024)
_SURE = 0.9  # The least probability of the new codes in a draft that is kept.
_CANDIDATES = 2  # Of so many sentences, the one whose words tell most for its length is tried.
_NAMED_TOO = 0.3  # The chance that a pair also names a code that stays.


def _source(
    sentences: Sentences, random: np.random.Generator, order: np.ndarray, number: int
) -> tuple[Labelled, Sequence[str]]:
    """With the codes that it is to lose."""
    rows = [sentences.rows[order[(number * _CANDIDATES + turn) % len(order)]] for turn in range(_CANDIDATES)]
    candidates = [(row, sentences.to_change(row, random)) for row in rows]
    return max(candidates, key=lambda each: (odds := sentences.evidence(*each)).max() / len(odds) ** 0.5)


def pairs(engine: Engine, sentences: Sentences, rounds: Sequence[range], seed: int) -> Iterator[list[Pair]]:
    """For each round, the best draft of each sentence if it is good enough, both ways round."""
    codes = engine.source.codes
    rewriter = Rewriter(engine.source, Labeller(engine.source, sentences.rows, engine.score), engine.finish)
    order = np.random.default_rng([seed, 6]).permutation(len(sentences.rows))
    for numbers in rounds:
        random, changes, blanked, wanted = np.random.default_rng([seed, 7, numbers.start]), {}, [], []
        for number in numbers:
            row, old = _source(sentences, random, order, number)
            new = [str(random.choice(sentences.rivals[code])) for code in old]
            staying = [code for code in row.codes if code not in old]
            named = [code for code in staying if code in sentences.rivals and random.random() < _NAMED_TOO]
            changes[row.text, condition := codes.ordered([*new, *staying])] = [*new, *named], [*old, *named]
            blanked += [(sentences.blanked(row, old, random), condition) for _ in range(_DRAFTS)]
            wanted += [(row.text, condition)] * _DRAFTS
        requests = written(
            engine.source, engine.finish, blanked, dataclasses.replace(_SAMPLING, seed=int(random.integers(2**31)))
        )
        # Judging takes the model longer than writing did, so drafts that plainly fail are dropped first.
        hopeful = [
            (asked, request)
            for asked, request in zip(wanted, requests, strict=True)
            if request.text.strip() != asked[0] and not edits.lost(asked[0], request.text) and "_" not in request.text
        ]
        good = collections.defaultdict[tuple[str, tuple[str, ...]], list[Draft]](list)
        for (asked, _), draft in zip(
            hopeful, rewriter.judged([a for a, _ in hopeful], [r for _, r in hopeful]), strict=True
        ):
            good[asked] += [draft] * (draft.probability >= _SURE and not draft.fault)
        best = {asked: max(drafts, key=lambda draft: draft.merit).text for asked, drafts in good.items() if drafts}
        yield [
            pair
            for asked, text in best.items()
            for pair in (
                Pair(asked[0], codes.ordered(changes[asked][0]), text),
                Pair(text, codes.ordered(changes[asked][1]), asked[0]),
            )
        ]
