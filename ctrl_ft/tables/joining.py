"""A table's own cells joined with those that a task has added, for a file or for Python."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables import arrow
from ctrl_ft.data.reading.tables.cells import unformatted
from ctrl_ft.tables import frames
from ctrl_ft.tables.output import Cells, Output
from ctrl_ft.tables.reading import Line
from ctrl_ft.tables.survey import Survey
from ctrl_ft.tables.task import Done, Task
from ctrl_ft.tables.writing import parquet


class Joined:
    """`results` gives the added cells of all the rows, and starts from the first each time that it is called."""

    def __init__(self, survey: Survey, task: Task, results: Callable[[], Iterable[Cells]]) -> None:
        self._survey = survey
        self._added = task.added
        self._results = results

    def done(self) -> Done:
        """Return each row beside its result."""
        return zip(self._survey.lines(), self._results(), strict=True)

    def in_memory(self) -> Any:
        """Return the whole table: a DataFrame if the input is one, and otherwise a list of dicts."""
        if frames.are_frames(self._survey.sources):
            return frames.with_columns(self._own_frame(), list(self._results()), self._added)
        return [{key: unformatted(cell) for key, cell in row.items()} for row in self._rows()]

    def as_output(self, suffix: str) -> Output:
        """Return the table for a file of this format."""
        survey = self._survey
        return Output(
            titles=survey.titles | {title: title for title in self._added},
            rows=self._rows,
            types=self._added,
            from_csv=survey.titles if survey.is_unescaped_csv else (),
            delimiter=survey.delimiter,
            has_bom=survey.has_bom,
            arrow=self._in_arrow() if suffix == ".parquet" else None,
        )

    def _rows(self) -> Iterator[Cells]:
        for line, result in self.done():
            yield line.cells | {title: result.get(title) for title in self._added}

    def _own_frame(self) -> Any:
        """Return the rows of the input's DataFrames that were read."""
        positions = collections.defaultdict[Source, list[int]](list)
        for line in self._survey.lines():
            positions[line.source].append(line.row.line - 1)
        return frames.selected(positions)

    def _in_arrow(self) -> Callable[[], Iterable[Any]] | None:
        """Return a way to keep the input's own types and metadata, if it is Parquet of one schema or a DataFrame."""
        import pyarrow.parquet

        sources = self._survey.sources
        if all(source.suffix == ".parquet" for source in sources):
            first, *others = (pyarrow.parquet.read_schema(source.path) for source in sources)
            return self._extended_parquet if all(schema == first for schema in others) else None
        own = _frame_in_arrow(self._own_frame()) if frames.are_frames(sources) else None
        if own is None:
            return None
        return lambda: [parquet.with_columns(own, list(self._results()), self._added)]

    def _extended_parquet(self) -> Iterator[Any]:
        for source, done in itertools.groupby(self.done(), lambda pair: pair[0].source):
            yield from self._extended_batches(source, done)

    def _extended_batches(self, source: Source, done: Iterator[tuple[Line, Cells]]) -> Iterator[Any]:
        """Yield a Parquet file's own batches, with only the rows that were read, and with the added columns."""
        import pyarrow

        pending = next(done, None)
        start = 1  # The number of the batch's first row.
        for batch in arrow.batches(source.path):
            positions = []
            results = []
            while pending and pending[0].row.line < start + len(batch):
                line, result = pending
                positions.append(line.row.line - start)
                results.append(result)
                pending = next(done, None)
            start += len(batch)
            if positions:
                kept = batch if len(positions) == len(batch) else batch.take(positions)
                yield parquet.with_columns(pyarrow.Table.from_batches([kept]), results, self._added)


def _frame_in_arrow(frame: Any) -> Any:
    """Return a DataFrame as an Arrow table, or None if Arrow would refuse it or change a cell."""
    import pyarrow

    levels = map(frame.index.get_level_values, range(frame.index.nlevels))
    for values in (*levels, *(column for _, column in frame.items())):
        if values.dtype == object:
            column_type = parquet.ColumnType()
            column_type.add(list(values.dropna()))
            if column_type.found() is None:
                return None
    with contextlib.suppress(pyarrow.ArrowException, ValueError, TypeError):  # As for two columns with one title.
        return pyarrow.Table.from_pandas(frame)
    return None
