"""The coordinates of the report's plots."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from ctrl_ft.evaluation.scales import Scale

_MOST_INTERVALS = 5  # Between the ticks of an axis.
_MOST_POINTS = 300  # Of the training loss. Neighbouring steps are averaged.

Point = tuple[float, float]


class Axis(NamedTuple):
    ticks: list[float]  # Round numbers, from the least up.

    @classmethod
    def around(cls, values: Sequence[float]) -> Self:
        """The axis with the finest ticks at 1, 2 or 5 times a power of ten that holds the values."""
        low, high = min(values), max(values)
        least_step = (high - low or 1) / _MOST_INTERVALS
        exponent = math.floor(math.log10(least_step))
        step = next(factor * 10.0**exponent for factor in (1, 2, 5, 10) if factor * 10.0**exponent >= least_step)
        first = math.floor(low / step)
        last = max(math.ceil(high / step), first + 1)
        return cls([round(index * step, -exponent) for index in range(first, last + 1)])

    def percent(self, value: float) -> float:
        """How far along the axis a value lies."""
        return round(100 * (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0]), 2)

    @property
    def labels(self) -> list[tuple[float, str]]:
        """The place and the text of each tick."""
        return [(self.percent(tick), f"{tick:,.10g}") for tick in self.ticks]


class Chart(NamedTuple):
    x: Axis
    y: Axis
    series: list[tuple[str, list[Point]]]  # In percent of the width and the height, from the top left.

    @classmethod
    def of(cls, x: Axis, y: Axis, series: Sequence[tuple[str, Sequence[Point]]]) -> Self:
        placed = [(name, [(x.percent(a), round(100 - y.percent(b), 2)) for a, b in points]) for name, points in series]
        return cls(x, y, placed)


def losses(metrics: Sequence[Mapping[str, Any]], codes: Sequence[str]) -> Chart | None:
    """The training loss, and each code's loss on held-out text, by step. Returns None if no step was logged."""
    logged = [(line["step"], line["loss"]) for line in metrics if line.get("loss") is not None]
    if not logged:
        return None
    size = math.ceil(len(logged) / _MOST_POINTS)
    groups = [logged[at : at + size] for at in range(0, len(logged), size)]
    series = [("training", [(group[-1][0], statistics.fmean(loss for _, loss in group)) for group in groups])]
    for code in codes:
        points = [
            (line["step"], line[key][code])
            for key in ("validation_loss_by_code", "earlier_loss_by_code")
            for line in metrics
            if line.get(key, {}).get(code) is not None
        ]
        series.append((code, points))
    heights = [loss for _, points in series for _, loss in points]
    return Chart.of(Axis.around([0, logged[-1][0]]), Axis.around(heights), series)


def scatter(scale: Scale) -> Chart:
    """The numbers that were asked for against those that were written, on equal axes."""
    axis = Axis.around(scale.asked + scale.written)
    return Chart.of(axis, axis, [("samples", list(zip(scale.asked, scale.written, strict=True)))])
