import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft.data import tables
from ctrl_ft.messages.errors import InputError

COLUMNS = {"text_column": "text", "code_column": "code"}
ROWS = [('He said, "no";\nthen left.', "A"), ("plain", "B")]
CELL = '"He said, ""no"";\nthen left."'
OBJECTS = [{"text": text, "code": code} for text, code in ROWS]


def read(content, name="t"):
    return [(row["text_column"], row["code_column"]) for _, row in tables.rows(name, io.StringIO(content), COLUMNS)]


@pytest.mark.parametrize(
    "content",
    [
        f"text,code\n{CELL},A\nplain,B",
        f"text;code\n{CELL};A\nplain;B\n",
        f"code\tid\ttext\nA\t1\t{CELL}\nB\t2\tplain\n",
        f'"Code ", TEXT\nA, {CELL}\nB, plain\n',
        f"sep=;\nMy texts, 2026\n\ntext;code;;\n;;;\n{CELL};A;;\n\nplain;B;;\n",
        f"[draft] text\ntext,code\n{CELL},A\ntext,code\nplain,B\n",
        json.dumps(OBJECTS, indent=2),
        json.dumps({"data": OBJECTS}),
        "\n\n".join(map(json.dumps, OBJECTS)).replace('"text"', '"Text"'),
    ],
)
def test_a_table_reads_the_same_however_it_is_laid_out(content):
    assert read(content) == ROWS


@pytest.mark.parametrize("form", ['text,code\n"{}",A', '{{"text": "{}", "code": "A"}}'])
def test_a_very_long_cell_is_read_and_an_endless_one_refused(form, monkeypatch):
    assert read(form.format("x" * 500_000)) == [("x" * 500_000, "A")]
    monkeypatch.setattr(tables, "MAX_ROW_LENGTH", 100_000)
    with pytest.raises(InputError, match="is over 100,000 characters"):
        read(form.format("x" * 500_000))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Body,Genre\na,b", r'no column "text" \(it has: Body, Genre\). Pass --text_column Body'),
        ("text,Text ,code\n".replace("text", "TEXT"), "2 columns"),
        (f"text,code\n{CELL},A\na,b,c\n", "line 4, is malformed: it has 3 cells"),
        ("text,code\na,A\nalone\n", "line 3, is malformed"),
        ('text,code\na,A\n"open,B\nb,B\n', "line 3, is malformed"),
        ('{"text": "a", "code": "A"}\n\n{"text": "b", "code"\n', "line 3, is not valid JSON"),
        ('[{"text": "a", "code": "A"},\n', "ends before"),
        ('{"text": "a", "code": "A"}\n{"text": "b"}', 'line 2, has no column "code"'),
        ('{"text": ["a"], "code": "A"}', "has a list"),
        ('["a"]', "not an object"),
    ],
)
def test_a_malformed_table_is_named_with_its_line(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


CELLS = st.text(st.sampled_from('ab ,;\t"\n\\{[é\u2028'), min_size=1).filter(str.strip)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_what_the_standard_writers_write_is_read_back(monkeypatch, rows, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([("text", "code"), *rows])
    assert read(file.getvalue()) == rows
    objects = [{"text": text, "code": code} for text, code in rows]
    with monkeypatch.context() as patch:
        patch.setattr(tables, "_BLOCK", 16)
        assert read(json.dumps(objects, indent=1)) == read("\n".join(map(json.dumps, objects))) == rows


@given(st.sampled_from(["", "text,code\n", '{"text":', "["]), st.text(st.sampled_from('a1,;"\n{}[]: \\')))
def test_any_text_gives_rows_or_a_clear_error(start, rest):
    try:
        assert all(isinstance(text, str) for text, _ in read(start + rest, "name"))
    except InputError as error:
        assert str(error).startswith("name")
