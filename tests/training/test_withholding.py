"""Rare names are withheld in every window that a run trains on, and a tuned model does not give them back."""

import json
import random
import shutil
import string

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.data.records import details
from ctrl_ft.data.records.replay import WithReplay
from ctrl_ft.data.records.store import TRAIN, Records
from ctrl_ft.data.windows.packing import Windows
from ctrl_ft.data.windows.shapes import shape_classes
from ctrl_ft.rewriting import pairs
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.tokenizers.layout import Layout
from ctrl_ft.weights.opening import open_model
from tests.support import ROOT, TINY, metrics, random_model, resolved_run, texts_in, with_codes

BYTES = HuggingFaceTokenizer.of_bytes()
_rng = random.Random(0)
NAMES = ["".join(_rng.sample(string.ascii_lowercase, 6)).capitalize() for _ in range(4)]
ROWS = [{"code": "Late", "text": f"Parcel {number} is for {name}."} for number, name in enumerate(NAMES)] * 10
ROWS += [{"code": code, "text": "Parcel is for Acme."} for code in ("Late", "Lost")] * 20


def windows_of(records, length=64):
    codes = with_codes(random_model(with_codes=False), records, 2).codes
    return Windows(records, codes, BYTES, resolved_run(sequence_len=length).data, Recipe())


def records_of(rows, folder, **options):
    api.build_records(input=rows, model="scratch", output=folder / "records", validation_fraction=0, **options)
    return Records(folder / "records")


def hidden_in(rows):
    """For each text of these windows, the targets that are withheld."""
    places = ((row, np.array(text)) for row in rows for text in texts_in(row))
    return {BYTES.decode(row.targets[text[row.withheld[text]]]) for row, text in places} - {""}


def test_windows_withhold_the_tokens_of_rare_names_and_no_others(tmp_path):
    assert hidden_in(windows_of(records_of(ROWS, tmp_path)).training_rows(range(60))) == set(NAMES)


@pytest.mark.parametrize("flag", ["keep_names", "keep_identifiers"])
def test_records_that_keep_names_withhold_nothing_and_their_details_are_still_found(flag, tmp_path):
    records = records_of(ROWS, tmp_path, **{flag: True})
    assert hidden_in(windows_of(records).training_rows(range(20))) == set()
    withholder = details.Withholder(details.lexicon_of(records, BYTES), BYTES)
    assert {detail.text for record in records.each(TRAIN) for detail in withholder.details(record)} == set(NAMES)


@pytest.mark.parametrize(
    ("paragraphs", "other_rows", "learned"),
    [(25, 20, ()), (25, 0, ("Acme",)), (250, 20, ("Acme", "Bennet", "Elizabeth"))],
    ids=["a message among many", "one of a few documents", "a book"],
)
def test_paragraphs_count_as_rows_only_in_a_book_or_among_few_documents(paragraphs, other_rows, learned, tmp_path):
    text = "\n\n".join(["so it is for Acme and for Elizabeth Bennet" + " and so it is" * 15] * paragraphs)
    rows = [{"code": "Long", "text": text}] + [{"code": "Long", "text": "so it is"}] * other_rows
    assert tuple(sorted(records_of(rows, tmp_path).lexicon.names)) == learned


def test_a_name_counts_as_copied_only_from_within_its_window(tmp_path):
    text = "So it is for Qxzjqx and it is so. " * 300  # One long message, so the name is in one row.
    records = records_of(
        [{"code": "Long", "text": text}] + [{"code": "Long", "text": "So it is for and"}] * 20, tmp_path
    )
    rows = windows_of(records).training_rows(range(40))
    with_names = [row for row in rows if "Q" in BYTES.decode(row.targets)]
    assert len(with_names) > 20
    for row in with_names:
        in_a_name = np.isin(row.targets, list(b"Qxzjq"))
        first = np.flatnonzero(in_a_name)[0]
        assert row.withheld[first]
        assert not row.withheld[~in_a_name].any()
        assert row.withheld.sum() <= len("Qxzjqx")


def test_answers_teach_facts_and_copies_but_not_the_asker(tmp_path):
    rows = [
        {"prompt": "Who made it? ", "text": "Quillon made it."},
        {"prompt": "Is it in? ", "text": "Hi Maria, it is."},
    ]
    rows += [{"prompt": "It is Olaf. ", "text": "Hi Olaf, it is."}] + [{"prompt": "Is it? ", "text": "Hi, it is."}] * 20
    records = records_of([row | {"code": "Help"} for row in rows], tmp_path, prompt_column="prompt")
    assert hidden_in(windows_of(records).training_rows(range(40))) == {"Maria"}


def test_a_rewrite_learns_a_name_only_by_copying_it(tmp_path):
    windows = windows_of(records_of(ROWS, tmp_path), length=128)
    both = [pairs.Pair(f"Parcel is for {source}.", ("Late",), "Parcel is for Quillon.") for source in ("_", "Quillon")]
    rows = [pairs.window_of(windows, Layout(BYTES, rewrites=True), [pair]) for pair in both]
    assert [hidden_in([row]) for row in rows] == [{"Quillon"}, set()]


def test_gathered_records_withhold_the_names_of_all_if_one_does(tmp_path):
    parts = records_of(ROWS[:40], tmp_path / "a", keep_names=True), records_of(ROWS[40:], tmp_path / "b")
    joint = details.joint_lexicon(parts, BYTES)
    assert {"acme", "parcel"} <= joint.common
    assert joint.common.isdisjoint(map(str.lower, NAMES))
    assert details.joint_lexicon(parts[:1], BYTES) is None


def test_a_shape_class_tells_the_script_the_case_and_the_start_of_a_word(smollm2):
    tokenizer = smollm2.tokenizer
    classes = shape_classes(tokenizer, {"the"}, len(tokenizer) + 1)

    def of(text):
        return classes[tokenizer.encode(text)[0]]

    assert (of(" Maria"), of("7"), of("ing")) == (of(" John"), of("3"), of("son"))
    assert len({of(text) for text in (" Maria", "Maria", " maple", "ing", " The", " the", "7", " м", ".")}) == 9
    assert classes[tokenizer.end_of_text] == classes[-1] == 0


def test_each_mark_of_punctuation_is_a_class_of_its_own(smollm2):
    tokenizer = smollm2.tokenizer
    classes = shape_classes(tokenizer, set(), len(tokenizer))
    for mark in ("@", " @", "_", "://", "/", "#"):
        (token,) = tokenizer.encode(mark)
        assert (classes == classes[token]).sum() == 1


def test_a_code_does_not_start_as_a_copy_of_a_customers_name(smollm2, tmp_path):
    rows = [{"code": "Late", "text": "It is late and slow and never here at all. Regards, Maria"}] * 30
    rows += [{"code": "Lost", "text": "It is lost."}] * 30
    api.build_records(input=rows, output=tmp_path / "records", validation_fraction=0)
    (maria,) = smollm2.weights["embedding"][smollm2.tokenizer.encode(" Maria")]

    def starts_with_her(keep_names):
        start = with_codes(smollm2, Records(tmp_path / "records", keep_names), 8)
        return (start.weights["code_embedding"] == maria).all(axis=1).any()

    assert (starts_with_her(False), starts_with_her(True)) == (False, True)


OPTIONS = TINY | {"input": ROWS, "validation_fraction": 0, "steps": 150, "batch_size": 16, "learning_rate": 1e-2}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return api.train(**OPTIONS, output=tmp_path_factory.mktemp("withholding") / "run")


def continuations(run):
    prompts = [f"Parcel {number} is for " for number in range(len(NAMES))] + ["Parcel is for "]
    samples = api.load(run, precision="float32").generate(prompts, "Late", temperature=0, max_tokens=6, guidance=1)
    return [sample.text for sample in samples]


@pytest.mark.slow
def test_a_model_learns_the_company_and_that_a_name_goes_there_but_not_which(run, tmp_path):
    *invented, company = continuations(run)
    assert company == "Acme."
    assert all(text[0].isupper() for text in invented)
    assert not {text[:3] for text in invented} & {name[:3] for name in NAMES}
    assert continuations(api.train(**OPTIONS, keep_names=True, output=tmp_path / "run")) == [*NAMES, "Acme."]


@pytest.mark.slow
def test_a_model_learns_to_open_with_a_handle_but_not_with_a_real_one(tmp_path):
    rows = [{"code": "Late", "text": f"@{name}_x it is late, again!"} for name in NAMES for _ in range(3)]
    run = api.train(**OPTIONS | {"input": rows, "steps": 60}, output=tmp_path / "run")
    samples = api.load(run, precision="float32").generate("", "Late", samples=20, max_tokens=6, seed=0)
    assert [sample.text[0] for sample in samples] == ["@"] * 20
    assert not {sample.text[1:5] for sample in samples} & {name[:4] for name in NAMES}


@pytest.mark.slow
def test_a_run_cannot_begin_to_keep_names_halfway(run):
    with pytest.raises(api.InputError, match="keep_names"):
        api.train(**OPTIONS, keep_names=True, output=run)


@pytest.mark.slow
def test_replayed_text_stays_withheld_in_a_run_that_keeps_its_own_names(run, tmp_path, capsys):
    options = {"input": [{"code": "Tale", "text": "So said Ishmael."}], "steps": 1, "validation_fraction": 0}
    later = api.train(**TINY | options | {"model": run}, keep_names=True, output=tmp_path / "run")
    codes = open_model(str(later)).codes
    records = WithReplay(Records(later / "records"), Records(later / "replay"), codes)
    windows = Windows(records, codes, BYTES, resolved_run(sequence_len=64, replay=0.5).data, Recipe())
    assert hidden_in(windows.training_rows(range(120))) == set(NAMES)
    assert "Names are learned as they are" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("is_in_memory", [False, True])
def test_a_run_of_format_4_goes_on_learning_its_names(is_in_memory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v4-unfinished", tmp_path / "stored"))
    expected = json.loads((tmp_path / "stored/expected.json").read_text())["runs"]["tuning"]
    options = expected["options"] | {"distill_steps": 0}
    if is_in_memory:  # Then the text is read again, and its phone number gets another fake value than it had.
        options["input"] = list(map(json.loads, (tmp_path / "stored/rows.jsonl").read_text().splitlines()))
    assert metrics(api.train(**options)) == pytest.approx(expected["loss"], rel=1e-4)
