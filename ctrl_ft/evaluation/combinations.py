"""Whether several codes hold at once, in combinations that training had and in those that it had not."""

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ctrl_ft.control.conditions import JOIN, Condition, combinations
from ctrl_ft.evaluation.judge import Judge
from ctrl_ft.evaluation.rates import wilson_interval
from ctrl_ft.evaluation.trial import Trial, natural_order, write_samples
from ctrl_ft.inference.engine import Engine

_CANDIDATES = 1000
REAL = "real held-out text"
SEEN = "seen combinations"
UNSEEN = "unseen combinations"
TextsByCondition = Mapping[Condition, Sequence[str]]


@dataclass(frozen=True)
class Joint:
    """Of one set of texts."""

    samples: int
    all_correct: float
    low: float
    high: float
    by_column: dict[str, float]


def choose(choices: Sequence[Sequence[str]], trained: Iterable[Condition], most: int) -> dict[Condition, bool]:
    """Up to `most` combinations, each with whether training had it. Half are unseen, if so many are."""
    candidates = dict.fromkeys(itertools.islice(combinations(choices), _CANDIDATES), False)
    for codes in trained:
        for condition in itertools.product(
            *([code for code in column_codes if code in codes] for column_codes in choices)
        ):
            if condition in candidates or len(candidates) < _CANDIDATES + most:
                candidates[condition] = True
    kinds = ([pair for pair in candidates.items() if pair[1] == is_seen] for is_seen in (True, False))
    in_turn = filter(None, itertools.chain(*itertools.zip_longest(*kinds)))
    chosen = itertools.islice(in_turn, most)
    return dict(sorted(chosen, key=lambda pair: list(map(natural_order, pair[0]))))


def judge_all(
    judge: Judge,
    columns: Sequence[str],
    real: TextsByCondition,
    written: TextsByCondition,
    seen: Mapping[Condition, bool],
) -> dict[str, Joint]:
    """A figure for real text, for the seen and the unseen combinations together, and for each combination."""

    def rights(texts: TextsByCondition) -> dict[Condition, np.ndarray]:
        return {
            c: np.array([np.equal(judge.seen_as(code, samples), code) for code in c]).T for c, samples in texts.items()
        }

    def joint(parts: Sequence[np.ndarray]) -> Joint:
        right = np.concatenate(parts)
        count, by_column = int(right.all(axis=1).sum()), dict(zip(columns, right.mean(axis=0).tolist(), strict=True))
        return Joint(len(right), count / len(right), *wilson_interval(count, len(right)), by_column)

    each = rights(written)
    groups = {
        REAL: list(rights(real).values()),
        SEEN: [right for condition, right in each.items() if seen.get(condition)],
        UNSEEN: [right for condition, right in each.items() if seen.get(condition) is False],
        **{JOIN.join(c) + " (unseen)" * (seen.get(c) is False): [right] for c, right in each.items()},
    }
    return {title: joint(parts) for title, parts in groups.items() if parts}


def measure(engine: Engine, judge: Judge, trial: Trial, most: int) -> dict[str, Joint]:
    columns = {column: names for column, names in trial.competing.items() if column}
    if len(columns) < 2:
        return {}
    records = dict.fromkeys(trial.text.training.values())
    seen = choose(list(columns.values()), (condition for each in records for condition in each.conditions()), most)
    written = write_samples(engine, {JOIN.join(c): trial.prompts[c[0]] for c in seen}, trial.sampling)
    real = collections.defaultdict(list)
    for passage in (passage for name in next(iter(columns.values())) for passage in trial.held[name]):
        for condition in itertools.product(*([c for c in passage.codes if c in names] for names in columns.values())):
            real[condition].append(engine.source.tokenizer.decode(passage.tokens[passage.scored()]))
    said = (list(filter(str.strip, texts)) for texts in written.values())
    samples = {condition: texts for condition, texts in zip(seen, said, strict=True) if texts}
    return judge_all(judge, list(columns), real, samples, seen if records else {})
