"""Work out how a CSV or TSV file parts and quotes its cells."""

import collections
import csv
import re
from collections.abc import Collection, Iterable, Sequence

from ctrl_ft.data.reading.tables import headers
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag

CSV_DELIMITERS = frozenset(",;|")  # Those that an output in CSV takes over from its input.
PLACEHOLDER = "\x1f"  # Stands for a delimiter of several characters, which `csv` cannot take, and for none at all.
_DELIMITERS = "\t,;|"
_ODD_DELIMITER = re.compile(r"[#@$%^&*+=~|:;]{2,}|<[A-Za-z]{3}>|\[SEP\]|[\x01\x1f]")
_QUOTED = re.compile(r'\s*"(?:[^"]++|"")*+"\s*')


def split_lines(lines: Sequence[str], delimiter: str, quote: str | None) -> list[list[str]]:
    """Split each line into cells by itself, without any spaces after a delimiter."""
    skips_spaces = delimiter not in "\t "
    return [
        next(csv.reader([line], delimiter=delimiter, quotechar=quote or '"', skipinitialspace=skips_spaces), [])
        for line in lines
    ]


def delimiter_of(name: str, head: Sequence[str], wanted: Collection[str], width: int, quote: str | None) -> str:
    """Return the delimiter that gives the best header or, if `width` columns were named, the most even rows."""
    if width == 1:
        return PLACEHOLDER
    split = {mark: split_lines(head, mark, quote) for mark in _DELIMITERS}

    def evenness(mark: str) -> tuple[int, int]:
        widths = collections.Counter(len(cells) for cells in split[mark] if len(cells) >= max(2, width))
        return max(widths.values(), default=0), widths[width]

    def merit(mark: str) -> tuple[int, ...]:
        best_header = max(headers.merit(cells, wanted) for cells in split[mark])
        return *best_header, *evenness(mark)

    best = max(_DELIMITERS, key=evenness if width else merit)
    even_lines, _ = evenness(best)
    if even_lines < sum(bool(line.strip()) for line in head):
        _refuse_an_odd_delimiter(name, head)
    return best


def _refuse_an_odd_delimiter(name: str, head: Sequence[str]) -> None:
    """Raise if every line has the same odd run of marks. Skipping the uneven rows would keep only garbled ones."""
    runs = [set(_ODD_DELIMITER.findall(line)) for line in head if line.strip()]
    shared = set.intersection(*runs) if len(runs) > 1 else set()
    if shared:
        mark = max(sorted(shared), key=len)
        raise InputError(f"In {name}, {mark} seems to part the cells. Pass {flag('delimiter', mark)}.")


def is_spaced(header_line: str, delimiter: str, quote: str | None) -> bool:
    """Return whether a header has a space after its delimiters, which is then no part of any cell."""
    titles = next(csv.reader([header_line], delimiter=delimiter, quotechar=quote or '"'), [])
    return any(title.startswith(" ") for title in titles[1:])


def _is_well_quoted(lines: Iterable[str], delimiter: str) -> bool:
    """Return whether every cell that starts with a quote mark also ends with one, on the same line or a later one."""
    try:
        for _ in csv.reader(lines, delimiter=delimiter, strict=True):
            pass
    except csv.Error:
        return False
    return True


def has_literal_quotes(lines: Iterable[str], delimiter: str, width: int) -> bool:
    """Return whether a file's quote marks are part of its text, as in the many TSV files that never quote.

    A quoted cell of several lines leaves stray quotes too, but also short lines, unless the table has one column.
    """
    if width == 1:
        return not _is_well_quoted(lines, delimiter)
    stray = 0
    ragged = 0
    for line in lines:
        if line.count(delimiter) != width - 1:
            ragged += bool(line.strip())
        elif '"' in line:
            stray += any('"' in cell and not _QUOTED.fullmatch(cell) for cell in line.split(delimiter))
    return stray > ragged


def refuse_single_quotes(origin: str, cells: Sequence[str], delimiter: str, width: int) -> None:
    """Raise if single quotes explain a row's extra cells. Skipping it would leave quote marks in the other rows."""
    try:
        requoted = next(csv.reader([delimiter.join(cells)], delimiter=delimiter, quotechar="'", strict=True))
    except csv.Error:
        return
    if len(requoted) == width:
        raise InputError(
            f"{origin}, seems to have its cells in single quotes. "
            f"""Pass "'" as {flag("quote_char")}. If it has not, pass '"'."""
        )
