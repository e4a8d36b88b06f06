"""The path from a table to a table. A task that needs no model shows what the path itself does."""

import contextlib
import csv
import datetime
import decimal
import json
import tracemalloc

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from ctrl_ft import api
from tests.tables.shouting import Shouting, cells_of, shouted


def test_a_csv_file_keeps_every_row_cell_and_title(tmp_path):
    rows = [
        ["text", "n", "n", ""],
        ["a", "+44 20 7946", "#REF!", "007"],
        ["#N/A", "-", "Müller", 'a "b",\nc'],
        [""] * 4,
    ]
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([*rows, [], []])
    shouted(tmp_path / "in.csv", tmp_path / "out.csv")
    assert cells_of(tmp_path / "out.csv", ";") == [
        [*r, new] for r, new in zip(rows, ["loud", "A", "", ""], strict=True)
    ]


def test_a_byte_order_mark_stays_and_nothing_else_is_left_behind(tmp_path):
    (tmp_path / "in.csv").write_text("text\ncafé\n", encoding="utf-8-sig")
    shouted(tmp_path / "in.csv", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbftext,")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]


def test_a_gap_in_a_file_of_one_column_is_a_row(tmp_path):
    (tmp_path / "in.csv").write_text('text\na\n""\n\n#N/A\nb\n\n')
    assert [row["loud"] for row in shouted(tmp_path / "in.csv")] == ["A", None, None, None, "B"]


def test_a_cell_of_several_lines_in_a_file_of_one_column_is_one_row(tmp_path):
    texts = ["no bag, no call", 'they said "soon".\nit was not', "late\n\nagain"]
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([text] for text in ["text", *texts])
    assert [row["text"] for row in shouted(tmp_path / "in.csv")] == texts


def test_a_file_of_one_column_that_quotes_nothing_keeps_its_quote_marks(tmp_path):
    texts = ['"soon" they said', 'a cracked 12" screen', '"never again"']
    (tmp_path / "in.csv").write_text("\n".join(["text", *texts]))
    assert [row["text"] for row in shouted(tmp_path / "in.csv")] == texts


@pytest.mark.parametrize("source", ["csv", "memory"])
def test_no_new_formula_is_written_and_we_read_the_cells_back_as_they_were(source, tmp_path):
    rows = [{"text": "=a1", "n": "-5"}]
    (tmp_path / "in.csv").write_text("text,n\n=a1,-5\n")
    shouted(rows if source == "memory" else tmp_path / "in.csv", tmp_path / "out.csv")
    assert cells_of(tmp_path / "out.csv")[1] == ["'=a1", "-5", "'=A1", "yes"]
    task = Shouting()
    task.added = {}
    assert shouted(tmp_path / "out.csv", task=task) == [rows[0] | {"loud": "=A1", "ctrl_ft_escaped": "yes"}]


def test_parquet_keeps_its_types_and_its_metadata(tmp_path):
    classes = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["no", "yes"]}}}})}
    columns = {
        "text": ["a", None] * 700,
        "blob": [b"\xff\x00", None] * 700,
        "at": pyarrow.array([1, 2] * 700, pyarrow.timestamp("ns", "Asia/Tokyo")),
        "price": [decimal.Decimal("1.50")] * 1400,
        "whole": pyarrow.array([1.0, float("inf")] * 700, pyarrow.float32()),
        "label": pyarrow.array([0, 1] * 700, pyarrow.int8()),
    }
    pyarrow.parquet.write_table(given := pyarrow.table(columns, metadata=classes), tmp_path / "in.parquet")
    shouted(tmp_path / "in.parquet", tmp_path / "out.parquet")
    written = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert written.drop_columns("loud").equals(given, check_metadata=True)
    assert written["loud"].to_pylist() == ["A", None] * 700


def test_json_keeps_its_numbers_as_they_were_typed_and_its_ragged_rows(tmp_path):
    lines = [
        '{"id": 1}',
        '{"text": "a", "n": 2.50, "whole": 1.0, "tags": ["x"], "any": 1}',
        '{"text": "b", "any": "x"}',
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    for name in ("out.jsonl", "out.parquet"):
        shouted(tmp_path / "in.jsonl", tmp_path / name)
    expected = [f'{line[:-1]}, "loud": {new}}}' for line, new in zip(lines, ["null", '"A"', '"B"'], strict=True)]
    assert (tmp_path / "out.jsonl").read_text().splitlines() == expected
    second = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()[1]
    assert second == {"id": None, "text": "a", "n": 2.5, "whole": 1.0, "tags": ["x"], "any": "1", "loud": "A"}


def test_a_sheet_keeps_its_types(tmp_path):
    book, day = openpyxl.Workbook(), datetime.datetime(2026, 3, 1)
    for row in (["text", "day", "n"], ["a", day, 2.5], [], ["b", None, 3]):
        book.active.append(row)
    book.save(tmp_path / "in.xlsx")
    first, gap, last = shouted(tmp_path / "in.xlsx")
    assert (first, gap["loud"], last["n"]) == ({"text": "a", "day": day, "n": 2.5, "loud": "A"}, None, 3)


def test_a_data_frame_keeps_its_types(tmp_path):
    frame = pandas.DataFrame(
        {"text": ["a", "b"], "x": [1.0, None], "n": [1, 2], "at": pandas.to_datetime(["2026-01-01"] * 2)}
    )
    pandas.testing.assert_frame_equal(shouted(frame), frame.assign(loud=["A", "B"]))
    shouted(frame := frame.astype({"n": "category"}).set_axis(["p", "q"]), tmp_path / "out.parquet")
    assert list(pandas.read_parquet(tmp_path / "out.parquet").index) == ["p", "q"]


@pytest.mark.parametrize(
    ("trained", "content", "expected"),
    [
        ({"text_column": "message"}, "message,text\na,b\n", "A"),
        ({"text_column": "message"}, "text,n\nb,1\n", "B"),
        ({"template": "{title}: {body}"}, "title,body\na,b\n", "A: B"),
        ({"text_column": "post.body"}, '{"post": {"body": "a"}}', "A"),
        ({"columns": "text,code", "delimiter": "####"}, "a####1\n", "A"),
        ({"columns": "text,code"}, "id,text\n1,a\n", "A"),
    ],
)
def test_a_table_is_read_as_in_training(trained, content, expected, tmp_path):
    (tmp_path / "in.txt").write_text(content)
    assert [row["loud"] for row in shouted(tmp_path / "in.txt", trained=trained)] == [expected]


def test_it_goes_on_after_an_interruption_unless_the_input_has_changed(tmp_path):
    rows, output = [{"text": f"row {number}"} for number in range(300)], tmp_path / "out.jsonl"
    with contextlib.suppress(KeyboardInterrupt):
        shouted(rows, output, Shouting(stops_at=256))
    with (tmp_path / "out.jsonl.journal").open("a") as file:
        file.write('[{"loud": "torn')
    assert not output.exists()
    with pytest.raises(api.InputError, match="begun with another --input"):
        shouted(rows[1:], output)
    shouted(iter(rows), output, task := Shouting())
    assert task.firsts == [256]
    assert list(map(json.loads, output.read_text().splitlines())) == shouted(rows)
    assert not (tmp_path / "out.jsonl.journal").exists()


def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak(count):
        (tmp_path / f"{count}.csv").write_text("text\n" + "".join(f"{'long ' * 40}{n}\n" for n in range(count)))
        tracemalloc.start()
        shouted(tmp_path / f"{count}.csv", tmp_path / f"{count}-out.csv")
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    peak(10)
    assert peak(3000)[0] < 1.3 * peak(600)[0]


def test_what_would_be_lost_or_cannot_be_read_is_refused_before_any_work(tmp_path):
    (tmp_path / "in.csv").write_text("id,Body\n1,a\n")
    (tmp_path / "bad.csv").write_text("text,n\n" + "a,1\n" * 300 + "a,1,2\n")
    for given, output, message in (
        (tmp_path / "in.csv", "in.csv", "never overwritten"),
        (tmp_path / "in.csv", "out.csv", r'no column "text" \(it has: id, Body'),
        (tmp_path / "bad.csv", "out.csv", "line 302, is malformed"),
        ([{"text": "a", "loud": 1}], "out.csv", "would be lost"),
        ([{"text": "a"}], "out.txt", "must end in"),
    ):
        with pytest.raises(api.InputError, match=message):
            shouted(given, tmp_path / output, Shouting(stops_at=0))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.csv", "in.csv"]
