"""No row, column or cell of a user's table is lost, changed, or given another row's result."""

import datetime
import json

import pandas
import pyarrow
import pyarrow.parquet
import pytest

from ctrl_ft import api
from ctrl_ft.tables import reading
from tests.data.reading import documents, write
from tests.tables.shouting import Shouting, cells_of, shouted


@pytest.mark.parametrize("change", [sorted, lambda rows: rows[:-1], lambda rows: [*rows, "one more"]])
def test_an_input_that_is_saved_again_meanwhile_is_refused_and_spoils_no_result(change, tmp_path):
    rows = [f"row {number} {'x' * 100}" for number in range(384)]

    def save(texts):
        (tmp_path / "in.csv").write_text("\n".join(["text", *texts]) + "\n")

    save(rows)
    with pytest.raises(api.InputError, match="has changed while"):
        shouted(tmp_path / "in.csv", tmp_path / "out.csv", Shouting(meanwhile=lambda: save(change(rows))))
    assert not (tmp_path / "out.csv").exists()
    save(rows)
    shouted(tmp_path / "in.csv", tmp_path / "out.csv")
    assert cells_of(tmp_path / "out.csv")[1:] == [[row, row.upper()] for row in rows]


def test_a_file_that_appears_at_the_output_is_left_alone_and_the_work_is_kept(tmp_path):
    output = tmp_path / "out.csv"
    with pytest.raises(api.InputError, match="never overwritten"):
        shouted([{"text": "a"}], output, Shouting(meanwhile=lambda: output.write_text("mine")))
    assert output.read_text() == "mine"
    output.unlink()
    shouted([{"text": "a"}], output, Shouting(stops_at=0))
    assert cells_of(output) == [["text", "loud"], ["a", "A"]]


@pytest.mark.parametrize("other", [{"precision": "bfloat16"}, {"quantize": "int8"}, {"device": "cpu"}])
def test_a_table_is_not_finished_in_other_arithmetic_than_it_was_begun_in(other, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        shouted([{"text": "a"}], tmp_path / "out.csv", Shouting(stops_at=0))
    with pytest.raises(api.InputError, match=f"begun with another --{next(iter(other))}"):
        shouted([{"text": "a"}], tmp_path / "out.csv", **other)


def test_a_journal_that_does_not_record_its_precision_is_refused(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        shouted([{"text": "a"}], tmp_path / "out.csv", Shouting(stops_at=0))
    journal = tmp_path / "out.csv.journal"
    journal.write_text(journal.read_text().replace('"precision": "auto", ', ""))
    with pytest.raises(api.InputError, match=r"earlier release, which did not record --precision.*delete"):
        shouted([{"text": "a"}], tmp_path / "out.csv")


@pytest.mark.parametrize(
    "index",
    [pandas.Index([2, 0, 1], name="ticket"), [7, 7, 7], pandas.MultiIndex.from_tuples([("p", 2), ("p", 1), ("q", 0)])],
)
def test_a_data_frame_comes_back_with_its_index(index):
    frame = pandas.DataFrame({"text": ["a", "b", "c"], "size": pandas.Categorical([1, 2, 1])}, index=index)
    pandas.testing.assert_frame_equal(shouted(frame), frame.assign(loud=["A", "B", "C"]))
    assert list(frame) == ["text", "size"]
    assert shouted(frame["text"]).index.equals(frame.index)


def test_a_file_gets_a_data_frames_index_unless_that_only_counts_the_rows(tmp_path):
    frame = pandas.DataFrame({"text": ["a", "b"]})
    shouted(frame, tmp_path / "counted.csv")
    shouted(frame.set_axis(pandas.Index([9, 4], name="ticket")), tmp_path / "named.csv")
    assert cells_of(tmp_path / "counted.csv")[0] == ["text", "loud"]
    assert cells_of(tmp_path / "named.csv") == [["ticket", "text", "loud"], ["9", "a", "A"], ["4", "b", "B"]]


@pytest.mark.parametrize("column", ["text", "post.body"])
def test_a_list_of_objects_in_a_row_is_a_cell_and_not_more_rows(column, tmp_path):
    def holding(text):
        return {"text": text} if column == "text" else {"post": {"body": text}}

    rows = [{"id": 1, "tags": [{"text": "x"}, {"text": "y"}]}, holding("a") | {"tags": [{"k": 1}]}, holding("b")]
    path = write(tmp_path / "in.jsonl", "\n".join(map(json.dumps, rows)))
    expected = [row | {"loud": loud} for row, loud in zip(rows, [None, "A", "B"], strict=True)]
    assert shouted(path, text_column=column) == expected
    assert documents({"X": path}, text_column=column, skip_bad_rows=True) == {"X": ["a", "b"]}
    assert shouted(write(path, json.dumps(rows[1])), text_column=column) == [expected[1]]


def test_a_users_own_labelled_by_column_is_not_taken_for_ours(tmp_path):
    rows = [["text", "labelled_by", "note"], ["a", "kim", "@kim"], ["b", "lee", "'=kept"]]
    path = write(tmp_path / "in.csv", "\n".join(map(",".join, rows)))
    shouted(path, tmp_path / "out.csv")
    assert [row[:-1] for row in cells_of(tmp_path / "out.csv")] == rows
    assert [row["note"] for row in shouted(path)] == ["@kim", "'=kept"]


def test_escaping_is_said_can_be_undone_and_marks_no_row_as_the_models(tmp_path, capsys):
    rows = [{"text": "a", "=who": "@kim", "labelled_by": "kim"}, {"text": "b", "=who": "'@lee", "labelled_by": "lee"}]
    shouted(rows, tmp_path / "out.csv")
    assert cells_of(tmp_path / "out.csv") == [
        ["text", "'=who", "labelled_by", "loud", "ctrl_ft_escaped"],
        ["a", "'@kim", "kim", "A", "yes"],
        ["b", "''@lee", "lee", "B", "yes"],
    ]
    said = capsys.readouterr().err
    assert all(part in said for part in ("3 cells", "apostrophe", ".xlsx", ".jsonl"))
    task = Shouting()
    task.added = {}
    assert [row["=who"] for row in shouted(tmp_path / "out.csv", task=task)] == ["@kim", "'@lee"]
    shouted(tmp_path / "out.csv", tmp_path / "again.csv", task)
    assert cells_of(tmp_path / "again.csv") == cells_of(tmp_path / "out.csv")


@pytest.mark.parametrize("header", ["text,n_4,n,n", "text,n,n,n_3", "text,,,_3"])
def test_columns_that_share_a_title_all_stay(header, tmp_path):
    path = write(tmp_path / "in.csv", f"{header}\na,1,2,3\n")
    shouted(path, tmp_path / "out.csv")
    assert cells_of(tmp_path / "out.csv") == [[*header.split(","), "loud"], ["a", "1", "2", "3", "A"]]
    assert list(shouted(path)[0].values()) == ["a", "1", "2", "3", "A"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_line_breaks_and_spaces_in_a_cell_stay_and_the_model_reads_lf(end, tmp_path):
    path = write(tmp_path / "in.csv", f'text,"note, or\r\nremark"{end}"a\rb"," one\r\ntwo"{end}c, d{end}')
    shouted(path, tmp_path / "out.csv")
    expected = [["text", "note, or\r\nremark", "loud"], ["a\rb", " one\r\ntwo", "A\nB"], ["c", " d", "C"]]
    assert cells_of(tmp_path / "out.csv") == expected


DAY = datetime.date(2026, 3, 1)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([DAY, 5], ["2026-03-01", "5"]),
        ([DAY, datetime.datetime(2026, 3, 1, 9, 30)], ["2026-03-01", "2026-03-01 09:30:00"]),
        ([1.5, True], ["1.5", "true"]),
        ([[DAY], [5]], ['["2026-03-01"]', "[5]"]),
        ([{}, {}], ["{}", "{}"]),
        ([{"a": [{}]}, None], ['{"a": [{}]}', None]),
        ([DAY, None], [DAY, None]),
        ([1, 2.5], [1, 2.5]),
    ],
)
@pytest.mark.parametrize("table", [list, pandas.DataFrame])
def test_a_column_that_parquet_has_no_one_type_for_is_text(table, cells, expected, tmp_path):
    shouted(table([{"text": "a", "x": cell} for cell in cells]), tmp_path / "out.parquet")
    assert pyarrow.parquet.read_table(tmp_path / "out.parquet")["x"].to_pylist() == expected


def test_a_wide_table_is_read_no_more_often_than_a_narrow_one(tmp_path, monkeypatch):
    readings = []
    monkeypatch.setattr(reading, "read_rows", lambda *own, read=reading.read_rows: readings.append(1) or read(*own))
    shouted([{"text": "a"}], tmp_path / "narrow.parquet")
    narrow = len(readings)
    shouted([{"text": "a"} | {f"c{n}": n for n in range(100)}], tmp_path / "wide.parquet")
    assert len(readings) == 2 * narrow


def test_the_nulls_that_arrow_pads_objects_with_are_not_learned(tmp_path):
    answers = [{"calls": [{"heat": 90}]}, {"calls": [{"buy": "salt"}]}]
    table = pyarrow.table({"prompt": ["Q\n"] * 2, "completion": [answer["calls"] for answer in answers]})
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    expected = {"default": ['[Q\n][{"heat": 90}]', '[Q\n][{"buy": "salt"}]']}
    assert documents(tmp_path / "in.parquet") == documents(table.to_pandas(integer_object_nulls=True)) == expected


def test_only_the_rows_of_the_split_are_worked_on_and_keep_their_own_cells(tmp_path):
    frame = pandas.DataFrame({"text": [f"t{n}" for n in range(1100)], "Split": ["train"] * 1100})
    frame.loc[[3, 1050], "Split"] = "test"
    expected = frame.loc[[3, 1050]].assign(loud=["T3", "T1050"])
    pandas.testing.assert_frame_equal(shouted(frame, split="test"), expected)
    frame.to_parquet(tmp_path / "in.parquet", index=False)
    shouted(tmp_path / "in.parquet", tmp_path / "out.parquet", split="test")
    assert pandas.read_parquet(tmp_path / "out.parquet").to_dict("records") == expected.to_dict("records")
    with pytest.raises(api.InputError, match=r"no rows\. Check --split"):
        shouted(frame.head(), split="tset")


def test_bad_rows_are_refused_or_skipped_and_listed_as_in_training(tmp_path, capsys):
    path = write(tmp_path / "in.csv", "text,n\na,1\nb,2,3\nc,4\n")
    with pytest.raises(api.InputError, match=r"line 3, is malformed.*--skip_bad_rows"):
        shouted(path)
    shouted(path, tmp_path / "out.csv", skip_bad_rows=True)
    assert cells_of(tmp_path / "out.csv")[1:] == [["a", "1", "A"], ["c", "4", "C"]]
    assert capsys.readouterr().err.count("line 3, is malformed") == 1
    with pytest.raises(api.InputError, match="too many to skip"):
        shouted(write(path, "text,n\na,1\nb,2,3\nc,4,5\n"), skip_bad_rows=True)
