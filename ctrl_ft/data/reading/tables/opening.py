"""Choose the reader of a table. For text, the content tells, so standard input works too."""

import re
from collections.abc import Iterator

from ctrl_ft.data.reading.sources import Source, suffix_of
from ctrl_ft.data.reading.tables import delimited, json_rows, typed
from ctrl_ft.data.reading.tables.layout import text_columns
from ctrl_ft.data.reading.tables.rows import Row, fold
from ctrl_ft.settings import config
from ctrl_ft.storage.text import open_text


def read_rows(source: Source, settings: config.Text) -> Iterator[Row]:
    texts, name = set(map(fold, text_columns(settings))), str(source)
    wanted = texts.union(
        map(fold, [*settings.code_column[source.code is not None :], *settings.labels, *settings.number_column])
    )
    columns = [column.strip() for column in settings.columns.split(",")] if settings.columns else []
    delimiter = settings.delimiter and settings.delimiter.replace(r"\t", "\t")
    if source.rows is not None:
        yield from typed.in_memory(source.rows, settings.text_column)
    elif suffix_of(source.path) == ".parquet":
        yield from typed.parquet(source.path)
    elif suffix_of(source.path) == ".xlsx":
        yield from typed.xlsx(source.path, wanted, columns)
    else:
        with open_text(source.path, settings.encoding) as file:
            head = file.read(1 << 16).lstrip()
            file.seek(0)
            if head.startswith("__label__") and not columns:
                yield from delimited.fasttext(name, file, (settings.text_column, settings.code_column[0]))
            elif (re.match(r'\{\s*["}]|\[\s*[\[\]{"]', head) and not columns) or "json" in suffix_of(source.path):
                yield from json_rows.json_rows(name, file, texts, columns, settings.split)
            elif head:
                yield from delimited.delimited(name, file, wanted, columns, settings.quote_char, delimiter)
