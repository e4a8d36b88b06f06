"""Label a table: every row as it was, with the likeliest code of each column and its probability."""

import csv
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ctrl_ft.control.codes import Codes, clean_name, plain_number
from ctrl_ft.control.conditions import value_of
from ctrl_ft.data.reading import numbers, sources
from ctrl_ft.data.reading.tables.opening import read_rows
from ctrl_ft.data.reading.tables.rows import as_text, fold
from ctrl_ft.data.records.store import TRAIN
from ctrl_ft.inference import attribution
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError, needs_extra
from ctrl_ft.recovery import lineage
from ctrl_ft.settings import config
from ctrl_ft.storage import files, json_text, spreadsheets
from ctrl_ft.synthesis.labeller import Beliefs, Labeller, real_rows
from ctrl_ft.weights.pretrained import Pretrained

_SUSPECTS, _ROW_TOKENS = 20, 256
Cells = dict[str, Any]


class Line(NamedTuple):
    number: int
    cells: Cells

    def cell(self, column: str) -> str | None:
        titles = [column] if column in self.cells else [title for title in self.cells if fold(title) == fold(column)]
        return as_text(self.cells[titles[0]]) if titles else None


def _distinct(header: Sequence[str], width: int) -> list[str]:
    """A title for every cell, so that none is lost where two columns share one."""
    titles: list[str] = []
    for title in [*header, *[""] * (width - len(header))]:
        titles.append(f"{title}_{len(titles) + 1}" if title in titles else title)
    return titles


def _read(settings: config.Attribute, text_column: str) -> list[Line]:
    layout = {name: getattr(settings, name) for name in ("input", "encoding", "columns", "delimiter", "quote_char")}
    reading, lines = config.Text(**layout, text_column=text_column), list[Line]()
    for source in sources.find(reading.input, reading):
        first = len(lines)
        for row in read_rows(source, reading):
            if row.error:
                raise InputError(f"{source}, line {row.line}, {row.error}.")
            lines.append(Line(row.line, dict(zip(_distinct(row.header, len(row.cells)), row.cells, strict=False))))
        if lines[first:] and all(line.cell(text_column) is None for line in lines[first:]):
            raise InputError(
                f'{source} has no column "{text_column}" (it has: {console.listing(list(lines[first].cells), 12)}). '
                "Pass --text_column, or --columns if it has no header."
            )
    if not lines:
        raise InputError("The table to label has no rows. Check --input.")
    return lines


def _titles(codes: Codes) -> dict[str | None, str]:
    is_one = len(codes.rivals) == 1 and not codes.numbers
    return {column: f"predicted_{'code' if is_one or column is None else column}" for column in codes.rivals}


def _predictions(codes: Codes, beliefs: Beliefs) -> Cells:
    """A column of numbers gets the mean of its codes' values. The probability is that of all the others together."""
    cells, probabilities = Cells(), []
    for column, title in _titles(codes).items():
        if column in codes.numbers:
            mean = sum(value * beliefs[column][code] for value, code in codes.numbers[column].items())
            cells[title] = float(f"{mean:.4g}")
        else:
            best = max(beliefs[column], key=beliefs[column].__getitem__)
            cells[title] = value_of(column, best) if column else best
            probabilities.append(beliefs[column][best])
    return cells | {"probability": round(math.prod(probabilities), 4) if probabilities else None}


def _labelled(
    codes: Codes, titles: Mapping[str | None, str], line: Line, beliefs: Beliefs
) -> Iterator[tuple[str | None, str, str]]:
    """For each column in which the row has one of the model's codes: that code, and the likeliest."""
    for column in (column for column in codes.rivals if column not in codes.numbers):
        given = plain_number(clean_name(line.cell(titles[column]) or ""))
        if code := next((name for name in (f"{column}={given}", given) if name in beliefs[column]), None):
            yield column, code, max(beliefs[column], key=beliefs[column].__getitem__)


def _write_delimited(path: Path, header: list[str], rows: Sequence[Cells], delimiter: str) -> None:
    """A cell that a spreadsheet would run gets an apostrophe, and the table then says so in a column."""
    cells = [header, *([as_text(row.get(title)) for title in header] for row in rows)]
    safe = [[cell if numbers.readings(cell) else spreadsheets.as_text(cell) for cell in line] for line in cells]
    if safe != cells and spreadsheets.ORIGIN_COLUMN not in header:
        safe = [[*safe[0], spreadsheets.ORIGIN_COLUMN], *([*line, "model"] for line in safe[1:])]
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(safe)


def _write_parquet(path: Path, header: list[str], rows: Sequence[Cells]) -> None:
    import pyarrow.parquet

    def column(cells: list[Any]) -> Any:
        try:
            return pyarrow.array(cells)
        except (pyarrow.ArrowException, OverflowError):  # JSON allows several types in a column, and Parquet does not.
            return pyarrow.array(None if cell is None else as_text(cell) for cell in cells)

    pyarrow.parquet.write_table(
        pyarrow.table({title: column([row.get(title) for row in rows]) for title in header}), path
    )


def _write(path: Path, rows: Sequence[Cells]) -> None:
    header, kind = list(dict.fromkeys(title for row in rows for title in row)), path.suffix.lower()
    with files.replacing(path) as temporary:
        if kind == ".jsonl":
            temporary.write_bytes(
                "".join(f"{json_text.dumps(row)}\n" for row in rows).encode(errors="backslashreplace")
            )
        elif kind == ".parquet":
            _write_parquet(temporary, header, rows)
        else:
            _write_delimited(temporary, header, rows, "\t" if kind == ".tsv" else ",")


def _output(settings: config.Attribute) -> Path:
    path = Path(settings.output or "")
    if path.suffix.lower() not in (".jsonl", ".csv", ".tsv", ".parquet"):
        raise InputError("Pass --output, the table to write. It must end in .jsonl, .csv, .tsv or .parquet.")
    if path.exists():
        raise InputError(f"{path} already exists, and is never overwritten. Choose another --output.")
    if path.suffix.lower() == ".parquet":
        needs_extra("pyarrow", "tables", "Writing Parquet")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def label(model: Pretrained, settings: config.Attribute, score: attribution.Score) -> dict[str, Any]:
    path, codes, trained = _output(settings), model.codes, model.history.get("settings", {})
    lines = _read(settings, text_column := settings.text_column)
    added = [*_titles(codes).values(), "probability"]
    if taken := [title for title in added if any(title in line.cells for line in lines)]:
        raise InputError(f'The table already has a column "{taken[0]}", which would be lost. Rename it.')
    only_column = trained.get("code_column", "code")
    titles = {
        column: column or (only_column if isinstance(only_column, str) else only_column[0]) for column in codes.rivals
    }

    labeller = Labeller(
        model, real_rows(model, lineage.trace(model).by_code, TRAIN, _ROW_TOKENS), score, settings.prior
    )
    texts = {index: text for index, line in enumerate(lines) if (text := line.cell(text_column) or "").strip()}
    found = dict(zip(texts, attribution.in_batches(labeller.beliefs, list(texts.values())), strict=True))
    blank = dict.fromkeys(added)
    _write(
        path, [line.cells | (_predictions(codes, found[i]) if i in found else blank) for i, line in enumerate(lines)]
    )

    checks = [(index, *each) for index in found for each in _labelled(codes, titles, lines[index], found[index])]
    suspects: list[dict[str, Any]] = [
        {
            "line": lines[i].number,
            "text": texts[i],
            "label": given,
            "predicted": best,
            "probability": found[i][column][given],
        }
        for i, column, given, best in checks
        if given != best
    ]
    return {
        "output": str(path),
        "rows": len(lines),
        "without_text": len(lines) - len(texts),
        "labels": len(checks),
        "agreement": 1 - len(suspects) / len(checks) if checks else None,
        "suspects": sorted(suspects, key=lambda suspect: suspect["probability"])[:_SUSPECTS],
    }
