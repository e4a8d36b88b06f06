"""What was stored in each format version still opens whole. Never rewrite a fixture: add one."""

import json
import shutil
from pathlib import Path

import pytest

from ctrl_ft import api
from ctrl_ft.data.records.store import Records
from tests.support import ROOT, last_checkpoint, metrics


@pytest.fixture(params=sorted(ROOT.glob("tests/fixtures/v[0-9]")), ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads((request.param / "expected.json").read_text())


def test_records_hold_their_text(expected):
    records = Records(Path("records"))
    assert {
        code: bytes(next(records.stream("train", code)).tokens[:-1].tolist()).decode() for code in records.codes
    } == expected["texts"]


@pytest.mark.parametrize("model", ["run", "run/model", "run/checkpoints/step-00000002", "huggingface"])
def test_a_model_scores_as_it_did(expected, model):
    ranked = api.load(model, precision="float32").attribute("the sea")
    assert {code.control_code: code.perplexity for code in ranked} == pytest.approx(expected["perplexities"], rel=1e-4)


def test_a_run_resumes_as_it_would_have(expected):
    run = api.train(**expected["options"] | {"steps": 4})
    assert last_checkpoint(run).name == "step-00000004"
    assert metrics(run) == pytest.approx(expected["losses"], rel=1e-4)


def unfinished(version, folder, monkeypatch):
    """Runs that were killed at step 8 of 12, with what their release made of them when left alone."""
    monkeypatch.chdir(shutil.copytree(ROOT / f"tests/fixtures/v{version}-unfinished", folder / "stored"))
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize(
    ("version", "name", "tolerance"),
    [
        (1, "adafactor", 1e-4),
        (1, "lora", 1e-4),
        (1, "float16", 5e-3),
        (2, "full", 1e-4),
        (2, "lora", 1e-4),
        (2, "half", 5e-3),
        (3, "tuning", 1e-4),
    ],
)
def test_a_half_done_run_ends_as_it_would_have(version, name, tolerance, tmp_path, monkeypatch, capsys):
    expected = unfinished(version, tmp_path, monkeypatch)["runs"][name]
    options = expected["options"]
    if name == "full":  # From memory, so the text is read again, and today's records of it are not the stored ones.
        options["input"] = list(map(json.loads, Path(options["input"]).read_text().splitlines()))
    run = api.train(**options)
    assert "Resuming from step 6" in capsys.readouterr().err
    for key in ("loss", "gradient_norm", "validation_loss"):
        assert metrics(run, key) == pytest.approx(expected[key], rel=tolerance)


def test_a_run_that_was_killed_while_distilling_goes_on_from_that_step(tmp_path, monkeypatch, capsys):
    expected = unfinished(3, tmp_path, monkeypatch)["runs"]["distilling"]
    (phase,) = (api.train(**expected["options"]) / "distilling").iterdir()
    assert "Resuming from step 6" in capsys.readouterr().err
    assert metrics(phase) == pytest.approx(expected["distilling_loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["v1-unfinished", "v2-unfinished", "v3-unfinished", "v3"])
def test_a_stored_model_and_its_exports_write_the_same_seeded_samples(name, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/fixtures" / name)
    for case in json.loads(Path("expected.json").read_text())["samples"]:
        model = api.load(case.get("model", "adafactor"), precision="float32", device="cpu")
        assert [" ".join(map(str, s.token_ids)) for s in model.generate(**case["asked"])] == case["token_ids"]
