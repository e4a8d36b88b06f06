"""Several codes at once, from a table to the report, the exports and a made data set."""

import collections
import itertools
import json
import random

import numpy as np
import pandas
import pytest
import tensorflow as tf

from ctrl_ft import __main__, api
from ctrl_ft.data.records.store import Records
from ctrl_ft.synthesis.samples import Samples
from ctrl_ft.tokenizers.huggingface import encode_and_decode
from tests.chat import write_rows
from tests.labelling.encoders import write_encoder
from tests.support import ATTRIBUTES, TINY, UNSEEN, attributes_of, write_attributes

CELLS = list(itertools.product(*ATTRIBUTES.values()))
EXACT = {"precision": "float32", "seed": 0, "max_tokens": 30}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("attributes")
    options = TINY | {
        "family": "gpt2",
        "heads": 4,
        "layers": 2,
        "steps": 500,
        "batch_size": 16,
        "learning_rate": 1e-2,
        "code_column": list(ATTRIBUTES),
        "keep_names": True,  # Its words of chance look like references.
        "labeller": True,
        "encoder": write_encoder(folder / "encoder", ["cat", "cub", "calf", "dog", "dingo", "doe"]),
    }
    return api.train(**options, input=write_attributes(folder / "rows.jsonl"), output=folder / "run")


@pytest.fixture(scope="module")
def model(run):
    return api.load(run, precision="float32")


def test_a_document_is_stored_once_and_counted_under_each_code(tmp_path):
    rows = [("one", "yes", ["x", "yes"]), ("two", "no", "x;y"), ("three", None, '["y"]'), ("four", "", [])]
    table = write_rows(tmp_path / "t.jsonl", [dict(zip(("text", "a", "b"), row, strict=True)) for row in rows])
    options = {"model": "scratch", "validation_fraction": 0, "code_column": ["a", "b"], "code_separator": ";"}
    codes = api.build_records(input=table, output=tmp_path / "r", **options)["codes"]
    assert {code: own["documents"] for code, own in codes.items()} == {"no": 1, "a=yes": 1, "x": 2, "y": 2, "b=yes": 1}
    assert sorted(record.codes for record in Records(tmp_path / "r").stream("train", "y")) == [("no", "x", "y"), ("y",)]
    assert (tmp_path / "r/train-00000.tfrecords").read_bytes().count("two".encode("utf-32-le")) == 1

    (tmp_path / "more.txt").write_text("five")
    api.build_records(input={"no": tmp_path / "more.txt"}, output=tmp_path / "s", model="scratch")
    run = api.train(**TINY, records=[tmp_path / "r", tmp_path / "s"], steps=4, output=tmp_path / "run")
    assert Records(run / "records").manifest["train_tokens"] == len("one two three four five ")
    assert api.load(run).columns == {"a": ["no", "a=yes"], "b": ["x", "y", "b=yes"]}


@pytest.mark.slow
def test_every_combination_steers_and_a_column_can_be_left_open(model):
    for cell in CELLS:
        samples = model.generate("", "+".join(reversed(cell)), samples=12, max_tokens=30, seed=0)
        assert np.mean([attributes_of(sample.text) == cell for sample in samples]) > 0.8, cell
    found = [attributes_of(sample.text) for sample in model.generate("", "loud", samples=40, max_tokens=30, seed=0)]
    assert np.mean(["loud" in cell for cell in found]) > 0.9
    assert {"cat", "dog", "small", "large"} <= set(itertools.chain(*found))


@pytest.mark.slow
def test_attribute_ranks_each_column(model):
    ranked = model.attribute("dingo 800 HJKMQV.")
    assert [(code.column, code.control_code) for code in ranked[::2]] == list(zip(ATTRIBUTES, UNSEEN, strict=True))
    assert sum(code.probability for code in ranked) == pytest.approx(3)


@pytest.mark.slow
def test_the_report_sets_seen_beside_unseen(run, tmp_path):
    figures = api.evaluate(model=run, output=tmp_path / "report.html", precision="float32", samples=12, max_tokens=30)
    joints = figures["combinations"]
    assert (joints["seen combinations"]["samples"], joints["unseen combinations"]["samples"]) == (7 * 12, 12)
    assert min(joints[title]["all_correct"] for title in ("real held-out text", "seen combinations")) > 0.8
    assert list(joints["unseen combinations"]["by_column"]) == list(ATTRIBUTES)
    assert "dog+large+calm (unseen)" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_exports_take_combinations(run, model, tmp_path):
    codes = ["calm+dog+large", "cat", "loud+small", ""]
    saved = tf.saved_model.load(str(api.export(model=run, output=tmp_path / "saved")))
    written = saved.generate([""] * 4, codes, max_tokens=30)["text"].numpy()
    assert [text.decode() for text in written] == [
        s.text for s in model.generate([""] * 4, codes, max_tokens=30, seed=0)
    ]
    for wrong, message in (("cat+dog", "cannot join"), ("cat+hot", "Unknown")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            saved.generate([""], [wrong])

    folder = api.export(model=run, output=tmp_path / "hf", format="huggingface")
    assert api.load(folder).columns == model.columns
    encode, _ = encode_and_decode(json.loads((folder / "tokenizer.json").read_bytes()), reads_special_tokens=True)
    text = json.loads((folder / "control_codes.json").read_text())["+".join(UNSEEN)]
    assert encode(text).ids == model.code_ids(codes[0])


@pytest.mark.slow
def test_twenty_columns_cost_a_row_for_each_value_and_two_that_agree_get_a_warning(tmp_path, capsys):
    rng = random.Random(0)
    rows = [{f"c{n}": f"v{rng.randrange(10)}" for n in range(19)} for _ in range(300)]
    rows = [{"text": " ".join(row.values())[:20], **row, "twin": row["c3"]} for row in rows]
    options = TINY | {"code_tokens": None, "sequence_len": 48, "steps": 2, "code_column": list(rows[0])[1:]}
    model = api.load(api.train(**options, input=write_rows(tmp_path / "t.jsonl", rows), output=tmp_path / "run"))
    assert [line.split()[1:4] for line in capsys.readouterr().err.splitlines() if "agree" in line] == [
        ["c3", "and", "twin"]
    ]
    condition = "+".join(codes[-1] for codes in model.columns.values())
    assert len(model.code_ids(condition)) == 21
    assert max(model.code_ids(condition)) == 257 + 200
    assert model.generate("", condition, max_tokens=4, temperature=0)[0].finish_reason


@pytest.mark.slow
@pytest.mark.parametrize("read", [pandas.read_csv, pandas.read_parquet], ids=["csv", "parquet"])
def test_synthesize_writes_even_new_rows_that_read_back(run, read, tmp_path):
    path = tmp_path / f"made.{read.__name__.removeprefix('read_')}"
    summary = api.synthesize(model=run, rows=42, output=path, **EXACT)
    table = read(path)
    assert list(table) == ["text", *ATTRIBUTES, "labelled_by"]
    cells = list(table[list(ATTRIBUTES)].itertuples(index=False, name=None))
    assert collections.Counter(cells) == {cell: 6 for cell in CELLS if cell != UNSEEN}
    assert np.mean([attributes_of(text) == cell for text, cell in zip(table.text, cells, strict=True)]) > 0.9
    assert len(set(table.text) - set(pandas.read_json(run.parent / "rows.jsonl", lines=True).text)) == 42
    assert summary["drawn"] >= 42 + sum(summary["rejected"].values())
    assert list(summary["classifier"]) == list(ATTRIBUTES)
    if path.suffix == ".csv":
        codes = api.build_records(input=path, code_column=list(ATTRIBUTES), model="scratch", output=tmp_path / "r")[
            "codes"
        ]
        assert {own["documents"] for own in codes.values()} == {18, 24}


@pytest.mark.slow
def test_synthesize_makes_a_combination_that_training_lacked_if_it_is_named(run):
    rows = api.synthesize(model=run, rows=6, control_code="+".join(UNSEEN), **EXACT)
    assert [attributes_of(row["text"]) for row in rows] == [UNSEEN] * 6


@pytest.mark.slow
def test_synthesize_resumes_to_the_same_rows_and_overwrites_nothing(run, tmp_path, monkeypatch, capsys):
    options = EXACT | {"model": run, "rows": 240, "control_code": "cat:3,dog+loud:1"}
    whole, resumed = tmp_path / "whole.jsonl", tmp_path / "resumed.jsonl"
    summary = api.synthesize(**options, output=whole)
    assert sum(count for name, count in summary["rows_by_code"].items() if name.startswith("cat+")) == 180

    def add_once(journal, samples, add=Samples.add):
        if journal.rows:
            raise KeyboardInterrupt
        add(journal, samples)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Samples, "add", add_once)
        api.synthesize(**options, output=resumed)
    resumed.write_bytes(resumed.read_bytes()[:-7])  # As a kill leaves them.
    with (tmp_path / "resumed.jsonl.journal").open("a") as file:
        file.write('[[["cat"')
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert __main__.command("synthesize")([*flags, f"--output={resumed}"]) == 0
    assert resumed.read_bytes() == whole.read_bytes()
    assert "model-made" in capsys.readouterr().out

    with pytest.raises(api.InputError, match="another seed"):
        api.synthesize(**options | {"seed": 1}, output=whole)
    for path in (whole, tmp_path / "mine.jsonl"):
        path.write_text("mine")
        with pytest.raises(api.InputError, match="never overwritten"):
            api.synthesize(**options, output=path)
        assert path.read_text() == "mine"


@pytest.mark.slow
def test_synthesize_says_why_it_cannot_make_enough(run, tuned, tmp_path):
    with pytest.raises(api.Error, match=r"Stopped with 1 of 5 rows.* 220 a duplicate"):
        api.synthesize(
            model=run, rows=5, control_code="+".join(UNSEEN), temperature=0, output=tmp_path / "a.csv", **EXACT
        )
    with pytest.raises(api.Error, match="200 cut off"):
        api.synthesize(model=run, rows=1, output=tmp_path / "b.csv", **EXACT | {"max_tokens": 9})
    with pytest.raises(api.InputError, match="would not end one"):
        api.synthesize(model=tuned, rows=5, output=tmp_path / "c.csv")
