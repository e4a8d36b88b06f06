"""The one reader of tables, which hands each source to the reader of its format."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import cast

from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables import arrow, fasttext, json_rows, memory, workbooks
from ctrl_ft.data.reading.tables.cells import as_text
from ctrl_ft.data.reading.tables.delimited import DelimitedFile
from ctrl_ft.data.reading.tables.headers import fold
from ctrl_ft.data.reading.tables.rows import Row
from ctrl_ft.messages import console
from ctrl_ft.settings import config
from ctrl_ft.storage.text import open_text

_SNIFFED_CHARACTERS = 1 << 16
_OPENS_JSON = re.compile(r'\{\s*["}]|\[\s*[\[\]{"]')


def _titles(columns: Iterable[str]) -> set[str]:
    """Return the folded titles that these columns can be under. The field `post.body` is under `post`."""
    return {fold(title) for column in columns for title in (column, column.partition(".")[0])}


def read_rows(source: Source, settings: config.Reading, needs_codes: bool = True) -> Iterator[Row]:
    """Yield every row of a table, the blank and the malformed ones too.

    Without `needs_codes`, a workbook's sheets that have only a text are read beside those that have codes too.
    """
    schema = source.schema
    text_columns = _titles(schema.text_columns)
    code_columns = schema.code_columns if source.code is None else schema.code_columns[1:]
    wanted = text_columns | _titles(code_columns)
    if settings.sheet is not None and source.suffix != ".xlsx":
        console.warn(f"{source} is no workbook, so --sheet does not apply to it.")
    if source.rows is not None:
        return memory.read(source.rows, schema.text_column)
    if source.suffix == ".parquet":
        return arrow.read(source.path)
    if source.suffix == ".xlsx":
        sought = workbooks.Wanted(settings.sheet, schema.header, wanted, text_columns, needs_codes)
        return workbooks.read(source.path, sought)
    return _of_text_file(source, settings, wanted, text_columns)


def _of_text_file(source: Source, settings: config.Reading, wanted: set[str], text_columns: set[str]) -> Iterator[Row]:
    """Yield the rows of a text file, whose content tells its format. So standard input works too."""
    name = str(source)
    schema = source.schema
    with open_text(source.path, settings.encoding) as file:
        head = file.read(_SNIFFED_CHARACTERS).lstrip()
        file.seek(0)
        if head.startswith(fasttext.PREFIX) and not schema.header:
            yield from fasttext.read(name, file, schema)
        elif "json" in source.suffix or (_OPENS_JSON.match(head) and not schema.header):
            yield from json_rows.read(name, file, text_columns, schema.header, settings.split)
        elif head:
            cast(io.TextIOWrapper, file).reconfigure(newline="")
            yield from DelimitedFile(name, file, schema, wanted)


def is_in_split(row: Row, split: str | None) -> bool:
    """Return whether a row belongs to --split. Every row does in a table that has no column `split`."""
    if not split or row.error:
        return True
    titles = list(map(fold, row.header))
    if "split" not in titles:
        return True
    own = dict(zip(titles, row.cells, strict=False)).get("split")
    return fold(as_text(own)) == fold(split)


def origin_of(source: Source, row: Row) -> str:
    """Return where a row is, for a message: its file, its sheet, and its line."""
    sheet = f", sheet {row.sheet}" if row.sheet else ""
    unit = "row" if source.is_typed else "line"
    return f"{source}{sheet}, {unit} {row.line}"
