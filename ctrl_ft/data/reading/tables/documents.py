"""The documents that training reads in a table."""

import itertools
import re
from collections.abc import Iterator, Sequence

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.reading.labels import Labels
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables import advice
from ctrl_ft.data.reading.tables.bad_rows import BadRows
from ctrl_ft.data.reading.tables.layout import Document, Layout
from ctrl_ft.data.reading.tables.opening import is_in_split, origin_of, read_rows
from ctrl_ft.data.reading.tables.rows import Row
from ctrl_ft.messages import console
from ctrl_ft.settings import config

_RUNS_ON = re.compile(r"[\w?!.][a-zA-Z0-9]")  # A prompt's last character and its text's first, with no space between.


def _require_columns(source: Source, sample: Sequence[Row]) -> None:
    """Raise, with the flags that would read the table, if none of its first rows has all the columns."""
    headed = [row for row in sample if row.header or not row.error]
    headers = dict.fromkeys(row.header for row in headed)
    missing = [Layout(str(source), header, source.schema, source.code).missing for header in headers]
    if missing and all(missing):
        raise advice.advise(source, missing[0][0], headed)


def _documents_in(row: Row, layout: Layout | None) -> list[Document]:
    """Return a row's documents that have any text. Raises ValueError for a bad row."""
    if layout and layout.missing:
        raise ValueError(f'has no column "{layout.missing[0].column}". Give it one')
    if row.error or not layout:
        raise ValueError(row.error)
    return [document for document in layout.documents(row.cells) if document.text.strip()]


def _runs_on(document: Document) -> bool:
    return bool(document.prompt and _RUNS_ON.fullmatch(document.prompt[-1] + document.text[0]))


def read_documents(source: Source, settings: config.Text, labels: Labels) -> Iterator[tuple[str, Condition, Document]]:
    """Yield each document of a table, after where it came from and the keys of its codes."""
    name = str(source)
    rows = (row for row in read_rows(source, settings) if not row.is_blank and is_in_split(row, settings.split))
    sample = list(itertools.islice(rows, advice.SAMPLED_ROWS))
    _require_columns(source, sample)
    layouts: dict[tuple[str, ...], Layout] = {}
    bad_rows = BadRows(name, settings.skip_bad_rows)
    count = 0
    without_text = 0
    running_on = 0
    for row in itertools.chain(sample, rows):
        count += 1
        if row.header not in layouts and (row.header or not row.error):
            layouts[row.header] = Layout(name, row.header, source.schema, source.code)
        origin = origin_of(source, row)
        try:
            found = [(labels(each.labels, origin), each) for each in _documents_in(row, layouts.get(row.header))]
        except (ValueError, RecursionError) as error:
            bad_rows.add(origin, error)
            continue
        without_text += not found
        for keys, document in found:
            running_on += _runs_on(document)
            yield origin, keys, document
    bad_rows.report(count)
    if without_text:
        console.say(f"Skipped (no text): {without_text:,} of the rows of {name}")
    if running_on and not settings.asks_for_rewriting:  # Rewriting puts an arrow between the two.
        console.warn(
            f"In {name}, {running_on:,} prompts run straight into their text. To put a line break between them, pass "
            f"--prompt_template '{{{source.schema.prompt_column or 'prompt'}}}\\n'."
        )
