"""Rows for distilling guidance: real texts, each under the distilled tokens of a condition that need not be its own."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.records.store import TRAIN, Reader
from ctrl_ft.data.windows.packing import Windows


class GuidedBatch(NamedTuple):
    """As `Batch`, with what the teacher reads in place of targets. A text lies at the same places in all three rows."""

    ids: np.ndarray  # Under the distilled codes.
    positions: np.ndarray
    plain_ids: np.ndarray  # Under the plain codes, with the same positions.
    baseline_ids: np.ndarray  # Under what guidance leans away from.
    baseline_positions: np.ndarray
    is_guided: np.ndarray  # As in the sampler, the first token of a text without a prompt is not.
    weights: np.ndarray
    seeds: np.ndarray

    @classmethod
    def blank(cls, length: int) -> "GuidedBatch":
        integers, weights = np.zeros((5, length), np.int32), np.zeros(length, np.float32)
        return cls._make([*integers, np.ones(length, bool), weights, np.zeros((), np.uint32)])


def _condition_for(codes: Codes, own: Condition, random: np.random.Generator) -> Condition:
    """Guidance has most to teach where a text goes against its code, so a draw of its own is made once more.

    Joined codes keep their own text. On others, they would learn to state an attribute and then its opposite.
    """
    if own and codes.columns and all(name in codes.distilled for name in own):
        return own
    names = list(codes.distilled)
    first, second = ((names[index],) for index in random.integers(len(names), size=2))
    return second if first == own else first


def _place(ids: np.ndarray, positions: np.ndarray, window: list[int], end: int) -> None:
    ids[end - len(window) : end], positions[end - len(window) : end] = window, np.arange(len(window))


def guided_rows(windows: Windows, numbers: Iterable[int]) -> list[GuidedBatch]:
    with windows.records.reading() as reader:
        return [_row(windows, reader, number) for number in numbers]


def _row(windows: Windows, reader: Reader, number: int) -> GuidedBatch:
    codes, length, (name, position) = windows.codes, windows.length, windows.place_of(number)
    row, used, random = GuidedBatch.blank(length), 0, np.random.default_rng([windows.seed, 4, number])
    for record in reader.stream(TRAIN, name, position):
        condition = windows.augmenter.some_of(_condition_for(codes, codes.ordered(record.codes), random), random)
        baseline = codes.baseline(condition)
        prefix = max(len(codes.window(condition)), len(codes.window(baseline)))
        if (room := length + 1 - used - prefix) < 1:
            break
        start = max(0, position - record.position) if len(record.tokens) > length else 0
        start = 0 if record.prompts and start < room else start
        text, scored = record.tokens[start : start + room], record.scored()[start : start + room]
        read, end = text[:-1].tolist(), used + prefix + len(text) - 1
        _place(row.ids, row.positions, codes.for_writing.window(condition, read), end)
        _place(row.plain_ids, row.positions, codes.window(condition, read), end)
        _place(row.baseline_ids, row.baseline_positions, codes.window(baseline, read), end)
        row.weights[end - len(text) : end], row.is_guided[end - len(text)] = scored, False
        used = end
    return row
