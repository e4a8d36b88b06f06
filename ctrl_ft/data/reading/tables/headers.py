"""Find a table's header among its first lines."""

import collections
import re
from collections.abc import Collection, Sequence

from ctrl_ft.messages import console
from ctrl_ft.privacy import excerpts

SEARCHED_LINES = 30  # Exports put a title and a few notes above the header.
_NAME = re.compile(r"[^\W\d][^.!?,\n]{0,39}|")
_MOST_WORDS = 3  # In a title.


def fold(title: str) -> str:
    """Return a column's title without its case, spaces and underscores."""
    return "".join(title.casefold().replace("_", " ").split())


def listing(header: Sequence[str]) -> str:
    """Return the first titles of a header, for a message."""
    return console.listing([excerpts.masked(title, 30) for title in header if title.strip()], 12)


def merit(titles: Sequence[str], wanted: Collection[str]) -> tuple[int, int]:
    """Rank a line as the header: by how many wanted columns it names, and then by having several cells."""
    named = set(map(fold, titles)).intersection(wanted)
    filled = sum(map(bool, titles))
    return len(named), min(filled, 2)


def position(head: Sequence[Sequence[str]], wanted: Collection[str]) -> int:
    """Return the index of the header: the first line that names the most wanted columns."""
    best = max(range(len(head)), key=lambda index: merit(head[index], wanted))
    named, _ = merit(head[best], wanted)
    widths = [sum(bool(cell.strip()) for cell in cells) for cells in head]
    if not named:  # The first line of the usual width is the one to give advice on.
        counts = collections.Counter(filter(None, widths))
        return widths.index(max(counts, key=lambda width: (counts[width], width), default=0))
    is_like_the_lines_above = set(widths[:best]) <= {0, widths[best]}
    if named == 1 and widths[best] > 1 and is_like_the_lines_above:  # A row of data in which a cell reads "text".
        return widths.index(widths[best])
    return best


def list_lines_above(name: str, lines: Sequence[Sequence[str]]) -> None:
    """Tell the user of each line above the header that holds anything."""
    for number, cells in enumerate(lines, 1):
        if "".join(cells).strip():
            console.say(f"Skipped (above the header): {name}, line {number}: {excerpts.masked(' '.join(cells))}")


def looks_like_one(titles: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    """Return whether a line looks like a header: short names, none of which occurs in the column under it."""
    are_names = all(_NAME.fullmatch(title.strip()) and len(title.split()) <= _MOST_WORDS for title in titles)
    recurs = any(title in column for title, column in zip(titles, columns, strict=True) if title)
    return are_names and not recurs
