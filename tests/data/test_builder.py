import gzip
import json
import os
import re
from unittest.mock import ANY

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft import api
from ctrl_ft.data.reading import passages
from ctrl_ft.data.records import tokenizing, writer
from ctrl_ft.data.records.store import TRAIN, VALIDATION, Records
from tests.data.reading import write
from tests.support import WORDS, prose, run_command

END = 256
TEXT = prose([*WORDS["Sea"], "café"], 200)


@pytest.fixture
def build(tmp_path):
    def build(input, **options):
        output = tmp_path / f"records-{len(list(tmp_path.glob('records-*')))}"
        api.build_records(input=input, output=output, **{"model": "scratch"} | options)
        return Records(output)

    return build


def paragraphs(built, split):
    streams = (record.tokens for code in built.codes for record in built.stream(split, code))
    return [part for ids in streams for part in bytes(ids[ids != END].tolist()).decode().split("\n\n") if part]


def test_no_text_is_dropped_and_tensorflow_reads_the_shards(build, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 50_000)
    built = build({"A": write(tmp_path / "a", TEXT)}, validation_fraction=0)
    shards = [str(built.folder / name) for name in built.manifest["shards"][TRAIN]]
    examples = map(tf.train.Example.FromString, tf.data.TFRecordDataset(shards).as_numpy_iterator())
    tokens = np.frombuffer(b"".join(e.features.feature["tokens"].bytes_list.value[0] for e in examples), "<i4")
    assert len(shards) > 1
    assert tokens.tolist() == [*TEXT.encode(), END]
    assert (built.codes["A"].documents, built.codes["A"].tokens) == (1, len(tokens))


def test_validation_gets_its_share_and_no_text_of_training(build, tmp_path):
    again = "\n\n".join(TEXT.split("\n\n")[::-1])
    files = [write(tmp_path / name, text) for name, text in (("a", TEXT), ("copy", TEXT), ("reordered", again))]
    built = build({"A": files[:2], "B": files[2]}, validation_fraction=0.1)
    train, held = paragraphs(built, TRAIN), paragraphs(built, VALIDATION)
    assert not set(train) & set(held)
    assert sorted(train + held) == sorted(TEXT.split("\n\n") * 3)
    assert len(held) / 600 == pytest.approx(0.1, abs=0.02)
    assert [counts.duplicates for counts in built.codes.values()] == [1, 0]


def test_near_twins_fall_on_one_side(build):
    texts = [f"Row number {number} is here" for number in range(300)]
    forms = str, str.upper, "{}.".format, "RT {}".format, "RT @ada: {}!".format
    built = build({"A": api.Texts([form(text) for form in forms for text in texts])}, validation_fraction=0.2)
    train, held = (
        {re.search(rb"\d+", bytes(record.tokens[:-1].tolist()))[0] for record in built.stream(split, "A")}
        for split in (TRAIN, VALIDATION)
    )
    assert (train & held, len(held) / 300) == (set(), pytest.approx(0.2, abs=0.05))


@given(
    st.lists(st.sampled_from(["whale", " ", "  ", "\n", "\n\n", "\t", "'s", "word " * 90, "é" * 700, " " * 300])).map(
        "".join
    )
)
def test_cutting_a_document_changes_no_token(distilgpt2, ctrl_tokenizer, text):
    pieces = list(passages.cut(iter([text])))
    assert "".join(piece for piece, _ in pieces) == (text if text.strip() else "")
    assert [last for _, last in pieces[::-1]] == [index == 0 for index in range(len(pieces))]
    for tokenizer in (distilgpt2.tokenizer, ctrl_tokenizer) if pieces else ():
        assert [index for piece, _ in pieces for index in tokenizer.encode(piece)] == tokenizer.encode(text).tolist()


def test_every_way_of_naming_the_same_text_gives_the_same_records(build, tmp_path, capsys, monkeypatch):
    expected = build({"Café": write(tmp_path / "clean.txt", TEXT)}).manifest | {"table_form": ANY}
    folder = tmp_path / "my texts, é=1"
    write(folder / "deep" / "[1].TXT.GZ", gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-16")))
    write(folder / ".hidden", "no")
    write(folder / "picture.png", b"\x89PNG\0\0")
    table = write(tmp_path / "T.CSV", f'Title\nText;Code\n"{TEXT}"; Café \n;\n'.encode("cp1252"))
    rows = write(tmp_path / "t.jsonl", json.dumps({"text": TEXT.replace("\n", "\r\n"), "code": "Cafe\u0301"}))
    for input in (f"Cafe\u0301={folder}", f"Café={tmp_path}/**/*.GZ", table, rows, {"Café": table}):
        assert build(input).manifest == expected
    log = capsys.readouterr().err
    assert ".hidden" in log
    assert "picture.png" in log

    result = run_command(
        "build_records", "--input=Café=-", "--model=scratch", "--json", f"--output={tmp_path}/piped", stdin=TEXT
    )
    assert json.loads(result.stdout) == {"codes": expected["codes"]}

    monkeypatch.setattr(tokenizing, "BATCH_CHARACTERS", 1000)
    assert build({"Café": tmp_path / "clean.txt"}).manifest == expected, "in worker processes"


def test_short_rows_past_the_first_batches_are_all_kept_in_order(build, tmp_path, monkeypatch):
    texts = [f"row {number}" for number in range(2500)]
    monkeypatch.setattr(tokenizing, "BATCH_CHARACTERS", 100)
    built = build(write(tmp_path / "t.csv", "text,code\n" + ",A\n".join([*texts, ""])), validation_fraction=0)
    assert [bytes(record.tokens[:-1].tolist()).decode() for record in built.stream("train", "A")] == texts


def test_codes_that_differ_in_case_need_a_decision(build, tmp_path):
    table = write(tmp_path / "t.csv", "text,code\none,News\ntwo,news\n")
    with pytest.raises(api.InputError, match=r"line 3.*code_case='merge'"):
        build(table)
    assert list(build(table, code_case="merge").codes) == ["News"]
    assert list(build(table, code_case="keep").codes) == ["News", "news"]


def test_unknown_tokens_are_counted(build, ctrl_tokenizer, tmp_path):
    ctrl_tokenizer.save(tmp_path)
    counts = build({"A": write(tmp_path / "a", "whale 🐋 ship 🐋")}, model=tmp_path).codes["A"]
    assert (counts.tokens, counts.unknown_tokens) == (4, 2)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bad.txt", b"\0\1\2", "binary"),
        ("bad.txt", " \n\n", "holds no text"),
        ("bad.gz", gzip.compress(TEXT.encode())[:500], "cut-off"),
        ("bad.csv", "text,code\na,b,c\n", "line 2"),
        ("bad.csv", "text,code\na,\n", "no code"),
        ("bad.csv", "text,code\n" + "".join(f"a,c{n}\n" for n in range(10_001)), "10,000 codes"),
    ],
    ids=range(6),
)
def test_bad_input_leaves_no_half_built_records(build, tmp_path, name, content, message):
    good, bad = write(tmp_path / "good", TEXT), write(tmp_path / name, content)
    with pytest.raises(api.InputError, match=rf"{name}.*{message}"):
        build([f"A={good}", bad if name.endswith("csv") else f"B={bad}"])
    assert sorted(os.listdir(tmp_path)) == [name, "good"]


def test_a_damaged_shard_is_named(build, tmp_path):
    built = build({"A": write(tmp_path / "a", TEXT)})
    shard = built.folder / "train-00000.tfrecords"
    shard.write_bytes(shard.read_bytes().replace(b"w\0", b"W\0", 1))
    with pytest.raises(api.InputError, match=r"train-00000\.tfrecords is damaged"):
        list(built.stream(TRAIN, "A"))
