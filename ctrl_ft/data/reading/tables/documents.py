"""The documents of a table, with its bad rows refused or listed."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.reading.labels import Labels
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables import advice
from ctrl_ft.data.reading.tables.layout import Document, Layout, Missing, text_columns
from ctrl_ft.data.reading.tables.opening import read_rows
from ctrl_ft.data.reading.tables.rows import Row, as_text
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.tokenizers import conversation

_LISTED = 20
_RUNS_ON = re.compile(r"[\w?!.][a-zA-Z0-9]")


def _field(cells: Mapping[str, Any], name: str) -> Any:
    """`a.b` is the field b of the object in the column a."""
    column, *path = name.split(".")
    value = cells[column]
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with contextlib.suppress(ValueError):
            value = conversation.parsed(value, "an object")
    for key in path:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def with_fields(row: Row, settings: config.Text) -> Row:
    """With the nested fields that the flags name as columns."""
    cells = dict(zip(row.header, row.cells, strict=False))
    added = {
        name: _field(cells, name) for name in _nested(settings) if name not in cells and name.split(".")[0] in cells
    }
    return row._replace(header=(*added, *row.header), cells=[*added.values(), *row.cells])


def _nested(settings: config.Text) -> list[str]:
    named = *text_columns(settings), *settings.code_column, *settings.labels, *settings.number_column
    return [name for name in named if "." in name]


def _rows(source: Source, settings: config.Text) -> Iterator[Row]:
    """Those that are not blank, and that are of --split if a column names one."""
    rows = (row for row in read_rows(source, settings) if not row.is_blank)
    if split := settings.split:
        rows = (
            row for row in rows if as_text(dict(zip(row.header, row.cells, strict=False)).get("split", split)) == split
        )
    return (with_fields(row, settings) for row in rows) if _nested(settings) else rows


def read_documents(source: Source, settings: config.Text, labels: Labels) -> Iterator[tuple[str, Condition, Document]]:
    """Each with where it came from, and the keys of its codes."""
    name, rows, layouts = str(source), _rows(source, settings), dict[tuple[str, ...], Layout]()
    unit = "row" if source.is_typed else "line"
    count = blank = bad = joined = 0
    for row in rows:
        count += 1
        origin = f"{name}, {unit} {row.line}"
        try:
            if row.header not in layouts and (row.header or not row.error):
                layouts[row.header] = Layout(name, row.header, settings, source.code)
            if row.error:
                raise ValueError(row.error)
            documents = [
                (labels(each.labels, origin), each)
                for each in layouts[row.header].documents(row.cells)
                if each.text.strip()
            ]
            for keys, document in documents:
                joined += bool(document.prompt and _RUNS_ON.fullmatch(document.prompt[-1] + document.text[0]))
                yield origin, keys, document
            blank += not documents
            continue
        except Missing as missing:
            if not layouts:
                sample = [row, *itertools.islice(rows, advice.SAMPLED_ROWS)]
                raise advice.advise(source, missing, sample, settings) from None
            problem = f'has no column "{missing.column}". Give it one'
        except InputError:
            raise
        except RecursionError:
            problem = "nests too deeply to be a row. Fix it"
        except ValueError as error:
            problem = str(error)
        if not settings.skip_bad_rows:
            raise InputError(f"{origin}, {problem}, or pass --skip_bad_rows.")
        if (bad := bad + 1) <= _LISTED:
            console.say(f"Skipped: {origin}, {problem.partition('. ')[0]}.")
    if 2 * bad > count:
        raise InputError(
            f"{bad:,} of the {count:,} rows of {name} are bad, which is too many to skip. See why above, and check "
            "--delimiter, --quote_char and --columns."
        )
    if bad:
        console.say(f"Skipped (bad): {bad:,} of the rows of {name}")
    if blank:
        console.say(f"Skipped (no text): {blank:,} of the rows of {name}")
    if joined:
        console.warn(
            f"In {name}, {joined:,} prompts run straight into their text. To put a line break between them, pass "
            f"--prompt_template '{{{settings.prompt_column or 'prompt'}}}\\n'."
        )
