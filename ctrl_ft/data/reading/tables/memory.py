"""Read tables that Python passes in: a pandas DataFrame, a Hugging Face data set, mappings, or texts."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ctrl_ft.data.reading.tables.arrow import with_class_names, without_padding
from ctrl_ft.data.reading.tables.cells import plain
from ctrl_ft.data.reading.tables.rows import Row, bad_row


def is_frame(table: object) -> bool:
    """Return whether a table is a pandas DataFrame, without importing pandas."""
    return hasattr(table, "itertuples")


def _index_columns(frame: Any) -> dict[str, Any]:
    """Return the levels of a frame's index by title. An index that only counts the rows has none."""
    index = frame.index
    if index.names == [None] and list(index) == list(range(len(index))):
        return {}
    taken = set(map(str, frame.columns))
    levels: dict[str, Any] = {}
    for level, name in enumerate(index.names):
        title = "index" if name is None else str(name)
        while title in taken or title in levels:
            title += "_index"
        levels[title] = index.get_level_values(level)
    return levels


def _with_none_for_gaps(values: Any) -> Any:
    return values.astype(object).where(values.notna(), None)


def _of_frame(frame: Any) -> Iterator[Row]:
    """Yield a frame's rows, with its index as their first cells."""
    levels = _index_columns(frame)
    header = (*levels, *map(str, frame.columns))
    columns = [*levels.values(), *(column for _, column in frame.items())]
    for number, stored in enumerate(zip(*map(_with_none_for_gaps, columns), strict=True), 1):
        # pandas holds a list as an array where it came from Arrow.
        cells = [without_padding(cell) if isinstance(cell, np.ndarray) else plain(cell) for cell in stored]
        yield Row(number, header, cells, stored=stored)


def _of_items(items: Iterable[Any], text_column: str) -> Iterator[Row]:
    features = getattr(items, "features", None) or {}  # Only a Hugging Face data set has them, and it is Arrow.
    classes = {name: getattr(getattr(feature, "feature", feature), "names", None) for name, feature in features.items()}
    for number, item in enumerate(items, 1):
        if isinstance(item, Mapping):
            values = map(without_padding, item.values()) if features else item.values()
            cells = [with_class_names(plain(value), classes.get(key)) for key, value in zip(item, values, strict=True)]
            yield Row(number, tuple(map(str, item)), cells, stored=list(item.values()))
        elif isinstance(item, str):
            yield Row(number, (text_column,), [item])
        else:
            yield bad_row(number, f"is of the type {type(item).__name__}. Make it a text or a mapping")


def read(table: Iterable[Any], text_column: str) -> Iterator[Row]:
    """Yield the rows of a table in memory. A bare text is a row with the one column `text_column`."""
    return _of_frame(table) if is_frame(table) else _of_items(table, text_column)
