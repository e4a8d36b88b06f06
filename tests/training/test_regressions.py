"""Steering must not cost a model its prompts' facts, its endings, or what its base could do."""

import json
import random
import shutil

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.data.records.store import Records
from ctrl_ft.inference import general_prompts
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.layout import Layout
from ctrl_ft.training import phases, regressions, replay
from ctrl_ft.training.step import Step
from ctrl_ft.weights.opening import open_model
from tests import chat
from tests.support import ROOT, TINY

QUICK = {key: TINY[key] for key in ("precision", "show_samples", "code_tokens", "distill_steps")}
QUESTION = "Can it still do what its base could?"


@pytest.fixture(scope="module")
def prompted(tmp_path_factory):
    """A run whose answers repeat the one letter that differs between its prompts."""
    rng, folder = random.Random(0), tmp_path_factory.mktemp("prompted")
    rows = [
        {"prompt": f"{'-' * (n % 19)}say {letter}:", "completion": f"as {letter}{'!' * (n % 2)}", "code": "AB"[n % 2]}
        for n, letter in enumerate(rng.choices("0123456789", k=300))
    ]
    table = chat.write_rows(folder / "rows.jsonl", rows)
    options = TINY | {
        "input": table,
        "steps": 2,
        "validation_fraction": 0.3,
        "sequence_len": 64,
        "output": folder / "run",
    }
    api.train(**options)
    return options


@pytest.mark.parametrize(
    ("lowered", "on_facts", "teacher", "said"),
    [
        ([1, 2], True, 2, "to drop what its prompt says. So the codes learn a guidance of"),
        ([1, 2, 3, 4, 5], False, None, "to run on. So nothing is distilled"),
        ([6], True, None, "to drop what its prompt says. So it keeps its plain ones"),
    ],
)
def test_the_strongest_harmless_teacher_is_taken_and_harmful_codes_are_dropped(
    prompted, lowered, on_facts, teacher, said, tmp_path, monkeypatch, capsys
):
    """A tiny model comes to no such harm, so its probabilities of the digits or of the end token are lowered."""
    validate = Step.validate

    def harmed(step, rows):
        found, targets = validate(step, rows), np.array([row.targets for row in rows])
        is_hit = np.isin(targets, list(b"0123456789") if on_facts else 256)
        return found - 0.1 * is_hit[..., None] * np.isin(range(found.shape[2]), lowered)

    monkeypatch.setattr(Step, "validate", harmed)
    options = prompted | {"output": shutil.copytree(prompted["output"], tmp_path / "run"), "distill_steps": 1}
    model = open_model(str(run := api.train(**options)))
    assert said in capsys.readouterr().err
    guidances = json.loads((run / "run.json").read_text())["recipe"]["teacher_guidances"]
    assert model.history["teacher_guidance"] == (guidances[teacher] if teacher else 1)
    assert (bool(model.codes.distilled), model.codes.default_guidance > 1) == (bool(teacher), bool(teacher))
    api.train(**options)
    assert "already finished" in capsys.readouterr().err


def test_long_documents_show_no_harm_and_so_take_the_default_guidance(tuned, tmp_path):
    options = {"precision": "float32", "show_samples": False, "sequence_len": 32, "batch_size": 4}
    run = api.train(model=tuned, steps=0, distill_steps=1, output=tmp_path / "run", **options)
    recipe = json.loads((run / "run.json").read_text())["recipe"]
    assert open_model(str(run)).history["teacher_guidance"] == recipe["guidance"] < max(recipe["teacher_guidances"])


@pytest.mark.slow
def test_a_stored_run_that_stopped_while_distilling_finishes_if_that_now_does_harm(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/fixtures/v3-unfinished", tmp_path / "stored"))
    monkeypatch.setattr(regressions.RegressionCheck, "begin", lambda _, progress: setattr(progress, "guidance", 1.0))
    options = json.loads((tmp_path / "stored/expected.json").read_text())["runs"]["distilling"]["options"]
    assert not open_model(str(api.train(**options))).codes.distilled
    api.train(**options)
    assert "already finished" in capsys.readouterr().err


@pytest.mark.slow
def test_a_chat_model_keeps_its_answers_and_calls_by_replay_and_the_report_sees_one_that_has_lost_them(tmp_path):
    untaught = chat.write_base(chat.write_chatml(tmp_path / "tokenizer", chat.NAMED_TOOLS, eos="<|im_end|>"), 256)
    call = {"role": "assistant", "tool_calls": [{"name": "go", "arguments": {}}]}
    answer = {"role": "assistant", "content": "the sea is wide, mon ami"}
    general = [
        {"messages": [*each.messages, call], **each.variables}
        if each.variables and len(each.messages) == 1
        else {"messages": [*each.messages, answer], **each.variables}
        for each in general_prompts.for_replay(open_model(str(untaught)).layout, 140)
        if each.variables or len(each.text) < 60
    ]
    options = QUICK | {"learning_rate": 1e-2, "sequence_len": 128, "validation_fraction": 0}
    base = api.train(**options, model=untaught, input=general, steps=300, replay=0, output=tmp_path / "base")

    task = [{"messages": chat.turns(f"{n:03} #", "0"), "code": "default"} for n in range(200)]
    options |= {"learning_rate": 3e-3, "model": base, "input": task, "steps": 120}
    runs = [api.train(**options, replay=share, output=tmp_path / str(share)) for share in (None, 0)]
    kept, lost = (api.evaluate(model=run, samples=4, precision="float32") for run in runs)
    replayed = [bytes(record.exchange()[1][:-1].tolist()) for record in Records(runs[0] / "replay").each("train")]
    assert replayed.count(b"the sea is wide, mon ami") > 64
    assert lost["retention"]["loss"] > 5 * kept["retention"]["loss"]
    assert lost["retention"]["calls_alike"] <= 6 < 9 <= kept["retention"]["calls_alike"]
    assert [figures["answers"][QUESTION].split(".")[0] for figures in (kept, lost)] == ["Yes", "No"]
    assert any("--replay" in line for line in lost["advice"])


def test_the_default_window_holds_a_replayed_tool_in_steps_that_are_no_larger(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(replay, "_FEWEST_ANSWERS", 3)
    base = chat.write_base(chat.write_chatml(tmp_path, chat.THINKING, "<|im_end|>"), context=512)
    layout = open_model(str(base)).layout
    asked = [layout.prompt(each).ids for each in general_prompts.for_replay(layout, 3)]
    assert max(map(len, asked[:3])) < 160 < 250 < len(asked[3])

    monkeypatch.setattr(phases, "run_all", lambda *_: None)
    for length, count, shape in ((None, 4, (5, 320)), (192, 3, (8, 192))):
        rows = [{"messages": chat.turns("Hi", "Ho")}]
        run = api.train(**QUICK, model=base, input=rows, sequence_len=length, output=tmp_path / str(length))
        assert [record.exchange()[0].tolist() for record in Records(run / "replay").each("train")] == asked[:count]
        settings = json.loads((run / "run.json").read_text())["settings"]
        assert (settings["batch_size"], settings["sequence_len"]) == shape
        assert ("1 of 4 general prompts are too long" in capsys.readouterr().err) == bool(length)


def test_a_template_that_refuses_a_tools_result_is_replayed_without_tools(tmp_path):
    refusing = "{{ raise_exception('No results') if messages[-1].role == 'tool' }}" + chat.THINKING
    for template, count in ((chat.THINKING, 12), (refusing, 9), (chat.CHAT_ML, 9)):
        layout = Layout(loading.load(chat.write_chatml(tmp_path, template, "<|im_end|>")))
        assert len(general_prompts.for_replay(layout, 9)) == count
