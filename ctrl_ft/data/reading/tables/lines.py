"""The lines of a text file, each of a bounded length."""

from collections.abc import Iterator
from typing import TextIO

from ctrl_ft.data.reading.tables import rows


def read_lines(name: str, file: TextIO) -> Iterator[str]:
    """Yield a file's lines from its start, and raise at one that is too long to be a row."""
    file.seek(0)
    lines = iter(lambda: file.readline(rows.MAX_ROW_LENGTH + 1), "")
    for number, line in enumerate(lines, 1):
        if len(line) > rows.MAX_ROW_LENGTH:
            raise rows.too_long(name, number)
        yield line
