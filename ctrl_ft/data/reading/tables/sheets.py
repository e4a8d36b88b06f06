"""Read the cells of one sheet of a workbook, with merged cells filled in."""

import collections
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

from ctrl_ft.data.reading.tables import headers
from ctrl_ft.data.reading.tables.cells import SHEET_ERRORS, as_text, plain
from ctrl_ft.data.reading.tables.number_formats import formatted
from ctrl_ft.data.reading.tables.rows import Row
from ctrl_ft.messages import console

_NAMESPACE = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"


class _Merge(NamedTuple):
    """A range of merged cells. Rows and columns count from 0."""

    rows: range
    columns: range

    def first_column_only(self) -> "_Merge":
        return self._replace(columns=self.columns[:1])


def _lacks_its_result(cell: ElementTree.Element) -> bool:
    """Return whether a cell is a formula that no spreadsheet has computed, as in a file that a script wrote."""
    is_formula = cell.find(f"{_NAMESPACE}f") is not None
    return is_formula and not cell.findtext(f"{_NAMESPACE}v") and cell.get("t") != "str"


def _merges_of(name: str, sheet: Any) -> list[_Merge]:
    """Return a sheet's merged ranges, and warn of formulas with no result. openpyxl streams neither."""
    from openpyxl.utils import range_boundaries

    merges = []
    uncomputed = 0
    with sheet._get_source() as xml:
        for _, element in ElementTree.iterparse(xml):
            if element.tag == f"{_NAMESPACE}row":
                uncomputed += sum(map(_lacks_its_result, element))
                element.clear()
            elif element.tag == f"{_NAMESPACE}mergeCell":
                left, top, right, bottom = range_boundaries(element.get("ref"))
                merges.append(_Merge(range(top - 1, bottom), range(left - 1, right)))
    if uncomputed:
        console.warn(
            f"{name} has {uncomputed:,} formulas with no stored result, which read as empty. "
            "Open it in a spreadsheet and save it, to have them computed."
        )
    return merges


def _value(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    if cell.value is None:
        return None
    return unescape(cell.value) if isinstance(cell.value, str) else formatted(cell.value, cell.number_format)


def lines_of(sheet: Any) -> Iterator[list[Any]]:
    """Yield the values of each row of a sheet, up to its last cell that holds one."""
    sheet.reset_dimensions()  # Some programs state them wrongly, which would lose rows.
    for cells in sheet.iter_rows():
        values = list(map(_value, cells))
        while values and values[-1] is None:
            values.pop()
        yield values


def head_of(lines: Iterable[Sequence[Any]]) -> list[list[str]]:
    """Return as text the first lines of a sheet, among which its header is."""
    head = itertools.islice(lines, headers.SEARCHED_LINES)
    return [[as_text(plain(value)) for value in values] for values in head] or [[]]


def _filled(lines: Iterable[list[Any]], merges: Iterable[_Merge]) -> Iterator[list[Any]]:
    """Yield the lines with the value of each merged range in all of its cells. The file has it only in the first."""
    starting = collections.defaultdict(list)
    for merge in merges:
        starting[merge.rows.start].append(merge)
    active: list[tuple[_Merge, Any]] = []
    for index, values in enumerate(lines):
        active = [(merge, value) for merge, value in active if index in merge.rows]
        active += [(merge, values[merge.columns[0]]) for merge in starting[index] if merge.columns[0] < len(values)]
        del starting[index]
        for merge, value in active:
            values += [None] * (merge.columns.stop - len(values))
            for column in merge.columns:
                values[column] = value
        yield values


def _is_a_label(merge: _Merge, header: Sequence[str], text_columns: Collection[str]) -> bool:
    """Return whether a merged range gives a value to several columns, and is no banner or wide cell of text."""
    titles = [headers.fold(title) for title in header[merge.columns.start : merge.columns.stop]]
    return len(titles) == len(merge.columns) and all(title and title not in text_columns for title in titles)


def _row(number: int, header: tuple[str, ...], values: list[Any]) -> Row:
    if not values:
        return Row(number, header, [], stored=[])
    stored = values + [None] * (len(header) - len(values))
    cells = [None if value in SHEET_ERRORS else plain(value) for value in stored]
    texts = tuple(map(as_text, cells))
    holds_data = "".join(texts).strip() and texts != header
    return Row(number, header, cells if holds_data else [], stored=stored)


def read(
    name: str, sheet: Any, header: tuple[str, ...], wanted: Collection[str], text_columns: Collection[str]
) -> Iterator[Row]:
    """Yield the rows of a sheet. Unless a `header` is given, it is the line that names the most `wanted` columns."""
    merges = _merges_of(name, sheet)
    first_row = 0
    if not header:
        head = head_of(_filled(lines_of(sheet), map(_Merge.first_column_only, merges)))
        index = headers.position(head, wanted)
        headers.list_lines_above(name, head[:index])
        header = tuple(head[index])
        first_row = index + 1
    merges = [merge if _is_a_label(merge, header, text_columns) else merge.first_column_only() for merge in merges]
    numbered = enumerate(_filled(lines_of(sheet), merges), 1)
    for number, values in itertools.islice(numbered, first_row, None):
        yield _row(number, header, values)
