"""Write a table in the format that its path names, whole or not at all."""

from collections.abc import Iterable
from pathlib import Path

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError, needs_extra
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.storage import files
from ctrl_ft.tables.output import Output
from ctrl_ft.tables.writing import parquet, text, xlsx

_LIBRARIES = {".parquet": "pyarrow", ".xlsx": "xlsxwriter"}


def format_of(path: Path) -> str:
    """Return the suffix that names an output's format. Raise if there is no such format, or no library for it."""
    suffix = path.suffix.lower()
    if suffix not in config.TABLE_SUFFIXES:
        suffixes = ", ".join(config.TABLE_SUFFIXES)
        raise InputError(f"{flag('output')} must end in one of {suffixes}, and {path} does not.")
    if suffix in _LIBRARIES:
        needs_extra(_LIBRARIES[suffix], "tables", f"Writing {path}")
    return suffix


def is_text(path: Path) -> bool:
    """Return whether an output's format is one of lines of text."""
    return format_of(path) not in _LIBRARIES


def _delimited(path: Path, table: Output) -> text.Delimited:
    return text.Delimited(table, "\t" if format_of(path) == ".tsv" else table.delimiter)


def lines(path: Path, table: Output) -> Iterable[bytes]:
    """Return the bytes of each row in a text format. A header is part of the first."""
    return text.json_lines(table) if format_of(path) == ".jsonl" else _delimited(path, table)


def write(path: Path, table: Output, may_replace: bool = False) -> None:
    """Write a table. Unless it `may_replace` a file, one that has appeared at `path` meanwhile is left alone."""
    suffix = format_of(path)
    escaped_cells = 0
    with files.replacing(path) as temporary:
        if suffix == ".parquet":
            parquet.write(temporary, table)
        elif suffix == ".xlsx":
            xlsx.write(temporary, table)
        elif suffix == ".jsonl":
            _write_lines(temporary, text.json_lines(table))
        else:
            delimited = _delimited(path, table)
            _write_lines(temporary, delimited)
            escaped_cells = delimited.escaped_cells
        if not may_replace and path.exists():
            raise InputError(
                f"{path} has appeared while this command ran, and is never overwritten. Move it away, and the same "
                "command writes the table without doing the work again."
            )
    if escaped_cells:
        console.say(
            f"In {path}, {escaped_cells:,} cells that a spreadsheet would run as formulas have an apostrophe before "
            "them, which ctrl-ft drops when it reads the table. An output in .xlsx or .jsonl needs none."
        )


def _write_lines(path: Path, content: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(content)
