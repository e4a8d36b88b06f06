"""Open an xlsx workbook, and choose the sheets to read."""

import zipfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctrl_ft.data.reading.tables import damage, headers, sheets
from ctrl_ft.data.reading.tables.rows import Row
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError, nearest, needs_extra
from ctrl_ft.messages.flags import flag

MAX_XLSX_BYTES = 500_000_000  # Unpacked. All of its strings are held at once.


@dataclass(frozen=True)
class Wanted:
    """What the sheets are searched for. Titles are folded."""

    sheet: str | None  # As --sheet names it.
    header: tuple[str, ...]  # As --columns names it, for sheets that have none.
    columns: Collection[str]
    text_columns: Collection[str]
    needs_codes: bool  # If not, any sheet with a text column will do.

    def fit(self, sheet: Any) -> tuple[bool, int]:
        """Rank a sheet: by whether it has a text column, and then by how many of the wanted columns it has."""
        head = sheets.head_of(sheets.lines_of(sheet))
        if self.header:
            return max(map(len, head)) == len(self.header), 0
        titles = head[headers.position(head, self.columns)]
        has_a_text = any(headers.fold(title) in self.text_columns for title in titles)
        named, _ = headers.merit(titles, self.columns)
        return has_a_text, 0 if has_a_text and not self.needs_codes else named


def _named(path: Path, every_sheet: Sequence[Any], title: str) -> Any:
    """Return the sheet that has this title. Spreadsheets ignore the case of one."""
    by_title = {sheet.title.casefold(): sheet for sheet in every_sheet}
    if title.casefold() not in by_title:
        advice = nearest(title, [sheet.title for sheet in every_sheet])
        raise InputError(f'{path} has no sheet "{title}", which {flag("sheet")} names. {advice}')
    return by_title[title.casefold()]


def _chosen(path: Path, every_sheet: Sequence[Any], wanted: Wanted) -> list[Any]:
    """Return the sheet that was asked for, or else all the visible ones that fit best."""
    if wanted.sheet is not None:
        return [_named(path, every_sheet, wanted.sheet)]
    fits = {sheet: wanted.fit(sheet) for sheet in every_sheet if sheet.sheet_state == "visible"}
    if not fits:
        raise InputError(f"Every sheet of {path} is hidden. Name one with {flag('sheet')}.")
    best = max(fits.values())
    chosen = [sheet for sheet, fit in fits.items() if fit == best]
    if not any(best):  # None has the columns, so one that holds anything is enough to give advice on.
        chosen = [max(chosen, key=lambda sheet: any(sheets.head_of(sheets.lines_of(sheet))))]
    if len(every_sheet) > 1:
        console.say(f"Sheets of {path} that are read: {_titles(chosen)}. --sheet chooses one.")
    if hidden := [sheet for sheet in every_sheet if sheet not in fits]:
        console.say(f"Skipped (hidden sheets): {_titles(hidden)}")
    if others := [sheet for sheet in fits if sheet not in chosen]:
        console.say(f"Skipped (sheets without those columns): {_titles(others)}")
    return chosen


def _titles(some_sheets: Sequence[Any]) -> str:
    return console.listing([sheet.title for sheet in some_sheets], 20)


def read(path: Path, wanted: Wanted) -> Iterator[Row]:
    """Yield the rows of a workbook, sheet after sheet."""
    needs_extra("openpyxl", "tables", f"Reading {path}")
    import openpyxl

    with damage.explained(path, "xlsx"), path.open("rb") as file:
        if sum(entry.file_size for entry in zipfile.ZipFile(file).infolist()) > MAX_XLSX_BYTES:
            raise InputError(
                f"{path} unpacks to over {MAX_XLSX_BYTES / 1e6:.0f} MB. Save it as CSV, which has no limit."
            )
        every_sheet = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        for sheet in _chosen(path, every_sheet, wanted):
            title = sheet.title if len(every_sheet) > 1 else ""
            name = f"{path}, sheet {title}" if title else str(path)
            for row in sheets.read(name, sheet, wanted.header, wanted.columns, wanted.text_columns):
                yield row._replace(sheet=title)
