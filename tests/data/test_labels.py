"""How the labels of a table become codes."""

import json
from pathlib import Path

import openpyxl
import pandas
import pyarrow.parquet
import pytest

from ctrl_ft.messages.errors import InputError
from tests.chat import turns
from tests.data.reading import counts, documents, write


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_labels_in_an_object_in_a_nested_field_and_in_columns_of_their_own():
    scores = [{"rope": 1.0, "sail": 1.0, "oar": 0.0}, {"rope": 0.0, "sail": 0.1, "oar": 0.9}, {"rope": True, "sail": 0}]
    path = write(Path("t.jsonl"), "\n".join(json.dumps({"a": {"b": f"t{n}"}, "cats": s}) for n, s in enumerate(scores)))
    assert counts(path, code_column="cats", text_column="a.b") == {"oar": 1, "rope": 2, "sail": 1}
    assert documents(path, code_column="cats.rope", template="{a.b}!") == {"0": ["t1!"], "1": ["t0!"], "true": ["t2!"]}

    path = write(Path("t.tsv"), "text\tsite\tanger\tjoy\tfear\na\tx\t1\t0\t0\nb\ty\t0\t1.0\t\nc\tx\tTRUE\t0\t1\n")
    expected = {"anger": 2, "joy": 1, "fear": 1}
    assert counts(path, label_columns="anger,joy,fear") == expected
    assert counts(path, label_columns=["anger", "joy", "fear"], code_column="site") == expected | {"x": 2, "y": 1}
    with pytest.raises(InputError, match='line 2, has "x" as its "site", which is neither 0 nor 1'):
        counts(path, label_columns="anger,site")


def test_each_folder_of_texts_is_a_code():
    for name in ("harbour/0.txt", "harbour/deep/1.txt", "weather/0.txt", "weather/test.txt", "README"):
        write(Path("texts", name), name)
    assert counts("texts") == counts("texts/*/") == {"harbour": 2, "weather": 2}


def test_missing_values_are_neither_text_nor_code_and_one_number_is_one_code():
    write(Path("t.jsonl"), '{"text": NaN, "code": 1}\n{"text": "a", "code": 1.0}\n{"text": "b", "code": 1}\n')
    write(Path("t.csv"), "text,code\n#N/A,1\na,1.0\nb,1\n")
    book = openpyxl.Workbook()
    for row in (["text", "code"], ["#N/A", 1], ["a", 1.0], ["b", "1"], ["c", "#DIV/0!"]):
        book.active.append(row)
    book.save("t.xlsx")
    assert documents("t.jsonl") == documents("t.csv") == documents("t.xlsx", skip_bad_rows=True) == {"1": ["a", "b"]}
    with pytest.raises(InputError, match="line 1, has text but no code"):
        documents(write(Path("t.jsonl"), '{"text": "a", "code": NaN}'))


@pytest.mark.parametrize(
    "rows",
    [
        [
            {"prompt": "Q\n", "completion": "Good", "label": True},
            {"prompt": "Q\n", "completion": "Bad", "label": False},
        ],
        [{"prompt": "Q\n", "completion": text, "label": label} for text, label in (("Good", "True"), ("Bad", "FALSE"))],
        [{"prompt": "Q\n", "chosen": "Good", "rejected": "Bad"}],
        [{"question": "Q\n", "chosen": "Good", "rejected": "Bad"}],
    ],
)
def test_rated_rows_are_feedback(rows):
    expected = {"preferred": ["[Q\n]Good"], "rejected": ["[Q\n]Bad"]}
    assert documents(rows) == expected
    assert documents({"A": rows}) == expected | {"A": ["[Q\n]Good", "[Q\n]Bad"]}


def test_a_rating_is_of_the_last_answer_and_an_unclear_one_is_refused():
    row = {name: turns("Q", "A", "Q", name) for name in ("chosen", "rejected")}
    assert documents([row | {"prompt": "Q"}])["rejected"][1] == "\nUser: Q\nAssistant:] rejected"
    with pytest.raises(InputError, match="Make it true or false"):
        documents([{"prompt": "Q\n", "completion": "A", "label": 0}])
    assert counts([{"prompt": "Q\n", "completion": "A", "label": False}], code_column="label") == {"false": 1}


def test_a_hugging_face_data_set_gives_its_classes_their_names():
    features = {"info": {"features": {"text": {"_type": "Value"}, "label": {"names": ["neg", "pos"]}}}}
    table = pyarrow.table({"text": ["a", "b"], "label": [1, 0]}, metadata={"huggingface": json.dumps(features)})
    write(Path("set/dataset_info.json"), "{}")
    pyarrow.parquet.write_table(table, "set/train-00000-of-00001.parquet")
    assert documents("set", code_column="label") == {"neg": ["b"], "pos": ["a"]}


@pytest.mark.parametrize(
    "cells",
    [
        ["['sails']", "['sails', 'engine']", "[]"],
        ["['sails']", "['sails' 'engine']", "[]"],
        ["('sails',)", "{'engine', 'sails'}", "[]"],
        ["[np.str_('sails')]", '["engine", "sails"]', "[ ]"],
        ["[1, 0, 0]", "[1. 1. 0.]", "[False, False, False]"],
    ],
)
def test_a_list_of_labels_is_read_however_it_was_printed(cells):
    pandas.DataFrame({"text": ["a", "b", "c"], "code": cells}).to_csv("t.csv")
    found = documents("t.csv", label_names="sails,engine,bilge")
    assert {code: sorted(texts) for code, texts in found.items()} == {"sails": ["a", "b"], "engine": ["b"]}


def test_a_list_of_class_numbers_is_no_vector():
    assert counts([{"text": "a", "code": each} for each in ([0, 1], [2], [1, 0], [0])]) == {"0": 3, "1": 2, "2": 1}


@pytest.mark.parametrize(
    "stray", ["very good.", "ｖｅｒｙ ｇｏｏｄ", "Very good", "very_good", "'very good'", "very\u200b good"]
)
def test_a_slip_in_a_label_is_refused_with_its_line(stray):
    path = write(Path("t.csv"), f"text,code\na,very good\nb,bad\nc,{stray}\n")
    with pytest.raises(InputError, match=r"line 4: the codes 'very good' and .* differ only in"):
        documents(path)
    assert counts(path, code_case="merge") == {"very good": 2, "bad": 1}


def test_labels_that_differ_by_a_sign_are_distinct():
    names = "C C++ C# A+ A- A -1 1 1.5 15 ? ! .NET NET".split()
    assert counts([{"text": name, "code": name} for name in names]).keys() == set(names)
