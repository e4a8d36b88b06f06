import csv
import json

import pandas
import pytest

from ctrl_ft import api, attribute
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables.opening import read_rows
from ctrl_ft.settings import config

ROWS = [
    ["-5", "whale ship sail", "Sea", 'a "b",\nc'],
    ["007", "42 1024 365 7", "Sums", "=1+1"],
    ["3", "86400 99 2718", "Sea", ""],
    ["4", " ", "", "empty"],
]


@pytest.fixture
def table(tmp_path):
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([["id", "Body", "code", "note"], *ROWS])
    return tmp_path / "in.csv"


def test_every_cell_is_kept_no_formula_is_written_and_the_wrong_label_is_named(tuned, table, tmp_path, capsys):
    output = tmp_path / "out.csv"
    assert attribute.main([f"--model={tuned}", f"--input={table}", f"--output={output}", "--text_column=Body"]) == 0
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines() if "86400" in line] == [["5", "Sea"]]
    assert ",'=1+1," in output.read_text()
    assert "\n-5," in output.read_text()
    read = list(read_rows(Source(output, None, True), config.Text(text_column="Body")))
    assert read[0].header[:6] == ("id", "Body", "code", "note", "predicted_code", "probability")
    assert [list(row.cells[:4]) for row in read] == ROWS
    assert [row.cells[4] for row in read] == ["Sea", "Sums", "Sums", ""]
    assert all(float(row.cells[5]) > 0.9 for row in read[:3])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_typed_cells_keep_their_types(tuned, tmp_path, suffix):
    rows = [
        {"text": "whale ship", "tags": ["a"], "n": 2.5, "any": 1},
        {"text": "42 7", "tags": [], "n": None, "any": "x"},
    ]
    summary = api.attribute(model=tuned, input=rows, output=(output := tmp_path / f"out.{suffix}"))
    assert (summary["rows"], summary["agreement"]) == (2, None)
    first = (
        pandas.read_parquet(output).iloc[0] if suffix == "parquet" else json.loads(output.read_text().split("\n")[0])
    )
    assert (list(first["tags"]), first["n"], first["predicted_code"]) == (["a"], 2.5, "Sea")


def test_a_first_row_without_the_key_of_the_text_is_kept_unlabelled(tuned, tmp_path):
    api.attribute(model=tuned, input=[{"id": 1}, {"id": 2, "text": "whale ship"}], output=tmp_path / "out.jsonl")
    assert [json.loads(line)["predicted_code"] for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [
        None,
        "Sea",
    ]


def test_nothing_is_overwritten_and_a_missing_column_is_named(tuned, table, tmp_path):
    output = tmp_path / "out.csv"
    for options, message in (
        ({"input": table, "output": table}, "never overwritten"),
        ({"input": table, "output": output}, r'no column "text" \(it has: id, Body'),
        ({"input": [{"text": "a", "probability": 1}], "output": output}, "would be lost"),
    ):
        with pytest.raises(api.InputError, match=message):
            api.attribute(model=tuned, **options)
    assert not output.exists()
