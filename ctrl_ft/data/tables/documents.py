"""The documents of a table, with its bad rows refused or listed."""

import itertools
import re
from collections.abc import Iterator

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.labels import Labels
from ctrl_ft.data.sources import Source
from ctrl_ft.data.tables import advice
from ctrl_ft.data.tables.layout import Document, Layout, Missing
from ctrl_ft.data.tables.opening import read_rows
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config

_LISTED = 20


def read_documents(source: Source, settings: config.Text, labels: Labels) -> Iterator[tuple[str, Condition, Document]]:
    """Each with where it came from, and the keys of its codes."""
    name, rows, layouts = str(source), read_rows(source, settings), dict[tuple[str, ...], Layout]()
    unit = "row" if source.is_typed else "line"
    blank = bad = joined = 0
    for row in rows:
        origin = f"{name}, {unit} {row.line}"
        try:
            if row.header not in layouts and (row.header or not row.fault):
                layouts[row.header] = Layout(name, row.header, settings, source.code)
            if row.fault:
                raise ValueError(row.fault)
            document = layouts[row.header].document(row.cells)
            if document.text.strip():
                joined += bool(document.prompt) and bool(
                    re.fullmatch(r"[\w?!.][a-zA-Z0-9]", document.prompt[-1] + document.text[0])
                )
                yield origin, labels(document.labels, origin), document
            else:
                blank += 1
            continue
        except Missing as missing:
            if not layouts:
                sample = [row, *itertools.islice(rows, advice.SAMPLED_ROWS)]
                raise advice.advise(source, missing, sample, settings) from None
            fault = f'has no column "{missing.column}". Give it one'
        except InputError:
            raise
        except RecursionError:
            fault = "nests too deeply to be a row. Fix it"
        except ValueError as error:
            fault = str(error)
        if not settings.skip_bad_rows:
            raise InputError(f"{origin}, {fault}, or pass --skip_bad_rows.")
        if (bad := bad + 1) <= _LISTED:
            console.say(f"Skipped: {origin}, {fault.partition('. ')[0]}.")
    if bad:
        console.say(f"Skipped (bad): {bad:,} of the rows of {name}")
    if blank:
        console.say(f"Skipped (no text): {blank:,} of the rows of {name}")
    if joined:
        console.warn(
            f"In {name}, {joined:,} prompts run straight into their text. To put a line break between them, pass "
            f"--prompt_template '{{{settings.prompt_column or 'prompt'}}}\\n'."
        )
