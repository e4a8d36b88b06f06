"""fastText's format, in which each line has its labels and its text."""

import re
from collections.abc import Iterator
from typing import TextIO

from ctrl_ft.data.reading.schema import Schema
from ctrl_ft.data.reading.tables.lines import read_lines
from ctrl_ft.data.reading.tables.rows import Row, bad_row

PREFIX = "__label__"
_LABEL = re.compile(rf"(?<!\S){PREFIX}(\S+)[ \t]*")


def read(name: str, file: TextIO, schema: Schema) -> Iterator[Row]:
    """Yield each line as a row of two cells: its text, and the list of its labels."""
    header = schema.text_column, schema.code_column[0]
    for number, line in enumerate(read_lines(name, file), 1):
        if labels := _LABEL.findall(line):
            yield Row(number, header, (_LABEL.sub("", line).strip(), labels))
        elif line.strip():
            yield bad_row(number, f"has no {PREFIX}. Give it one")
