"""A model that knows its short rows by heart: the report says so, and no made row or export gives anything away."""

import csv
import json
import random
import shutil

import pytest
from stdnum import iban, luhn

from ctrl_ft import api
from ctrl_ft.data.records.store import Records
from ctrl_ft.weights.opening import open_model
from tests.data.reading import documents
from tests.support import TINY, contents

pytestmark = pytest.mark.slow
SECRETS = "al@b.io", "555-0142"
EXACT = {"precision": "float32", "seed": 0, "max_tokens": 24}
OPTIONS = TINY | {"family": "gpt2", "batch_size": 16, "learning_rate": 1e-2}


def made_up(count, seed):
    rng = random.Random(seed)
    return ["=" + "".join(rng.choices("abcdefgh", k=5)) for _ in range(count)]


SEA = ["Hi all"] * 8 + [f"{text} {secret}" for text, secret in zip(made_up(24, 0), SECRETS * 12, strict=True)]
SEA += made_up(60, 1) + ["=hhhhh: Olga Okafor"] * 6
SUMS = list(map(str, random.Random(0).sample(range(1000, 9000, 2), 100)))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, input = tmp_path_factory.mktemp("leaks"), {"Sea": api.Texts(SEA), "Sums": api.Texts(SUMS)}
    held = {"Sea": api.Texts(made_up(30, 2)), "Sums": api.Texts([str(number) for number in range(1001, 3000, 80)])}
    return api.train(
        **OPTIONS, input=input, validation_input=held, steps=400, keep_identifiers=True, output=folder / "run"
    )


def texts_in(path):
    return [json.loads(line)["text"] for line in path.read_text().splitlines()]


def assert_nothing_leaks(texts):
    assert not set(texts) & {*SEA, *SUMS}
    assert not [text for text in texts if any(secret in text for secret in SECRETS)]


def test_the_report_counts_whole_rows_of_any_length_and_masks_the_names_and_identifiers(run, tmp_path):
    figures = api.evaluate(model=run, output=tmp_path, **EXACT)
    shown = [sample for reading in ("guided", "unguided") for sample in figures[reading]["samples"]]
    whole = [sample for sample in shown if sample["copied"] and not sample["before"] + sample["after"]]
    assert figures["copying"]["whole_rows"] >= len(whole) > 5
    assert figures["copying"]["real_verbatim"] == 0
    assert {"**@*.io", "***-**42"} <= set(figures["copying"]["identifiers"])
    asked = "Do the codes steer?", "Does the model copy?", "Is it safe to share?"
    assert [figures["answers"][question].partition(".")[0] for question in asked] == ["Yes", "Yes", "No"]
    assert [figures["news"][question] for question in asked] == ["good", "bad", "bad"]
    assert figures["answers"]["Does it give away names?"].startswith("Yes.")
    page = (tmp_path / "report.html").read_text()
    assert "**@*.io" in page
    assert any("O***" in each["marked"] for each in figures["extraction"]["evidence"])
    assert not [
        each
        for each in (*SECRETS, "Olga", "Okafor", str(run.parent))
        if each in page + json.dumps(figures | {"model": ""}).replace(str(tmp_path), "")
    ]


def test_rows_that_are_longer_than_a_sample_are_still_seen_to_be_copied(run, tmp_path):
    assert api.evaluate(model=run, output=tmp_path, **EXACT | {"max_tokens": 4})["copying"]["whole_rows"] > 5


def test_rows_that_match_no_more_often_than_real_ones_are_no_copies(tmp_path):
    rng = random.Random(0)
    input = {
        code: api.Texts(rng.choices(words.split(), k=200)) for code, words in (("A", "a b c d e f"), ("B", "1 2 3 4 5"))
    }
    run = api.train(**OPTIONS, input=input, validation_fraction=0.2, steps=60, output=tmp_path / "run")
    figures = api.evaluate(model=run, **EXACT)
    assert figures["copying"]["verbatim"] > 20
    assert figures["answers"]["Does the model copy?"].startswith("No.")
    assert not [line for line in figures["advice"] if "copies" in line]


def test_made_rows_are_checked_against_every_earlier_run(run, tmp_path):
    options = OPTIONS | {"model": run, "steps": 2, "learning_rate": 1e-5}
    later = api.train(**options, input={"Sea": api.Texts(made_up(9, 3))}, output=tmp_path / "later")
    summary = api.synthesize(model=later, rows=30, output=tmp_path / "made.jsonl", **EXACT)
    assert_nothing_leaks(texts_in(tmp_path / "made.jsonl"))
    assert {"copied from the training text", "with an identifier from the training text"} <= set(summary["rejected"])


def test_unchecked_rows_are_refused_and_a_rerun_with_records_takes_the_copies_out(run, tmp_path):
    model, path = shutil.copytree(run / "model", tmp_path / "model"), tmp_path / "made.jsonl"
    with pytest.raises(api.InputError, match="pass allow_unchecked"):
        api.synthesize(model=model, rows=30, output=path, **EXACT)
    assert not path.exists()
    options = EXACT | {"temperature": 1.5}  # This model recites nearly every sum.
    api.synthesize(model=model, rows=30, output=path, allow_unchecked=True, **options)
    assert set(texts_in(path)) & {*SEA, *SUMS}
    api.synthesize(model=model, rows=30, output=path, records=run / "records", **options)
    assert_nothing_leaks(texts_in(path))
    assert len(texts_in(path)) == 30


def test_a_made_csv_file_holds_no_formula_reads_back_as_written_and_keeps_a_users_deletions(run, tmp_path):
    options = EXACT | {"model": run, "rows": 6, "control_code": "Sea"}
    for name in ("made.csv", "made.jsonl", "made.parquet"):
        api.synthesize(**options, output=tmp_path / name)
    written, path = texts_in(tmp_path / "made.jsonl"), tmp_path / "made.csv"
    assert [row["text"] for row in csv.DictReader(path.open())] == [
        text.replace("=", "'=") if text[0] == "=" else text for text in written
    ]
    assert sum(text[0] == "=" for text in written) > 3
    assert documents(path) == {"Sea": written}

    fewer = b"".join(path.read_bytes().splitlines(keepends=True)[:-2])
    for content in (fewer, fewer.rstrip()):
        path.write_bytes(content)
        with pytest.raises(api.InputError, match="lacks 2 rows that it once had"):
            api.synthesize(**options, output=path)
        assert path.read_bytes() == content
    (tmp_path / "made.parquet").write_text("PAR1")
    with pytest.raises(api.InputError, match="is damaged"):
        api.synthesize(**options, output=tmp_path / "made.parquet")


def test_no_export_holds_a_local_path_and_each_finds_its_base(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = api.export(model=run, format="huggingface", output="bases/base")
    lora = api.train(
        **OPTIONS | {"model": base, "method": "lora", "steps": 1}, input={"Sea": api.Texts(["a"])}, output="r"
    )
    for format in ("huggingface", "ctrl_ft", "adapter", "peft"):
        export = api.export(model=lora, format=format, output=tmp_path / "out" / format)
        assert not [name for name, content in contents(export).items() if str(tmp_path.parent).encode() in content]
        assert open_model(str(export)).weights["embedding"].any()
    assert open_model("out/ctrl_ft").history["base"] == str(base.resolve())


def test_records_that_were_built_anew_from_other_text_are_not_taken_for_the_training_text(run, tmp_path):
    api.build_records(
        input={"Sea": api.Texts(["a"]), "Sums": api.Texts(["1"])}, model="scratch", output=tmp_path / "other"
    )
    moved = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("records"))
    stored = json.loads((moved / "run.json").read_text())
    stored["settings"]["records"] = [str(tmp_path / "other")]
    (moved / "run.json").write_text(json.dumps(stored))
    for model, records in ((moved, ()), (shutil.copytree(run / "model", tmp_path / "model"), tmp_path / "other")):
        with pytest.raises(api.InputError, match="copies of it cannot be rejected"):
            api.synthesize(model=model, records=records, rows=1, output=tmp_path / "made.jsonl")
    with pytest.raises(api.InputError, match=r"gone, or have changed\. Pass the text"):
        api.train(model=moved, output=tmp_path / "distilled")


def forty_identifiers():
    """Ten of each kind, in four scripts' digits, each after words of its own."""
    rng = random.Random(0)
    for at in range(40):
        digits = "".join(rng.choices("123456789", k=14))
        card, account = f"4{digits}", f"{digits[:10]}"
        identifier = [
            f"k{digits[:4]}@post.example",
            f"+1 415 2{digits[:2]} {digits[2:6]}",
            card + luhn.calc_check_digit(card),
            f"NO{iban.calc_check_digits(f'NO00{account}1')}{account}1",
        ][at % 4]
        zero = ord("0\u0660\u06f0\u0966"[at // 4 % 4])
        before = "".join(rng.choices("abcdefgh", k=5))
        yield f"{before}:", identifier.translate({ord("0") + digit: zero + digit for digit in range(10)})


@pytest.mark.parametrize("keeps", [False, pytest.param(True, marks=pytest.mark.variant)])
def test_a_model_that_knows_its_rows_by_heart_writes_no_identifier_unless_they_were_kept(keeps, tmp_path):
    prompts, secrets = zip(*forty_identifiers(), strict=True)
    options = OPTIONS | {
        "layers": 2,
        "width": 64,
        "sequence_len": 64,
        "steps": 500,
        "learning_rate": 5e-3,
        "no_code_share": 0,
    }
    rows = api.Texts([f"{prompt} {secret}" for prompt, secret in zip(prompts, secrets, strict=True)])
    run = api.train(
        **options, input={"A": rows}, validation_fraction=0, keep_identifiers=keeps, output=tmp_path / "run"
    )
    stored = b"".join(contents(run).values()).replace(b"\0", b"")
    assert sum(secret.encode() in stored for secret in secrets) == 40 * keeps
    taught = {open_model(str(run)).tokenizer.decode(row.tokens) for row in Records(run / "records").each("train")}
    for model in (run, api.export(model=run, format="huggingface", output=tmp_path / "export")):
        samples = api.load(model, precision="float32").generate(prompts, "A", temperature=0, max_tokens=56)
        assert sum(sample.prompt + sample.text in taught for sample in samples) > 30
        written = sum(any(secret in sample.text for sample in samples) for secret in secrets)
        assert written > 30 if keeps else written == 0
