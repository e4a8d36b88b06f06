"""The one path from a table to the same table with more columns.

The input is never held. It is read to check it, again to work through it, and again to write it out with what was
added. In between, the added cells are in a journal.
"""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ctrl_ft.messages import console
from ctrl_ft.settings import config
from ctrl_ft.storage import journal
from ctrl_ft.tables.joining import Joined
from ctrl_ft.tables.output import Cells
from ctrl_ft.tables.reading import Table
from ctrl_ft.tables.survey import Survey
from ctrl_ft.tables.task import Task
from ctrl_ft.tables.writing import writer
from ctrl_ft.weights.pretrained import Pretrained

ARITHMETIC_FLAGS = "precision", "quantize", "device"  # The hardware's flags that change what a model computes.


def extend(model: Pretrained, settings: config.Table, task: Task) -> Any:
    """Do a task for each row of a table. Write the table and return a summary or, with no output, return the table."""
    output = Path(settings.output) if settings.output else None
    if output:
        writer.format_of(output)
        journal.require_absent(output)
    with tempfile.TemporaryDirectory() as folder:
        table = Table(settings, model, task.needs, Path(folder))
        survey = Survey(table, task, output, settings.split)
        asked = _asked(task.fingerprint(model), settings, survey)
        if output:
            return _extend_to_file(survey, task, output, asked)
        batches = list(_results(survey, task, 0, journal.seed_for(asked["seed"])))
        return Joined(survey, task, lambda: itertools.chain.from_iterable(batches)).in_memory()


def _asked(fingerprint: str, settings: config.Table, survey: Survey) -> dict[str, Any]:
    """Return all that the results depend on, which must not change before an interrupted command goes on."""
    incidental = {"output", *config.Loading.names()}.difference(ARITHMETIC_FLAGS)
    options = {name: value for name, value in vars(settings).items() if name not in incidental}
    return {"seed": 0} | options | {"model": fingerprint, "input": survey.digest}


def _results(survey: Survey, task: Task, start: int, seed: int) -> Iterator[list[Cells]]:
    """Yield the task's results for each batch, but for those of the first `start` rows."""
    first = 0
    with console.progress(task.title, survey.rows, start) as show:
        for batch in survey.batches():
            if first >= start:
                show(first, f"{first:,} of {survey.rows:,} rows")
                yield task(batch, first, seed)
            first += len(batch)


def _extend_to_file(survey: Survey, task: Task, output: Path, asked: dict[str, Any]) -> dict[str, Any]:
    with journal.opened(output, asked) as work:
        start = sum(map(len, work))
        if start:
            console.say(f"Going on after row {start:,}.")
        for batch in _results(survey, task, start, work.seed):
            work.append(batch)
        joined = Joined(survey, task, lambda: itertools.chain.from_iterable(work))
        summary = {"output": str(output), "rows": survey.rows, **task.summarize(joined.done())}
        table = joined.as_output(writer.format_of(output))
        writer.write(output, table)
        work.path.unlink()
    return summary
