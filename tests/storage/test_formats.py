"""What was stored in each format version still opens whole. Never rewrite a fixture: add one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.data.records.store import Records
from ctrl_ft.storage import formats
from tests.support import ROOT, contents, last_checkpoint, metrics


@pytest.fixture(params=sorted(ROOT.glob("tests/fixtures/v[0-9]")), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads((request.param / "expected.json").read_text())


def assert_goes_on(losses, released, step):
    """Today's windows are not those of the release, so from that step on the losses are only like its own."""
    assert (len(losses), losses[:step]) == (len(released), pytest.approx(released[:step], rel=1e-6))
    assert np.mean(losses[step:]) == pytest.approx(np.mean(released[step:]), rel=0.05)


def test_records_hold_their_text(expected):
    records = Records(Path("records"))
    assert {
        code: bytes(next(records.stream("train", code)).tokens[:-1].tolist()).decode() for code in records.codes
    } == expected["texts"]


@pytest.mark.parametrize("model", ["run", "run/model", "run/checkpoints/step-00000002", "huggingface"])
def test_a_model_scores_as_it_did(expected, model):
    ranked = api.load(model, precision="float32").attribute("the sea")
    assert {code.control_code: code.perplexity for code in ranked} == pytest.approx(expected["perplexities"], rel=1e-4)


@pytest.mark.slow
def test_a_finished_run_is_trained_further(expected):
    run = api.train(**expected["options"] | {"steps": 4})
    assert last_checkpoint(run).name == "step-00000004"
    assert_goes_on(metrics(run), expected["losses"], 2)


def unfinished(version, folder, monkeypatch):
    """Runs that were killed at step 8 of 12, with what their release made of them when left alone."""
    monkeypatch.chdir(shutil.copytree(ROOT / f"tests/fixtures/v{version}-unfinished", folder / "stored"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, "lora"), (2, "full"), (3, "tuning"), (4, "tuning")]
    + [
        pytest.param(*run, marks=pytest.mark.slow)
        for run in ((1, "adafactor"), (1, "float16"), (2, "lora"), (2, "half"))
    ],
)
def test_a_half_done_run_goes_on_from_its_step(version, name, tmp_path, monkeypatch, capsys):
    expected = unfinished(version, tmp_path, monkeypatch)["runs"][name]
    options = expected["options"]
    if name == "full":  # From memory, so the text is read again, and today's records of it are not the stored ones.
        options["input"] = list(map(json.loads, Path(options["input"]).read_text().splitlines()))
    run = api.train(**options)
    assert "Resuming from step 6" in capsys.readouterr().err
    assert_goes_on(metrics(run), expected["loss"], 6)
    assert metrics(run, "validation_loss")[-1] == pytest.approx(expected["validation_loss"][-1], rel=0.02)
    assert formats.CHECKPOINT.read(last_checkpoint(run))["progress"]["updates"] == 12


@pytest.mark.parametrize("version", [3, pytest.param(4, marks=pytest.mark.slow)])
def test_a_run_that_was_killed_while_distilling_goes_on_from_that_step(version, tmp_path, monkeypatch, capsys):
    expected = unfinished(version, tmp_path, monkeypatch)["runs"]["distilling"]
    (phase,) = (api.train(**expected["options"]) / "distilling").iterdir()
    assert "Resuming from step 6" in capsys.readouterr().err
    assert metrics(phase)[:6] == pytest.approx(expected["distilling_loss"][:6], rel=1e-6)
    assert np.isfinite(metrics(phase)).sum() == len(expected["distilling_loss"])


@pytest.mark.slow
def test_a_run_that_was_killed_while_it_learned_to_rewrite_finishes(teacher, tmp_path, monkeypatch):
    options = unfinished(4, tmp_path, monkeypatch)["runs"]["rewriting"]["options"]
    tuning = contents(Path("rewriting/checkpoints"))
    run = api.train(**options, teacher=teacher)
    assert contents(run / "checkpoints") == tuning
    assert not list(run.glob("rewriting/*/blanks"))
    assert api.load(run, precision="float32").rewrite(["jam good."], "sad")[0].text == "jam vile."


def test_a_stored_model_rewrites_as_it_did(monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures/v4")
    model = api.load("rewriter", precision="float32")
    for case in json.loads(Path("expected.json").read_text())["rewriter"]["rewrites"]:
        assert model.rewrite([case["text"]], case["control_code"])[0].text == case["rewrite"]


@pytest.mark.parametrize("name", ["v1-unfinished", "v2-unfinished", "v3-unfinished", "v4-unfinished", "v3", "v4"])
def test_a_stored_model_and_its_exports_write_the_same_seeded_samples(name, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures" / name)
    for case in json.loads(Path("expected.json").read_text())["samples"]:
        model = api.load(case.get("model", "adafactor"), precision="float32", device="cpu")
        asked = {"temperature": 1, **case["asked"]}  # The default of the releases that wrote these.
        assert [" ".join(map(str, s.token_ids)) for s in model.generate(**asked)] == case["token_ids"]
