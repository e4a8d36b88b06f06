"""What was stored in each format version still opens whole. Never rewrite a fixture: add one."""

import json
import shutil
from pathlib import Path

import pytest

from ctrl_ft import api
from ctrl_ft.data.records import Records
from tests.support import ROOT, last_checkpoint, metrics


@pytest.fixture(params=sorted(ROOT.glob("tests/fixtures/v*")), ids=lambda path: path.name)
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
