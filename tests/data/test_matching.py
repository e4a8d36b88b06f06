"""`evaluate --input` and the table commands read a new table by the same rules."""

import dataclasses

import pytest

from ctrl_ft import api
from ctrl_ft.control.conditions import Column
from ctrl_ft.data.reading.schema import Schema
from ctrl_ft.data.records.store import VALIDATION
from ctrl_ft.evaluation import texts
from ctrl_ft.settings import config
from tests.data.reading import write
from tests.tables.shouting import MODEL, shouted


def evaluated(path, trained, **options):
    model = dataclasses.replace(MODEL, history={"settings": trained, "base": "scratch"})
    with texts.find(config.Evaluate(input=path, **options), model) as real:
        records = real.held_out["A"].stream(VALIDATION, "A")
        return [model.tokenizer.decode(record.tokens[:-1]) for record in records]


def labelled(path, trained, **options):
    return [row["loud"].lower() for row in shouted(path, trained=trained, **options)]


@pytest.mark.parametrize("read", [evaluated, labelled])
@pytest.mark.parametrize(
    ("trained", "content", "options"),
    [
        ({"columns": "code,text"}, "A,tea\n", {}),
        ({"columns": "code,text"}, "text,code\ntea,A\n", {}),
        ({"columns": "code,text"}, "tea,A\n", {"columns": "text,code"}),
        ({"text_column": "body", "code_column": "mood"}, "text,body,mood\nno,tea,A\n", {}),
        ({"text_column": "body", "code_column": ["mood"]}, "text,code\ntea,A\n", {}),
        ({"template": "{a}{b}"}, "a,b,code\nte,a,A\n", {}),
        ({"template": "{a}{b}"}, "a,b,code\ntea,no,A\n", {"text_column": "a"}),
        ({"delimiter": "####"}, "text####code\ntea####A\n", {}),
    ],
)
def test_a_table_is_read_as_in_training_unless_it_or_a_flag_says_otherwise(read, trained, content, options, tmp_path):
    assert read(write(tmp_path / "in.csv", content), trained, **options) == ["tea"]


@pytest.mark.parametrize("read", [evaluated, labelled])
@pytest.mark.parametrize("columns", ["code,text", "text,code", "id,text"])
@pytest.mark.parametrize("content", ["review,id\nNice tea.,1\nBad tea.,2\n", "review\nNice tea.\nBad tea.\n"])
def test_a_header_with_other_names_is_never_taken_for_a_row(read, columns, content, tmp_path):
    with pytest.raises(api.InputError, match=r'no column "text" \(it has: review'):
        read(write(tmp_path / "in.csv", content), {"columns": columns})


def test_a_model_that_was_trained_from_records_has_the_columns_of_its_codes():
    codes = dataclasses.replace(MODEL.codes, columns={"shop": Column(("A",)), "drink": Column(("Café",))})
    assert Schema.of_model({"settings": {"code_column": ["code"]}}, codes).code_column == ("shop", "drink")
