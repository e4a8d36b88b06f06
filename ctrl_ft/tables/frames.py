"""pandas tables, which come back as they were passed in: with their index and their types."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables.memory import is_frame
from ctrl_ft.tables.output import Cells


def framed(source: Source) -> Source:
    """Return a pandas Series of texts as a DataFrame, so that it keeps its index. Any other source stays as it is."""
    series: Any = source.rows
    if not hasattr(series, "to_frame") or any(isinstance(item, Mapping) for item in series):
        return source
    return dataclasses.replace(source, rows=series.to_frame(source.schema.text_column))


def are_frames(sources: Iterable[Source]) -> bool:
    """Return whether every source is a DataFrame."""
    return all(is_frame(source.rows) for source in sources)


def selected(positions: Mapping[Source, Sequence[int]]) -> Any:
    """Return the rows at these positions of each DataFrame, as one."""
    import pandas

    frames: list[Any] = [source.rows for source in positions]
    parts = [
        frame if len(own) == len(frame) else frame.iloc[own]
        for frame, own in zip(frames, positions.values(), strict=True)
    ]
    return pandas.concat(parts)


def with_columns(frame: Any, rows: Sequence[Cells], titles: Iterable[str]) -> Any:
    """Return a copy of a DataFrame with more columns. Their cells go by position, whatever the index is."""
    return frame.assign(**{title: [row.get(title) for row in rows] for title in titles})
