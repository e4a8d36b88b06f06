"""Generate samples in rounds, until each condition has its rows or is given up."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ctrl_ft.control.conditions import JOIN, Condition
from ctrl_ft.inference.requests import Request, make_requests
from ctrl_ft.messages import console
from ctrl_ft.settings import config
from ctrl_ft.synthesis.filters import Filters
from ctrl_ft.synthesis.quotas import Quotas
from ctrl_ft.synthesis.samples import Outcome, Samples
from ctrl_ft.synthesis.table import Table
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

_ROUND_SIZE = 96
_FIRST_SAMPLES = 100  # A condition is given up after so many samples, plus the next for each row that it has.
SAMPLES_FOR_A_ROW = 20


def next_round(samples: Samples, wanted: Quotas) -> list[Condition]:
    """Return the condition of each sample of the next round. It is empty once all are filled or given up.

    Each condition asks for as many samples as its acceptance rate so far calls for, and the conditions take turns.
    """
    turns = []
    for condition, missing in (wanted - samples.kept).items():
        sampled = samples.sampled[condition]
        kept = samples.kept[condition]
        needed = math.ceil(missing * (sampled + 2) / (kept + 1))
        allowed = _FIRST_SAMPLES + SAMPLES_FOR_A_ROW * kept - sampled
        count = min(needed, allowed, _ROUND_SIZE)
        turns += [(sampled + turn, condition) for turn in range(count)]
    turns.sort(key=lambda turn: turn[0])
    return [condition for _, condition in turns[:_ROUND_SIZE]]


def _requests(
    model: Pretrained, samples: Samples, conditions: Sequence[Condition], sampling: config.Sampling
) -> list[Request]:
    """Return a request for each condition.

    A sample depends only on the seed, its condition, and how many samples that condition has had before.
    """
    numbers = {condition: itertools.count(samples.sampled[condition]) for condition in conditions}
    unseeded = make_requests(model, [("", JOIN.join(condition)) for condition in conditions], sampling)
    requests = []
    for request, condition in zip(unseeded, conditions, strict=True):
        seed = zlib.crc32(f"{samples.seed} {request.control_code}".encode()) >> 1
        requests.append(dataclasses.replace(request, seed=seed, repeat=next(numbers[condition])))
    return requests


def _outcomes(sampled: Sequence[tuple[Condition, Request]], filters: Filters, missing: Quotas) -> list[Outcome]:
    """Return what becomes of each sample. One that passes the filters is kept while its condition is `missing` rows."""
    room = missing.copy()
    outcomes: list[Outcome] = []
    for (condition, request), rejection in zip(sampled, filters.rejections(sampled), strict=True):
        if rejection is None and room[condition] > 0:
            room[condition] -= 1
            outcomes.append((condition, request.text.strip(), None))
        else:
            outcomes.append((condition, None, rejection))
    return outcomes


def fill(
    samples: Samples, table: Table, wanted: Quotas, engine: "Engine", filters: Filters, sampling: config.Sampling
) -> None:
    """Generate and filter rounds until no condition needs another. The journal and the table grow along the way."""
    with console.progress("Making rows", wanted.total(), len(samples.rows)) as progress:
        while conditions := next_round(samples, wanted):
            progress(len(samples.rows), f"{len(samples.rows):,} of {wanted.total():,}")
            requests = _requests(engine.source, samples, conditions, sampling)
            engine.finish(requests)
            sampled = list(zip(conditions, requests, strict=True))
            outcomes = _outcomes(sampled, filters, missing=wanted - samples.kept)
            samples.add(outcomes)
            filters.keep([text for _, text, _ in outcomes if text])
            table.catch_up(samples)
