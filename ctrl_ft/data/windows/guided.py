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
    """A `Batch` for the student, under the distilled codes, with the teacher's inputs for the same texts."""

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
        """A padding row, which adds nothing to the loss."""
        return cls(
            **blank_row(length)._asdict(),
            plain_ids=np.zeros(length, np.int32),
            baseline=blank_row(length),
            baseline_places=np.zeros(length, np.int32),
            is_opening=np.zeros(length, bool),
            guidance=np.ones((), np.float32),
        )


def guided_row(codes: Codes, packed: Packed, baseline: Window, guidance: float = 1.0) -> GuidedBatch:
    """Turn a window that is `packed` under the plain codes into a row for distilling.

    `baseline` is an empty window of the same length. It is filled with the same texts under their baseline codes.
    """
    plain = packed.row
    length = len(plain.ids)
    weights = np.zeros(length, np.float32)
    baseline_places = np.zeros(length, np.int32)
    is_opening = np.zeros(length, bool)
    distilled_id: dict[int, int] = {}
    for condition, text, scored, places, _ in packed.texts:
        distilled_id.update(zip(codes.window(condition), codes.for_generation.window(condition), strict=True))
        in_baseline = baseline.add(codes.window(codes.baseline(condition)), text, scored)
        fitting = len(in_baseline)  # All of the text, unless the baseline has the longer prefix.
        in_plain = places[:fitting]
        is_scored = scored[:fitting]
        weights[in_plain[is_scored]] = 1
        baseline_places[in_plain[is_scored]] = in_baseline[is_scored]
        starts_scoring = is_scored & np.diff(is_scored, prepend=False)
        is_opening[in_plain[starts_scoring]] = True
    ids = np.array([distilled_id.get(index, index) for index in plain.ids.tolist()], np.int32)
    return GuidedBatch(
        **plain._replace(ids=ids, weights=weights)._asdict(),
        plain_ids=plain.ids,
        baseline=baseline.row,
        baseline_places=baseline_places,
        is_opening=is_opening,
        guidance=np.array(guidance, np.float32),
    )


def _condition_for(windows: Windows, keeps_own: bool, random: np.random.Generator, own: Condition) -> Condition:
    """The codes to put before a text: some of its `own` if it keeps those, or else a random distilled code.

    Guidance teaches most where a text goes against its code. So if the text's own comes up, it is resampled once.
    """
    if keeps_own and own and all(name in windows.codes.distilled for name in own):
        return windows.augmenter.some_of(own, random)
    names = list(windows.codes.distilled)
    first, second = random.integers(len(names), size=2)
    chosen = second if (names[first],) == own else first
    return (names[chosen],)


def guided_rows(windows: Windows, numbers: Iterable[int], guidance: float, keeps_own: bool) -> list[GuidedBatch]:
    """The rows for distilling with these numbers. With `keeps_own`, a text stays under its own codes."""
    rows = []
    with windows.records.reading() as reader:
        for number in numbers:
            random = np.random.default_rng([windows.seed, 4, number])
            choose = functools.partial(_condition_for, windows, keeps_own, random)
            name, position = windows.place_of(number)
            packed = windows.pack(reader, TRAIN, name, position, choose)
            rows.append(guided_row(windows.codes, packed, windows.new_window(), guidance))
    return rows
