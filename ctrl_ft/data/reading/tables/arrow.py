"""Read Parquet files, and undo what Arrow does to the cells that it stores."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ctrl_ft.data.reading.tables import damage
from ctrl_ft.data.reading.tables.cells import plain
from ctrl_ft.data.reading.tables.rows import Row
from ctrl_ft.messages.errors import needs_extra

_BATCH_ROWS = 1024
_BUFFER_BYTES = 1 << 20  # Without a buffer, a whole row group is held.


def without_padding(cell: Any) -> Any:
    """Return a cell without the null fields of its objects. Arrow gives each object the keys of all the others."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, dict):
        return {key: without_padding(value) for key, value in cell.items() if value is not None}
    if isinstance(cell, list):
        return list(map(without_padding, cell))
    return cell


def with_class_names(cell: Any, names: Sequence[str] | None) -> Any:
    """Replace a Hugging Face data set's class numbers by their names. It stores no class as -1."""
    if names and isinstance(cell, list):
        return [with_class_names(item, names) for item in cell]
    if names and isinstance(cell, int):
        return names[cell] if 0 <= cell < len(names) else None
    return cell


def batches(path: Path) -> Iterator[Any]:
    """Yield a Parquet file as Arrow record batches."""
    needs_extra("pyarrow", "tables", f"Reading {path}")
    import pyarrow.parquet

    with (
        damage.explained(path, "Parquet"),
        pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file,
    ):
        yield from file.iter_batches(_BATCH_ROWS, use_threads=False)


def _class_names(schema: Any) -> list[Sequence[str] | None]:
    """Return for each column the names of its classes, if Hugging Face's metadata gives any."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features") or {}
    described = {title: feature for title, feature in features.items() if isinstance(feature, dict)}
    of_columns = [described.get(title, {}) for title in schema.names]
    return [feature.get("names") or feature.get("feature", {}).get("names") for feature in of_columns]


def _values(array: Any) -> list[Any]:
    """Return an Arrow array as Python values. A float32 of 0.1 stays 0.1, and is not 0.10000000149."""
    if array.type == "float32":
        array = array.cast("string").cast("float64")
    return list(array.to_pylist())


def read(path: Path) -> Iterator[Row]:
    """Yield the rows of a Parquet file."""
    number = 0
    with damage.explained(path, "Parquet"):
        for batch in batches(path):
            header = tuple(batch.schema.names)
            classes = _class_names(batch.schema)
            for stored in zip(*map(_values, batch.columns), strict=True):
                number += 1
                cells = (plain(without_padding(cell)) for cell in stored)
                yield Row(number, header, list(map(with_class_names, cells, classes)), stored=stored)
