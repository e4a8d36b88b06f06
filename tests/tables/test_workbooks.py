import datetime

import openpyxl
import pytest

from ctrl_ft import api
from ctrl_ft.data.reading.tables.number_formats import formatted
from tests.data.reading import documents
from tests.tables.shouting import Shouting, cells_of, shouted


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def test_every_visible_sheet_with_the_columns_is_read_or_the_one_that_is_named(tmp_path, capsys):
    book = workbook(
        Draft=[["text", "code"], ["stale", "x"]],
        Notes=[["Ask Kim"]],
        May=[["text", "code"], ["a", "x"]],
        June=[["code", "text"], ["y", "b"]],
        New=[["text"], ["c"]],
    )
    book["Draft"].sheet_state = "hidden"
    book.active = 1
    book.save(path := tmp_path / "in.xlsx")
    assert documents(path) == {"x": ["a"], "y": ["b"]}
    said = capsys.readouterr().err
    assert all(part in said for part in ("are read: May, June", "(hidden sheets): Draft", "columns): Notes, New"))
    assert [row["loud"] for row in shouted(path)] == ["A", "B", "C"]
    assert documents(path, sheet="draft") == {"x": ["stale"]}
    assert shouted(path, sheet="June") == [{"code": "y", "text": "b", "loud": "B"}]
    with pytest.raises(api.InputError, match=r'no sheet "Jun".*Did you mean June'):
        shouted(path, sheet="Jun")


def test_a_merged_label_holds_for_all_its_rows_and_a_merged_text_is_no_label(tmp_path):
    rows = [["Reviews"], ["text", "code", "shop"], ["a", "x", "p"], ["b", None, "q"], ["c", "y"], ["d"], ["The end"]]
    book = workbook(Sheet=rows)
    for cells in ("A1:C1", "B3:B4", "B5:C6", "A7:C7"):
        book["Sheet"].merge_cells(cells)
    book.save(path := tmp_path / "in.xlsx")
    labels = [(row["code"], row["shop"]) for row in shouted(path)]
    assert labels == [("x", "p"), ("x", "q"), ("y", "y"), ("y", "y"), (None, None)]
    assert documents(path, skip_bad_rows=True) == {"x": ["a", "b"], "y": ["c", "d"]}


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (42, "00000", "00042"),
        (12345678, "000\\-00\\-0000", "012-34-5678"),
        (7, '"INV-"0000', "INV-0007"),
        (2.5, "0.00", "2.50"),
        (2.125, "0.00", "2.125"),
        (0.07, "0%", "7%"),
        (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
        (-3, '"$"#,##0_);[Red]\\("$"#,##0\\)', "($3)"),
        (-3, "0.0", "-3.0"),
        (1500, "0.00E+00", "1500"),
        (0.5, "# ?/?", "0.5"),
        (datetime.datetime(2026, 3, 1), "dd/mm/yyyy", "2026-03-01"),
        (datetime.datetime(2026, 3, 1, 9, 30), "yyyy-mm-dd h:mm", "2026-03-01 09:30"),
        (datetime.time(9, 30), "h:mm:ss", "09:30:00"),
        (datetime.timedelta(hours=26), "[h]:mm", "26:00"),
    ],
)
def test_a_cell_is_spelled_as_its_format_shows_it(value, number_format, shown):
    assert str(formatted(value, number_format)) == shown


def test_formatted_cells_keep_their_look_in_text_and_their_value_where_there_are_types(tmp_path):
    day = datetime.datetime(2026, 3, 1)
    formats = ["General", "00000", "yyyy-mm-dd", "0%"]
    book = workbook(Sheet=[["text", "code", "day", "share"], ["a", 42, day, 0.25], ["b", 7, day, 0.5]])
    for row in book["Sheet"].iter_rows(min_row=2):
        for cell, number_format in zip(row, formats, strict=True):
            cell.number_format = number_format
    book.save(path := tmp_path / "in.xlsx")
    assert shouted(path)[0] == {"text": "a", "code": "00042", "day": day.date(), "share": 0.25, "loud": "A"}
    assert documents(path, number_column="share").keys() == {"00042", "00007", "share=0.25", "share=0.5"}
    shouted(path, tmp_path / "out.csv")
    assert cells_of(tmp_path / "out.csv")[1] == ["a", "00042", "2026-03-01", "25%", "A"]
    shouted(path, tmp_path / "out.xlsx")
    written = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert [cell.value for cell in written] == ["a", 42, day, 0.25, "A"]
    assert [cell.number_format for cell in written[1:4]] == formats[1:]


def test_a_formula_with_no_result_is_pointed_out(tmp_path, capsys):
    workbook(Sheet=[["text", "n"], ["a", "=1+1"]]).save(tmp_path / "in.xlsx")
    shouted(tmp_path / "in.xlsx")
    assert "1 formulas with no stored result" in capsys.readouterr().err


def test_text_stays_text_in_a_workbook_and_reads_back_as_it_was(tmp_path):
    texts = ["=1+1", "{=A1}", "007", "@kim", "https://a.example", " a\r\nb\x07 ", "_x000D_", "<r>a</r>", "TRUE"]
    shouted([{"text": text, "id": 10**18 + 1} for text in texts], tmp_path / "out.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert {cell.data_type for row in sheet for cell in row} == {"s"}
    task = Shouting()
    task.added = {}
    rows = shouted(tmp_path / "out.xlsx", task=task)
    assert [(row["text"], row["id"]) for row in rows] == [(text, "1000000000000000001") for text in texts]


def test_a_cell_that_no_sheet_can_hold_is_refused_before_any_work(tmp_path):
    with pytest.raises(api.InputError, match="Row 2 has a cell of 40,000 characters"):
        shouted([{"text": "a"}, {"text": "a" * 40_000}], tmp_path / "out.xlsx", Shouting(stops_at=0))
