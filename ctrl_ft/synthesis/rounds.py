"""Generate samples in rounds, until each condition has its rows or is given up."""

import collections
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
from ctrl_ft.synthesis.choosing import Candidate, Chooser
from ctrl_ft.synthesis.filters import COPIED, DUPLICATE, MISLABELLED, Filters
from ctrl_ft.synthesis.quotas import Quotas
from ctrl_ft.synthesis.samples import Outcome, Samples
from ctrl_ft.synthesis.table import Table

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

_ROUND_SIZE = 256
_SAMPLES_IN_A_TURN = 6  # Of one condition, so that there are several to choose among.
_SAMPLES_EXPECTED = 4  # For a row, before a condition has had any.
_FIRST_SAMPLES = 200  # A condition is given up after so many rejections, plus the next for each row that it has.
SAMPLES_FOR_A_ROW = 20

_MOST_GUIDANCE = 2.0  # More makes the rows alike.
_MOST_MISLABELLED = 1 / 3  # Of a condition's samples, before it gets guidance.
_MOST_REPEATED = 1 / 2  # Of a condition's samples, before it is sampled hotter.
_HOTTER = 1.2


def next_round(samples: Samples, wanted: Quotas) -> list[Condition]:
    """Return the condition of each sample of the next round. It is empty once all are filled or given up.

    Each condition asks for as many samples as its acceptance rate so far calls for, and the conditions take turns.
    """
    rejected = collections.Counter[Condition]()
    for (condition, _), count in samples.rejected.items():
        rejected[condition] += count
    turns = []
    for condition, missing in (wanted - samples.kept).items():
        sampled = samples.sampled[condition]
        kept = samples.kept[condition]
        needed = math.ceil(missing * (sampled + _SAMPLES_EXPECTED) / (kept + 1))
        allowed = _FIRST_SAMPLES + SAMPLES_FOR_A_ROW * kept - rejected[condition]
        count = min(needed, allowed, _ROUND_SIZE)
        turns += [((sampled + turn) // _SAMPLES_IN_A_TURN, condition) for turn in range(count)]
    turns.sort(key=lambda turn: turn[0])
    return [condition for _, condition in turns[:_ROUND_SIZE]]


def _loss(request: Request) -> float:
    return -sum(logprob.value for logprob in request.logprobs)


@dataclasses.dataclass(frozen=True)
class Rounds:
    """Samples, filters and chooses rows, a round at a time."""

    engine: "Engine"
    sampling: config.Sampling
    filters: Filters
    chooser: Chooser
    samples: Samples

    def _guidance(self, condition: Condition) -> float:
        """The guidance for a condition's next samples.

        Guidance takes twice the time and costs variety. So by default it is used only where the labeller rejects many
        samples, or cannot be trusted to. Distilled codes would be faster, but they more often run two rows together.
        """
        if self.sampling.guidance is not None:
            return self.sampling.guidance
        mislabelled = self.samples.rejected[condition, MISLABELLED]
        is_needed = mislabelled > _MOST_MISLABELLED * self.samples.sampled[condition]
        if is_needed or not self.filters.can_verify(condition):
            return min(self.engine.source.codes.default_guidance, _MOST_GUIDANCE)
        return 1.0

    def _sampling_for(self, condition: Condition) -> config.Sampling:
        """The settings for a condition's next samples. By default they get hotter where most are copies or repeats."""
        sampling = dataclasses.replace(self.sampling, guidance=self._guidance(condition))
        is_default = (sampling.temperature, sampling.min_p) == (config.Synthesize.temperature, config.Synthesize.min_p)
        repeated = self.samples.rejected[condition, COPIED] + self.samples.rejected[condition, DUPLICATE]
        if is_default and repeated > _MOST_REPEATED * self.samples.sampled[condition]:
            return dataclasses.replace(sampling, temperature=_HOTTER, min_p=0.0)
        return sampling

    def _requests(self, conditions: Sequence[Condition]) -> list[Request]:
        """Return a request for each condition. Its random numbers follow from the seed and the condition's count."""
        requests = []
        numbers = {condition: itertools.count(self.samples.sampled[condition]) for condition in conditions}
        for condition, group in itertools.groupby(conditions):
            code = JOIN.join(condition)
            sampling = self._sampling_for(condition)
            seed = zlib.crc32(f"{self.samples.seed} {code}".encode()) >> 1
            for request in make_requests(self.engine.source, [("", code) for _ in group], sampling, top_logprobs=0):
                requests.append(dataclasses.replace(request, seed=seed, repeat=next(numbers[condition])))
        return requests

    def _outcomes(self, sampled: Sequence[tuple[Condition, Request]], missing: Quotas) -> list[Outcome]:
        """Return what becomes of each sample: it is rejected, or chosen as a row, or passed over."""
        rejections = self.filters.rejections(sampled)
        outcomes: list[Outcome] = [
            (condition, None, why) for (condition, _), why in zip(sampled, rejections, strict=True)
        ]
        passed = [index for index, rejection in enumerate(rejections) if rejection is None]
        candidates = [
            Candidate(condition, request.text.strip(), _loss(request))
            for condition, request in map(sampled.__getitem__, passed)
        ]
        for index in self.chooser.choose(candidates, missing):
            condition, text, _ = candidates[index]
            outcomes[passed[index]] = condition, text, None
        return outcomes

    def fill(self, table: Table, wanted: Quotas) -> None:
        """Take rounds until no condition needs another. The journal and the table grow along the way."""
        samples = self.samples
        with console.progress("Making rows", wanted.total(), len(samples.rows)) as progress:
            while conditions := next_round(samples, wanted):
                progress(len(samples.rows), f"{len(samples.rows):,} of {wanted.total():,}")
                requests = self._requests(conditions)
                self.engine.finish(requests, gives_up=self.filters.is_too_long)
                outcomes = self._outcomes(list(zip(conditions, requests, strict=True)), missing=wanted - samples.kept)
                samples.add(outcomes)
                self.filters.keep([text for _, text, _ in outcomes if text])
                table.catch_up(samples)
