"""Rows of CSV, TSV, JSON and JSON Lines, streamed. The content tells which it is, so stdin works too."""

import csv
import itertools
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TextIO

from ctrl_ft.messages.errors import InputError

MAX_ROW_LENGTH = 50_000_000
_HEADER_SEARCH_LINES = 30
_DELIMITERS = ",\t;|"
_BLOCK = 1 << 16
_BETWEEN_ROWS = re.compile(r"[\s,]*")

Columns = Mapping[str, str]  # The flag that names a column, such as "text_column", to its name.
Row = tuple[int, dict[str, Any]]  # The line that it starts on, and its cell for each flag.


def _fold(name: str) -> str:
    return "".join(name.casefold().replace("_", " ").split())


def _locate(name: str, header: Sequence[str], columns: Columns) -> dict[str, int]:
    found = {}
    for key, column in columns.items():
        flag = key.split()[0]
        places = [i for i, title in enumerate(header) if title == column]
        places = places or [i for i, title in enumerate(header) if _fold(title) == _fold(column)]
        if len(places) > 1:
            raise InputError(f'{name} has {len(places)} columns called "{column}". Rename one, or pass --{flag}.')
        if not places:
            titles = [title.strip()[:40] for title in header[:12] if title.strip()]
            free = [title for title in titles if _fold(title) not in map(_fold, columns.values())] or ["NAME"]
            raise InputError(
                f'{name} has no column "{column}" (it has: {", ".join(titles)}). Pass --{flag} {shlex.quote(free[0])}. '
                "If it is plain text, give it a code: --input CODE=PATH."
            )
        found[key] = places[0]
    return found


def _too_long(name: str, line: int) -> InputError:
    return InputError(f"{name}, line {line}: a row is over {MAX_ROW_LENGTH:,} characters. Pass such text as CODE=PATH.")


def _lines(name: str, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_LENGTH + 1), ""), 1):
        if len(line) > MAX_ROW_LENGTH:
            raise _too_long(name, number)
        yield line


def _delimited(name: str, file: TextIO, columns: Columns) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))
    lines = _lines(name, file)
    head = list(itertools.islice(lines, _HEADER_SEARCH_LINES))
    wanted = set(map(_fold, columns.values()))

    def cells(at: int, delimiter: str) -> list[str]:
        return next(csv.reader([head[at][:_BLOCK]], delimiter=delimiter, skipinitialspace=True), [])

    def merit(candidate: tuple[int, str]) -> tuple[int, int]:
        titles = cells(*candidate)
        return len(wanted.intersection(map(_fold, titles))), min(len(list(filter(None, titles))), 2)

    # The header is the first line that names the most columns. A title or a "sep=" line above it names none.
    at, delimiter = max(itertools.product(range(len(head)), _DELIMITERS), key=merit)
    header = cells(at, delimiter)
    places = _locate(name, header, columns)
    spaced = delimiter + " " in head[at]
    reader = csv.reader(
        itertools.chain(head[at + 1 :], lines), delimiter=delimiter, strict=True, skipinitialspace=spaced
    )
    line = at + 2
    try:
        for row in reader:
            if "".join(row).strip() and row != header:
                if len(row) <= max(places.values()) or "".join(row[len(header) :]).strip():
                    raise csv.Error(f"it has {len(row)} cells, and the header has {len(header)}")
                yield line, {flag: row[place] for flag, place in places.items()}
            line = at + 2 + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{name}, line {line}, is malformed: {error}. Put double quotes around a cell that holds {delimiter!r}, "
            "a line break or a double quote, and double the quotes inside it."
        ) from None


def _json_values(name: str, file: TextIO) -> Iterator[tuple[int, Any]]:
    """The values of JSON Lines, or the items of one JSON array, without holding the file."""
    decode, text, at, line, in_array = json.JSONDecoder().raw_decode, "", 0, 1, False
    while True:
        start = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if text[at : at + 1] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = decode(text, at)
        except (ValueError, RecursionError) as error:
            # A value is cut by the end of the buffer only if it failed on the buffer's last line.
            failed_at = getattr(error, "pos", at)
            more = "" if "\n" in text[failed_at:] else file.read(max(_BLOCK, len(text) - at))
            if len(text) - at > MAX_ROW_LENGTH:
                raise _too_long(name, line) from None
            if more:
                text, at = text[at:] + more, 0
                continue
            if at == len(text) and not in_array:
                return
            reason = getattr(error, "msg", "too deep or too large") if at < len(text) else "it ends before its ]"
            raise InputError(f"{name}, line {line}, is not valid JSON: {reason}. Fix or remove that row.") from None
        yield line, value
        line, at = line + text.count("\n", at, end), end


def _json(name: str, file: TextIO, columns: Columns) -> Iterator[Row]:
    for line, value in _json_values(name, file):
        where, items = f"{name}, line {line},", [value]
        if isinstance(value, dict) and _fold(columns["text_column"]) not in map(_fold, value):
            lists = [inner for inner in value.values() if isinstance(inner, list) and inner and type(inner[0]) is dict]
            items = lists[0] if len(lists) == 1 else items  # As in {"data": [...]}.
        for item in items:
            if not isinstance(item, dict):
                raise InputError(f'{where} is not an object. Each row must look like {{"text": "...", "code": "..."}}.')
            values = list(item.values())
            row = {flag: values[place] for flag, place in _locate(where, list(item), columns).items()}
            for flag, cell in row.items():
                if isinstance(cell, dict) or (isinstance(cell, list) and not flag.startswith("code_column")):
                    raise InputError(f'{where} has a {type(cell).__name__} as its "{columns[flag]}". Make it text.')
            yield (
                line,
                {
                    flag: list(map(_json_text, cell)) if isinstance(cell, list) else _json_text(cell)
                    for flag, cell in row.items()
                },
            )


def _json_text(cell: Any) -> str:
    text = "" if cell is None else cell if isinstance(cell, str) else json.dumps(cell)
    # An escape can spell half a surrogate pair, which UTF-8 cannot hold.
    return re.sub("[\ud800-\udfff]", "\ufffd", text).replace("\r\n", "\n").replace("\r", "\n")


def rows(name: str, file: TextIO, columns: Columns) -> Iterator[Row]:
    head = file.read(_BLOCK).lstrip()
    file.seek(0)
    if head:
        is_json = re.match(r'\{\s*["}]|\[\s*[\[\]{"]', head) or ".json" in name.lower()[-10:]
        yield from (_json if is_json else _delimited)(name, file, columns)
