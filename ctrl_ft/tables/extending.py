"""The one path from a table to a table.

The input is read three times, and never held: to check it, to work through it, and to write it out with what was added.
In between, the added cells are in a journal.
"""

import abc
import codecs
import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ctrl_ft.data.reading import numbers
from ctrl_ft.data.reading.sources import Source, suffix_of
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.storage import files, journal, spreadsheets
from ctrl_ft.tables import writing
from ctrl_ft.tables.reading import Line, Table, titles
from ctrl_ft.tables.writing import Cells
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

_BATCH = 128
Done = Iterable[tuple[Line, Cells]]
Load = Callable[[Pretrained], "Engine"]


class Task(abc.ABC):
    title: ClassVar[str]
    for_prompts: ClassVar[bool] = False  # Whether it reads a row's prompt, and not its text.
    added: Mapping[str, type]  # The new columns.

    def check(self, line: Line) -> None:  # noqa: B027
        """Refuse a row before any work is done."""

    @abc.abstractmethod
    def __call__(self, lines: Sequence[Line], first: int, seed: int) -> list[Cells]:
        """The added cells of the rows from number `first` on. Any other key is a note for `summarize`."""

    @abc.abstractmethod
    def summarize(self, done: Done) -> dict[str, Any]: ...


class _Survey(NamedTuple):
    rows: int
    header: dict[str, str]
    digest: str
    delimiters: set[str]


def _survey(table: Table, task: Task) -> _Survey:
    count, header, digest, delimiters = 0, dict[str, str](), hashlib.sha256(), set()
    for line in table:
        task.check(line)
        count, header = count + 1, header | titles(line.row)
        digest.update(ascii((line.document.text, line.document.prompt, line.codes)).encode())
        delimiters.add(line.row.delimiter)
    if not count:
        raise InputError("The table has no rows. Check --input.")
    if taken := [title for title in task.added if title in header]:
        raise InputError(f'The table already has a column "{taken[0]}", which would be lost. Rename it.')
    return _Survey(count, header, digest.hexdigest(), delimiters)


def _results(table: Table, task: Task, start: int, total: int, seed: int) -> Iterator[list[Cells]]:
    batches = writing.batches(itertools.islice(table, start, None), _BATCH)
    with console.progress(task.title, total, start) as show:
        for first in range(start, total, _BATCH):
            show(first, f"{first:,} of {total:,} rows")
            with console.silenced():
                batch = next(batches)
            yield task(batch, first, seed)


def _joined(task: Task, done: Done) -> Iterator[Cells]:
    return (line.cells | {title: cells.get(title) for title in task.added} for line, cells in done)


def _in_arrow(sources: Sequence[Source]) -> Iterator[Any] | None:
    """The input's own arrays, with their types and metadata, if it is Parquet of one schema or a DataFrame."""
    import pyarrow.parquet

    if len(sources) == 1 and hasattr(sources[0].rows, "itertuples"):
        with contextlib.suppress(pyarrow.ArrowException, ValueError):
            return iter([pyarrow.Table.from_pandas(sources[0].rows)])
    if not all(suffix_of(source.path) == ".parquet" for source in sources):
        return None
    first, *others = (pyarrow.parquet.read_schema(source.path) for source in sources)
    opened = (pyarrow.parquet.ParquetFile(source.path, buffer_size=1 << 20, pre_buffer=False) for source in sources)
    batches = (pyarrow.Table.from_batches([batch]) for file in opened for batch in file.iter_batches(1024))
    return batches if all(schema == first for schema in others) else None


def _write_parquet(path: Path, table: Table, task: Task, survey: _Survey, done: Callable[[], Done]) -> None:
    def extended(own: Iterator[Any]) -> Iterator[Any]:
        results = (cells for _, cells in done())
        for batch in own:
            some = list(itertools.islice(results, len(batch)))
            for title, kind in task.added.items():
                chunks = writing.arrow_tables(some.copy, [title], {title: kind})
                batch = batch.append_column(title, [array for chunk in chunks for array in chunk[title].chunks])
            yield batch

    header, own = [*survey.header, *task.added], _in_arrow(table.sources)
    tables = extended(own) if own else writing.arrow_tables(lambda: _joined(task, done()), header, task.added)
    writing.write_parquet(path, tables)


def _delimited_lines(kind: str, task: Task, survey: _Survey, done: Callable[[], Done]) -> Iterator[bytes]:
    """A cell that a spreadsheet would run gets an apostrophe, unless it comes from such a file and had none there.

    The table then has a column by which the apostrophes are known as ours, and from then on every such cell needs one.
    """
    header = survey.header | {title: title for title in task.added}
    new = header if "" in survey.delimiters else task.added

    def safe(cell: Any) -> str:
        return text if numbers.readings(text := writing.text_of(cell)) else spreadsheets.as_text(text)

    def rows() -> Iterator[Cells]:
        return itertools.chain([header], _joined(task, done()))

    has_origin = spreadsheets.ORIGIN_COLUMN in header
    is_escaped = has_origin or any(safe(row.get(key)) != writing.text_of(row.get(key)) for row in rows() for key in new)
    delimiter = "\t" if kind == ".tsv" else min(survey.delimiters & {*",;|"}, default=",")
    for row in rows():
        origin = [spreadsheets.ORIGIN_COLUMN if row is header else "model"] * (is_escaped and not has_origin)
        cells = map(safe if is_escaped else writing.text_of, map(row.get, header))
        yield writing.delimited_line([*cells, *origin], delimiter)


def _has_a_bom(source: Source) -> bool:
    """Excel saves UTF-8 with one, and misreads it without."""
    if source.rows is not None:
        return False
    with source.path.open("rb") as file:
        return file.read(3) == codecs.BOM_UTF8


def _write(output: Path, table: Table, task: Task, survey: _Survey, done: Callable[[], Done]) -> None:
    with files.replacing(output) as path:
        if (kind := writing.kind_of(output)) == ".parquet":
            return _write_parquet(path, table, task, survey, done)
        is_json = kind == ".jsonl"
        with path.open("wb") as file:
            file.write(codecs.BOM_UTF8 * (not is_json and any(map(_has_a_bom, table.sources))))
            file.writelines(
                map(writing.json_line, _joined(task, done())) if is_json else _delimited_lines(kind, task, survey, done)
            )


def extend(model: Pretrained, settings: config.Table, task: Task) -> Any:
    """Returns a summary, or without an output, the rows."""
    output, seed = Path(settings.output) if settings.output else None, getattr(settings, "seed", 0)
    if output and writing.kind_of(output) and output.exists():
        raise InputError(f"{output} already exists, and is never overwritten. Choose another --output.")
    with contextlib.ExitStack() as stack:
        table = Table(settings, model, stack, task.for_prompts)
        survey = _survey(table, task)
        if output is None:
            results = [
                cells for batch in _results(table, task, 0, survey.rows, journal.seed_for(seed)) for cells in batch
            ]
            with console.silenced():
                return list(_joined(task, zip(table, results, strict=True)))
        asked = {
            name: value for name, value in vars(settings).items() if name not in ("output", *config.Loading.names())
        }
        asked |= {"model": model.fingerprint, "input": survey.digest, "seed": seed}
        work = stack.enter_context(journal.opened(output, asked))
        if start := sum(map(len, work)):
            console.say(f"Going on after row {start:,}.")
        for batch in _results(table, task, start, survey.rows, work.seed):
            work.append(batch)

        def done() -> Done:
            return zip(table, itertools.chain.from_iterable(work), strict=True)

        with console.silenced():
            summary = {"output": str(output), "rows": survey.rows, **task.summarize(done())}
            _write(output, table, task, survey, done)
        work.path.unlink()
    return summary
