"""Runs and folders, as a user in a hurry treats them."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ctrl_ft import api
from ctrl_ft.storage import files
from tests.support import TINY, WORDS, contents, metrics, prose, start, wait_until

BRIEF = TINY | {"steps": 2, "batch_size": 2}
TEXT = prose([*WORDS["Sea"], "café"], 8)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text(TEXT, "cp1252")


@pytest.mark.slow
def test_a_runs_data_is_what_was_read_whatever_the_flags(monkeypatch, capsys):
    def piped(text):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return "Notes=-"

    run = api.train(**BRIEF, input=piped(TEXT), output="r")
    before = contents(run)
    with pytest.raises(api.InputError, match="not what it was trained on"):
        api.train(**BRIEF, input=piped(TEXT + " more"), output="r")
    with pytest.raises(api.InputError, match="encoding was None, and is now cp1251"):
        api.train(**BRIEF, input="Notes=a.txt", encoding="cp1251", output="r")
    assert contents(run) == before

    shutil.rmtree(run / "records")
    with pytest.raises(api.InputError, match="Pass them as records"):
        api.evaluate(model=run)
    api.train(**BRIEF, input=[{"body": TEXT, "code": "Notes"}], text_column="body", output="r")
    assert "already finished" in capsys.readouterr().err
    manifest = Path("records/manifest.json")
    after = contents(run)
    assert json.loads(after.pop(manifest)) | {"table_form": {}} == json.loads(before.pop(manifest))
    assert after == before


@pytest.mark.slow
def test_a_run_inside_its_input_resumes_and_a_damaged_model_is_made_again(capsys):
    options = BRIEF | {"input": "Notes=.", "output": "runs/r"}
    run = api.train(**options)
    (weights,) = run.glob("model/*.safetensors")
    whole = weights.read_bytes()
    for damaged in (whole[:-9], whole[:-9000] + bytes(9000)):
        weights.write_bytes(damaged)
        with pytest.raises(api.InputError, match="damaged"):
            api.export(model=run, output="exported", format="huggingface")
        api.train(**options)
        assert "made again" in capsys.readouterr().err
        assert weights.read_bytes() == whole
    assert len(metrics(api.train(**options | {"steps": 3}))) == 3


def test_an_empty_output_folder_is_filled_and_never_replaced(tmp_path, monkeypatch):
    text = {"A": tmp_path / "a.txt"}
    commands = {
        "records": lambda: api.build_records(input=text, model="scratch", output="."),
        "run": lambda: api.train(**BRIEF, input=text, output="."),
        "export": lambda: api.export(model=tmp_path / "run", format="huggingface", output="."),
    }
    for name, command in commands.items():
        (tmp_path / name / "lost+found").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / name)
        with pytest.raises(api.InputError, match="holds no text"):
            api.train(**BRIEF, input={"A": api.Texts([" "])}, output=".")
        command()
        assert os.path.samefile(".", tmp_path / name)  # As a mount point must be.
        assert list(Path().glob("*.json"))


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    Path("c.toml").write_text('output = "~/records"')
    api.build_records(input="A=a.txt", model="scratch", config="c.toml")
    assert (tmp_path / "home/records/manifest.json").exists()


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL])
def test_a_half_written_folder_does_not_stay(number):
    with start("build_records", {"input": "A=-", "model": "scratch", "output": "r"}, stdin=subprocess.PIPE) as child:
        wait_until(lambda: list(Path().glob(".r.*.partial/*")))
        child.send_signal(number)
        child.wait()
    if number == signal.SIGKILL:
        api.build_records(input="A=a.txt", model="scratch", output="r")
    assert not list(Path().glob(".r.*"))


def test_small_and_huge_needs_are_told_plainly(monkeypatch):
    assert "lower batch_size" in api.plan(model="scratch", batch_size=2_000_000_000)["advice"]
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2000))
    with pytest.raises(api.InputError, match=r"3\.0 MB of disk, and 2\.0 kB"):
        files.require_disk(Path("r"), 3e6)


@pytest.mark.slow
def test_pairs_need_no_code_get_a_length_that_fits_and_end_beside_their_references(capsys):
    rows = [{"prompt": f"{'word ' * 30}{n}\n", "completion": f"answer {n}"} for n in range(60)]
    options = BRIEF | {"input": rows, "context": 256}
    run = api.train(**options | {"sequence_len": None, "show_samples": True}, output="r")
    log = capsys.readouterr().err
    assert ("2 x 192 tokens" in log, "reference: answer" in log, "do not fit" in log) == (True, True, False)
    model = api.load(run)
    assert model.code_ids() == model.code_ids("default")
    samples = api.evaluate(model=run, samples=2, max_tokens=4)["guided"]["samples"]
    assert all(s["reference"].split()[-1] == s["prompt"].split()[-1] for s in samples)
    assert "The model's answer</div>" in (run / "report.html").read_text()
    assert json.loads((run / "run.json").read_text())["settings"]["input"] == ["(in memory)"]

    api.train(**options, output="short")
    assert "60 of 60 rows with prompts do not fit in a window of 32 tokens" in capsys.readouterr().err
