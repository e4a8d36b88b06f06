"""Tables whose cells have types: Parquet, xlsx, and rows in memory."""

import contextlib
import itertools
import json
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ctrl_ft.data.reading.tables import rows
from ctrl_ft.data.reading.tables.rows import Row, as_text, bad_row, plain
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError, needs_extra
from ctrl_ft.privacy import excerpts

MAX_XLSX_BYTES = 500_000_000  # Unpacked. All of its strings are held at once.


def _named(cell: Any, names: Sequence[str] | None) -> Any:
    """A Hugging Face data set stores a class as its place among the names, and no class as -1."""
    if names and isinstance(cell, list):
        return [_named(item, names) for item in cell]
    return (names[cell] if 0 <= cell < len(names) else None) if names and isinstance(cell, int) else cell


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Neither library has one kind of error for a broken file.
        why = excerpts.masked(str(error))
        raise InputError(f"{path} is damaged, or is not {kind} ({why}). Copy or save it again.") from None


def parquet(path: Path) -> Iterator[Row]:
    needs_extra("pyarrow", "tables", f"Reading {path}")
    import pyarrow.parquet

    with _reading(path, "Parquet"), pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        header, about = tuple(file.schema_arrow.names), file.schema_arrow.metadata or {}
        features = json.loads(about.get(b"huggingface", "{}")).get("info", {}).get("features") or {}
        described = [
            feature if isinstance(feature := features.get(name), dict) else dict[str, Any]() for name in header
        ]
        classes = [feature.get("names") or feature.get("feature", {}).get("names") for feature in described]
        batches = (batch.columns for batch in file.iter_batches(1024, use_threads=False))
        values = (cells for batch in batches for cells in zip(*(array.to_pylist() for array in batch), strict=True))
        for number, cells in enumerate(values, 1):
            yield Row(number, header, list(map(_named, map(plain, cells), classes)), stored=cells)


def xlsx(path: Path, wanted: Collection[str], columns: Sequence[str]) -> Iterator[Row]:
    """The sheet whose header names the most columns."""
    needs_extra("openpyxl", "tables", f"Reading {path}")
    import openpyxl

    def lines(sheet: Any) -> Iterator[list[Any]]:
        sheet.reset_dimensions()  # Some programs state them wrongly, which would lose rows.
        for cells in sheet.iter_rows(values_only=True):
            yield [openpyxl.utils.escape.unescape(cell) if isinstance(cell, str) else cell for cell in cells]

    def texts(cells: Sequence[Any]) -> list[str]:
        return ["" if cell in rows.SHEET_ERRORS else as_text(plain(cell)) for cell in cells]

    with _reading(path, "xlsx"), path.open("rb") as file:
        if sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()) > MAX_XLSX_BYTES:
            raise InputError(
                f"{path} unpacks to over {MAX_XLSX_BYTES / 1e6:.0f} MB. Save it as CSV, which has no limit."
            )
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        heads = {
            sheet: list(map(texts, itertools.islice(lines(sheet), rows.HEADER_SEARCH_LINES))) or [[]]
            for sheet in sheets
        }
        sheet = max(sheets, key=lambda sheet: max(rows.merit(cells, wanted) for cells in heads[sheet]))
        if len(sheets) > 1:
            console.say(f"Of the {len(sheets)} sheets of {path}, only {sheet.title} is read.")
        first = 0 if columns else rows.header_line(str(path), heads[sheet], wanted) + 1
        header = tuple(columns or heads[sheet][first - 1])
        for number, cells in itertools.islice(enumerate(lines(sheet), 1), first, None):
            stored = cells + [None] * (len(header) - len(cells)) if any(cell is not None for cell in cells) else []
            yield Row(number, header, texts(stored) if "".join(texts(stored)).strip() else [], stored=stored)


def in_memory(table: Iterable[Any], text_column: str) -> Iterator[Row]:
    """A pandas DataFrame, or mappings, or texts."""
    if hasattr(table, "itertuples"):
        frame: Any = table
        header, whole = tuple(map(str, frame.columns)), frame.astype(object).where(frame.notna(), None)
        for number, cells in enumerate(whole.itertuples(index=False, name=None), 1):
            yield Row(number, header, list(map(plain, cells)), stored=cells)
        return
    features = getattr(table, "features", None) or {}
    classes = {name: getattr(getattr(feature, "feature", feature), "names", None) for name, feature in features.items()}
    for number, item in enumerate(table, 1):
        if isinstance(item, Mapping):
            cells = [_named(plain(item[key]), classes.get(key)) for key in item]
            yield Row(number, tuple(map(str, item)), cells, stored=list(item.values()))
        elif isinstance(item, str):
            yield Row(number, (text_column,), [item])
        else:
            yield bad_row(number, f"is of the type {type(item).__name__}. Make it a text or a mapping")
