"""Tables as Parquet, in which a column has one type. One whose cells have several is written as text."""

import datetime
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ctrl_ft.data.reading.tables.cells import exact_text, unformatted
from ctrl_ft.tables.output import Cells, Output, batches

_BATCH_ROWS = 1024
_EXACT_IN_A_FLOAT = 2**53
_ARROW_NAMES = {str: "string", int: "int64", float: "float64"}
_Path = tuple[Hashable, ...]  # To a value within a cell: the key of each object, and None for each list.


class ColumnType:
    """Finds the Arrow type that holds every cell of a column as it is.

    Arrow's own guess goes by the first cell, so it would take a 5 among dates for a day in 1970.
    """

    def __init__(self) -> None:
        self._kinds: dict[_Path, set[object]] = {}
        self._schemas: list[Any] = []
        self._is_refused = False  # By Arrow.

    def add(self, cells: Sequence[Any]) -> None:
        import pyarrow

        for cell in cells:
            self._note(cell, ())
        try:
            schema = pyarrow.schema([("", pyarrow.array(cells).type)])
            self._schemas = [pyarrow.unify_schemas([*self._schemas, schema], promote_options="permissive")]
        except (pyarrow.ArrowException, OverflowError, UnicodeError, TypeError):
            self._is_refused = True

    def _note(self, value: Any, path: _Path) -> None:
        """Record the kind of a value, and those of all that it holds."""
        if hasattr(value, "tolist"):
            value = value.tolist()
        if value is None:
            return
        self._kinds.setdefault(path, set()).add(_kind_of(value))
        if isinstance(value, Mapping):
            for key, item in value.items():
                self._note(item, (*path, key))
        elif isinstance(value, list | tuple):
            for item in value:
                self._note(item, (*path, None))

    def found(self) -> Any:
        """Return the Arrow type, or None if there is none."""
        if self._is_refused or not all(map(_go_together, self._kinds.values())):
            return None
        arrow_type = self._schemas[0].types[0]
        return None if _has_an_empty_struct(arrow_type) else arrow_type


def _kind_of(value: Any) -> object:
    """Return a value's type, with what else Arrow would change to fit it in a column: a time zone, a long integer."""
    if isinstance(value, datetime.datetime):
        return datetime.datetime, str(value.tzinfo)
    if isinstance(value, float):
        return float
    if type(value) is int and abs(value) > _EXACT_IN_A_FLOAT:
        return "long"
    return list if isinstance(value, tuple) else type(value)


def _go_together(kinds: set[object]) -> bool:
    """Return whether one Arrow type holds values of all these kinds exactly."""
    return len(kinds) == 1 or kinds in ({int, float}, {int, "long"})


def _has_an_empty_struct(arrow_type: Any) -> bool:
    """Return whether a type holds objects that never have a key, which Arrow has and Parquet does not."""
    inner = (arrow_type.field(index).type for index in range(arrow_type.num_fields))
    return str(arrow_type) == "struct<>" or any(map(_has_an_empty_struct, inner))


def _column(rows: Iterable[Cells], key: str) -> list[Any]:
    return [unformatted(row.get(key)) for row in rows]


def _array(cells: Sequence[Any], arrow_type: Any) -> Any:
    """Return cells as an Arrow array of this type, or of text if the type is None or text."""
    import pyarrow

    if arrow_type is not None and arrow_type != pyarrow.string():
        return pyarrow.array(cells, arrow_type)
    texts = [None if cell is None else exact_text(cell).encode(errors="backslashreplace") for cell in cells]
    return pyarrow.array(texts, pyarrow.string())


def with_columns(table: Any, rows: Sequence[Cells], types: Mapping[str, type]) -> Any:
    """Return an Arrow table with more columns, whose cells are in `rows`."""
    import pyarrow

    for key, kind in types.items():
        table = table.append_column(key, _array(_column(rows, key), pyarrow.type_for_alias(_ARROW_NAMES[kind])))
    return table


def _arrow_tables(table: Output) -> Iterator[Any]:
    """Yield the rows as Arrow tables of one schema. They are read twice, the first time for their types."""
    import pyarrow

    unknown = {key: ColumnType() for key in table.titles if key not in table.types}
    for batch in batches(table.rows(), _BATCH_ROWS):
        for key, column_type in unknown.items():
            column_type.add(_column(batch, key))
    types = {key: column_type.found() for key, column_type in unknown.items()}
    types |= {key: pyarrow.type_for_alias(_ARROW_NAMES[kind]) for key, kind in table.types.items()}
    for batch in batches(table.rows(), _BATCH_ROWS):
        yield pyarrow.table({key: _array(_column(batch, key), types[key]) for key in table.titles})


def write(path: Path, table: Output) -> None:
    """Write a table as Parquet."""
    import pyarrow.parquet

    parts = iter(table.arrow() if table.arrow else _arrow_tables(table))
    first = next(parts)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        for part in itertools.chain([first], parts):
            writer.write_table(part)
