"""Rows for distilling guidance: real texts, each under the distilled tokens of a condition that need not be its own."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.records.store import TRAIN
from ctrl_ft.data.windows.packing import Packed, Windows
from ctrl_ft.data.windows.window import Batch, Window, blank_row


class GuidedBatch(NamedTuple):
    """A `Batch` under the distilled codes, and what the teacher reads."""

    ids: np.ndarray
    positions: np.ndarray
    seen_until: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    withheld: np.ndarray  # Unused. The teacher's distribution is the target, so no real token is ever learned.
    seeds: np.ndarray
    plain_ids: np.ndarray  # Under the plain codes, at the same places.
    baseline: Batch  # The same texts under what guidance leans away from.
    baseline_places: np.ndarray  # Where that row predicts each target.
    is_opening: np.ndarray  # As in the sampler, the first token of a text or of an answer is not guided.
    guidance: np.ndarray  # One number.

    @classmethod
    def blank(cls, length: int) -> "GuidedBatch":
        ids, places = np.zeros((2, length), np.int32)
        return cls(*blank_row(length), ids, blank_row(length), places, np.zeros(length, bool), np.ones((), np.float32))


def guided_row(codes: Codes, packed: Packed, baseline: Window, guidance: float = 1.0) -> GuidedBatch:
    """`packed` is under the plain codes, and `baseline` is an empty window like its own."""
    plain = packed.row
    row, twins = GuidedBatch.blank(len(plain.ids)), dict[int, int]()
    for condition, text, scored, places, _ in packed.texts:
        twins |= zip(codes.window(condition), codes.for_writing.window(condition), strict=True)
        found = baseline.add(codes.window(codes.baseline(condition)), text, scored)
        kept, counts = places[: len(found)], scored[: len(found)]  # All, unless the baseline has the longer prefix.
        row.weights[kept[counts]], row.baseline_places[kept[counts]] = 1, found[counts]
        row.is_opening[kept[counts & np.diff(counts, prepend=False)]] = True
    ids = np.array([twins.get(index, index) for index in plain.ids.tolist()], np.int32)
    taught = plain.ids, baseline.row, row.baseline_places, row.is_opening, np.array(guidance, np.float32)
    return GuidedBatch(*plain._replace(ids=ids, weights=row.weights), *taught)


def _condition_for(windows: Windows, keeps_own: bool, random: np.random.Generator, own: Condition) -> Condition:
    """Guidance teaches most where a text goes against its code. So draw again, once, if the text's own comes up."""
    names = list(windows.codes.distilled)
    if keeps_own and own and all(name in windows.codes.distilled for name in own):
        return windows.augmenter.some_of(own, random)
    first, second = ((names[index],) for index in random.integers(len(names), size=2))
    return second if first == own else first


def guided_rows(windows: Windows, numbers: Iterable[int], guidance: float, keeps_own: bool) -> list[GuidedBatch]:
    rows = []
    with windows.records.reading() as reader:
        for number in numbers:
            choose = functools.partial(
                _condition_for, windows, keeps_own, np.random.default_rng([windows.seed, 4, number])
            )
            packed = windows.pack(reader, TRAIN, *windows.place_of(number), choose)
            rows.append(guided_row(windows.codes, packed, windows.new_window(), guidance))
    return rows
