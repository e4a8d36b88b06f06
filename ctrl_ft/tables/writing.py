"""Rows as JSON Lines, CSV, TSV or Parquet, a batch at a time."""

import csv
import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ctrl_ft.messages.errors import InputError, needs_extra
from ctrl_ft.settings import config
from ctrl_ft.storage import json_text

Cells = dict[str, Any]
_Item = TypeVar("_Item")
_BATCH = 1024


def batches(items: Iterable[_Item], size: int = _BATCH) -> Iterator[list[_Item]]:
    left = iter(items)
    return iter(lambda: list(itertools.islice(left, size)), [])


def kind_of(path: Path) -> str:
    if (kind := path.suffix.lower()) not in config.TABLE_SUFFIXES:
        raise InputError(f"--output must end in .jsonl, .csv, .tsv or .parquet, and {path} does not.")
    if kind == ".parquet":
        needs_extra("pyarrow", "tables", "Writing Parquet")
    return kind


def text_of(cell: Any) -> str:
    """For a file whose cells have no types."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell
    if cell is None or cell != cell:
        return ""
    return json_text.dumps(cell) if isinstance(cell, int | float | list | dict) else str(cell)


def json_line(row: Cells) -> bytes:
    return f"{json_text.dumps(row)}\n".encode(errors="backslashreplace")


def delimited_line(cells: Iterable[str], delimiter: str) -> bytes:
    csv.writer(line := io.StringIO(), delimiter=delimiter).writerow(cells)
    return line.getvalue().encode(errors="backslashreplace")


def _type_of(column: Iterable[Any]) -> Any:
    """None if its cells have several, as JSON allows and Parquet does not."""
    import pyarrow

    try:
        schemas = [pyarrow.schema([("", pyarrow.array(batch).type)]) for batch in batches(column)]
        return pyarrow.unify_schemas(schemas, promote_options="permissive").types[0]
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return None


def arrow_tables(
    rows: Callable[[], Iterable[Cells]], header: Sequence[str], known: Mapping[str, type]
) -> Iterator[Any]:
    """They all have one schema, so `rows` is read once more for each column whose type is not `known`."""
    import pyarrow

    arrow = {str: pyarrow.string(), int: pyarrow.int64(), float: pyarrow.float64()}
    types = {key: arrow[known[key]] if key in known else _type_of(row.get(key) for row in rows()) for key in header}

    def column(cells: list[Any], kind: Any) -> Any:
        if kind is None:
            cells = [
                None if cell is None else text_of(cell).encode(errors="backslashreplace").decode() for cell in cells
            ]
        return pyarrow.array(cells, kind or pyarrow.string())

    for batch in batches(rows()):
        yield pyarrow.table({key: column([row.get(key) for row in batch], kind) for key, kind in types.items()})


def write_parquet(path: Path, tables: Iterator[Any]) -> None:
    import pyarrow.parquet

    first = next(tables)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)
