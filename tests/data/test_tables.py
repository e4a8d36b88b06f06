import csv
import io
import itertools
import json
import re
import shlex
import sys
from pathlib import Path

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft import api
from ctrl_ft.data.reading.labels import Labels
from ctrl_ft.data.reading.schema import Schema
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables import json_rows, rows, workbooks
from ctrl_ft.data.reading.tables.documents import read_documents
from ctrl_ft.data.reading.templates import parse_template
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import spelled_for
from ctrl_ft.settings import config
from tests.data.reading import counts, documents, write
from tests.support import shared

ROWS = [('He said, "no";\nthen left.', "A"), ("plain", "B")]
CELL = '"He said, ""no"";\nthen left."'
OBJECTS = [{"text": text, "code": code} for text, code in ROWS]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, name="t", **options):
    source = Source(write(Path(name), content), None, True, schema=Schema.of(options))
    settings = config.Text(**options)
    return [(row.text, row.labels[0]) for _, _, row in read_documents(source, settings, Labels(settings))]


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
    monkeypatch.setattr(rows, "MAX_ROW_LENGTH", 100_000)
    with pytest.raises(InputError, match="is over 100,000 characters"):
        read(form.format("x" * 500_000))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "Question,Reply,Tone\nWhy is it so?,So.,x",
            r"Pass --prompt_template '\{Question\}\\n' --text_column Reply --code_column Tone\.",
        ),
        ("Answer,Query\nSo.,Why is it so?", r"Pass --prompt_template '\{Query\}\\n' --text_column Answer\.$"),
        ("Body,Genre\na,b", r'no column "text" \(it has: Body, Genre\). Pass --text_column Body --code_column Genre'),
        ("TEXT,Text ,code\na,b,c", "2 columns"),
        (f"text,code\n{CELL},A\na,b,c\n", "line 4, is malformed: it has 3 cells"),
        ("text,code\na,A\nalone\n", "line 3, is malformed"),
        ('text,code\na,A\n"open,B\nb,B\n', "line 3, is malformed"),
        ('{"text": "a", "code": "A"}\n\n{"text": "b", "code"\n', "line 3, is not valid JSON"),
        ('[{"text": "a", "code": "A"},\n', "ends before"),
        ('{"text": "a", "code": "A"}\n{"text": "b"}', 'line 2, has no column "code"'),
        ('{"text": ["a"], "code": "A"}', "has a list"),
        ('["a"]', "not an object"),
        ('{"text": ' + "[" * 1_000_000, "nests too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_table_is_named_with_its_line(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


CELLS = st.text(st.sampled_from('ab ,;\t"\n\\{[é\u2028'), min_size=1).filter(str.strip)


@given(
    st.lists(st.tuples(CELLS, CELLS.filter(lambda cell: not cell.startswith("["))), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
)
def test_what_the_standard_writers_write_is_read_back(monkeypatch, rows, delimiter):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows([("text", "code"), *rows])
    assert read(file.getvalue()) == rows
    objects = [{"text": text, "code": code} for text, code in rows]
    with monkeypatch.context() as patch:
        patch.setattr(json_rows, "_BLOCK", 16)
        assert read(json.dumps(objects, indent=1)) == read("\n".join(map(json.dumps, objects))) == rows


@given(st.sampled_from(["", "text,code\n", '{"text":', "["]), st.text(st.sampled_from('a1,;"\n{}[]: \\')))
def test_any_text_gives_rows_or_a_clear_error(start, rest):
    try:
        assert all(isinstance(text, str) for text, _ in read(start + rest, "name"))
    except InputError as error:
        assert str(error).startswith("name")


@given(st.lists(st.text(st.sampled_from('ab ",'), min_size=1).filter(str.strip), min_size=1, max_size=6))
def test_tsv_that_never_quotes_keeps_every_quote_mark(texts):
    expected = [(text, "A") for text in [*texts, 'a 12" pizza']]
    assert read("".join(f"{text}\t{code}\n" for text, code in expected), columns="text,code") == expected


@given(st.lists(st.sampled_from(["{a}", "{b c}", "{{", "}}", "x", " ", "é"])))
def test_a_template_is_filled_as_python_would(parts):
    template, cells = "".join([*parts, "{a}"]), {"a": "{0}", "b c": "%s"}
    assert "".join(cells.get(name, text) for text, name in parse_template(template)) == template.format_map(cells)


MESSAGES = [("system", "Be brief."), ("user", "Rain?"), ("assistant", "Yes."), ("user", "Much?"), ("assistant", "No.")]
CHAT = ["[System: Be brief.\nUser: Rain?\nAssistant:] Yes.", "[\nUser: Much?\nAssistant:] No."]
SHARE_GPT = [{"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in MESSAGES]


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        (
            "a.csv",
            '"2","Goal","It won."\n"1","Talks",""\n',
            {"columns": "code,a,b", "template": r"{a}\n{b}"},
            {"1": ["Talks\n"], "2": ["Goal\nIt won."]},
        ),
        ("a.txt", "__label__x __label__y Fine.\n__label__y So so.\n", {}, {"x": ["Fine."], "y": ["Fine.", "So so."]}),
        ("a.json.csv", "text,code\nLevel.,x\n", {}, {"x": ["Level."]}),
        (
            "a.csv",
            'text,code\n"open,x\nb,x\nc,d,x\ne,\nf,y\ng,y\n',
            {"skip_bad_rows": True},
            {"x": ["b"], "y": ["f", "g"]},
        ),
        (
            "a.jsonl",
            '{"text": "a", "code": 1}\n{"text": \n{"text": "b"}\n{"text": "c", "code": 1}',
            {"skip_bad_rows": True},
            {"1": ["a", "c"]},
        ),
        ("a.jsonl", '{"prompt": "1+1=", "completion": "2"}', {}, {"default": ["[1+1=]2"]}),
        (
            "a.json",
            '[{"q": "Hi", "in": "", "a": "Ciao"}]',
            {"prompt_template": r"{q}\n{in}\n", "text_column": "a"},
            {"default": ["[Hi\n\n]Ciao"]},
        ),
        (
            "a.jsonl",
            json.dumps({"code": "x", "messages": [{"role": r, "content": c} for r, c in MESSAGES]}),
            {},
            {"x": CHAT},
        ),
        ("a.json", json.dumps([{"id": 1, "conversations": SHARE_GPT}]), {}, {"default": CHAT}),
        ("a.json", json.dumps({"conversations": SHARE_GPT}), {"text_column": "value"}, {"default": CHAT}),
        ("a.json", '{"messages": [{"from": "Ada", "text": "Hi"}]}', {"code_column": "from"}, {"Ada": ["Hi"]}),
        ("a.csv", "x,Hi,\ny,Ho,\n", {"columns": "code,text"}, {"x": ["Hi"], "y": ["Ho"]}),
    ],
    ids=range(12),
)
def test_each_kind_of_table_gives_its_documents(name, content, options, expected):
    assert documents(write(Path(name), content), **options) == expected


@pytest.mark.parametrize(
    ("code", "content", "expected"),
    [
        ("", "calm\tSee you at six.\nurgent\tCall back now.\ncalm\tNo rush.\n", {"calm": 2, "urgent": 1}),
        ("X=", "ham\tStill on for lunch?\nspam\ttext\nham\tBring the map.\n", {"X": 3}),
        ("X=", 'A quiet day by the lake\n"Snow, at last"\nRain, again\n', {"X": 3}),
        (
            "",
            "id,date,url,my words,mood\n1,2020-01-02,https://a.example/1,We walked far.,glad\n"
            "2,2020-01-03,https://a.example/2,It leaked.,glum",
            {"glad": 1, "glum": 1},
        ),
        ("", '[{"instruction": "Name it.", "input": "", "output": "Yellow."}]', {"default": 1}),
        ("", "text####code\nWell, no.####a\nYes.####b\n", {"a": 1, "b": 1}),
        ("", '{"text": "a", "code": [1, 0, 0]}\n{"text": "b", "code": [1, 0, 1]}', {"label1": 2, "label3": 1}),
    ],
    ids=range(7),
)
def test_the_advice_is_flags_that_work(code, content, expected):
    input = code + str(write(Path("t.csv"), content))
    with pytest.raises(InputError) as refusal, spelled_for("command"):
        documents(input)
    flags = shlex.split(re.search(r"(?:Pass|as in) (--.*?)\.( |$)", str(refusal.value))[1])
    options = {flag[2:]: value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    assert counts(input, **options) == expected


@pytest.mark.parametrize("kind", ["lists", "objects", "files", "folders", "a column"])
def test_a_data_set_with_splits_lists_them_and_reads_the_one_that_is_asked_for(kind):
    splits = {"train": [["a", "book"], ["b", "time"], ["c", "book"]], "val": [["d", "time"], ["e", "book"]]}
    objects = {name: [{"text": text, "code": code} for text, code in part] for name, part in splits.items()}
    input, options = Path("set"), {"columns": "text,code"} if kind == "lists" else {}
    for name, row in [(split, row) for split in objects for row in objects[split]]:
        if kind == "folders":
            write(input / name / row["code"] / f"{row['text']}.txt", row["text"])
        elif kind == "files":
            write(input / f"{name}-{row['text']}.jsonl", json.dumps(row))
    if kind in ("lists", "objects"):
        input = write(Path("t.json"), json.dumps(splits if kind == "lists" else objects, indent=1))
    if kind == "a column":
        input = write(Path("t.json"), json.dumps([row | {"split": name} for name in objects for row in objects[name]]))
    else:
        with pytest.raises(InputError, match=r"splits.*train.*val.*Pass split='train'"):
            counts(input, **options)
    assert documents(input, split="train", **options) == {"book": ["a", "c"], "time": ["b"]}
    with pytest.raises(InputError, match="split"):
        counts(input, split="tset", **options)


def test_single_quotes_are_offered_and_never_skipped():
    path = write(Path("t.csv"), "Hafen;'Aus; zu stark.'\nWetter;Trocken.\nHafen;'Heut'' nicht.'\n")
    for skips in (False, True):
        with pytest.raises(InputError, match="""Pass "'" as quote_char"""):
            documents(path, columns="code,text", skip_bad_rows=skips)
    expected = {"Hafen": ["Aus; zu stark.", "Heut' nicht."], "Wetter": ["Trocken."]}
    assert documents(path, columns="code,text", quote_char="'") == expected


def test_lines_that_each_open_a_quote_are_skipped_in_linear_time(monkeypatch):
    lines, reader = itertools.count(), csv.reader
    monkeypatch.setattr(
        csv, "reader", lambda feed, **dialect: reader((t for t, _ in zip(feed, lines, strict=False)), **dialect)
    )
    assert read("text,code\n" + 'x",y,"z\n' * 2000 + "good,A\n" * 2000, skip_bad_rows=True) == [("good", "A")] * 2000
    assert next(lines) < 40 * 2000


def test_what_is_dropped_is_listed_and_the_first_documents_are_shown(capsys):
    documents(write(Path("t.csv"), "My export\ntext,code\nb,c,x\nFine.,x\n"), skip_bad_rows=True)
    log = capsys.readouterr().err
    assert all(part in log for part in ("line 1: My export", "t.csv, line 3, is malformed", "First of x: 'Fine.'"))


def test_a_folder_of_tables_is_read_as_tables_and_one_of_other_json_as_text():
    write(Path("months/jan.csv"), "body,stars\nSturdy.,5\n")
    write(Path("months/feb.csv"), "body,stars\nFine.,4\n")
    assert documents("X=months", text_column="body") == {"X": ["Fine.", "Sturdy."]}
    assert documents("months/*.csv", text_column="body", code_column="stars") == {"4": ["Fine."], "5": ["Sturdy."]}
    assert documents({"X": write(Path("configs/a.json"), '{"a": 1}').parent}) == {"X": ['{"a": 1}']}


@pytest.mark.parametrize("name", ["amazon_cells", "imdb", "yelp"])
def test_real_reviews_are_read_exactly(name):
    path = shared(f"reviews/{name}_labelled.txt")
    lines = [line.decode().split("\t") for line in path.read_bytes().splitlines()]
    assert documents(path, columns="text,code") == {c: [text for text, code in lines if code == c] for c in "01"}


def test_every_format_gives_the_same_records():
    texts = ['He said, "no";\nthen left.', "  Zoë 東京 ", "=1+1", "007", "NaN", "tab\there"]
    frame = pandas.DataFrame([{"text": f"{texts[n % 6]}{n or ''}", "code": n % 7} for n in range(10_000)])
    frame["text"] = frame.text.str.replace("=1", "a=1")  # pandas would write it as a formula.
    writers = {"csv": frame.to_csv, "parquet": frame.to_parquet, "xlsx": frame.to_excel}
    for suffix, save in writers.items():
        save(f"t.{suffix}", index=False)
    frame.to_json("t.jsonl", orient="records", lines=True)
    inputs = ["t.jsonl", *(f"t.{suffix}" for suffix in writers), frame, iter(frame.to_dict("records"))]
    for number, input in enumerate(inputs):
        api.build_records(input=input, model="scratch", output=f"r{number}")
    assert len({Path(f"r{number}/manifest.json").read_text() for number in range(len(inputs))}) == 1


def test_texts_in_memory_are_told_from_paths_and_errors_quote_little():
    path = write(Path("a.txt"), "In a file.")
    input = {"A": [str(path)], "B": api.Texts(["a.txt", "two"]), "C": pandas.Series(["three"])}
    assert documents(input) == {"A": ["In a file."], "B": ["a.txt", "two"], "C": ["three"]}
    for wrong in ({"A": ["Some text. " * 50_000]}, [3] * 50_000, [{"words" * 999: "a " * 50_000}]):
        with pytest.raises(InputError) as refusal:
            documents(wrong)
        assert len(str(refusal.value)) < 700


def test_a_typed_file_that_cannot_be_read_says_why(monkeypatch):
    for name in ("t.parquet", "t.xlsx"):
        with pytest.raises(InputError, match=f"{name} is damaged"):
            documents(write(Path(name), "text,code"))
    pandas.DataFrame({"text": ["a"], "code": ["b"]}).to_excel("t.xlsx")
    monkeypatch.setattr(workbooks, "MAX_XLSX_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to over"):
        documents("t.xlsx")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"\[tables\]"):
        documents("t.parquet")


@pytest.mark.parametrize("mark", ["####", "::", " ||| ", "~", r"\t"])
def test_any_delimiter_can_be_named(mark):
    content = 'A, b; "c"@x\n12" of snow@y\n'.replace("@", mark.replace(r"\t", "\t"))
    expected = [('A, b; "c"', "x"), ('12" of snow', "y")]
    assert read(content, delimiter=mark, columns="text,code") == expected


def test_an_odd_delimiter_is_named_and_most_of_a_table_is_never_skipped():
    with pytest.raises(InputError, match="Pass --delimiter '####'"):
        read("Fine.####a\nWell, no.####b\nYes.####a\n", columns="text,code", skip_bad_rows=True)
    with pytest.raises(InputError, match="2 of the 3 rows of t are bad"):
        read("Fine.~a\nWell, no.~b\nYes.~a\n", columns="text,code", skip_bad_rows=True)
