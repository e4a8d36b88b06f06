"""--model auto, the estimate of a run's time, and what a finished run keeps."""

import json
import shutil

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.messages.errors import InputError
from ctrl_ft.planning import timing
from ctrl_ft.runtime import machine
from ctrl_ft.training import auto
from ctrl_ft.weights import checkpoint, default_bases, hub
from ctrl_ft.weights.opening import open_model
from tests.support import TINY, WORDS, prose

SMALL, MIDDLE, LARGE = (f"HuggingFaceTB/SmolLM2-{size}" for size in ("135M", "360M", "1.7B"))
ROWS = [
    {"text": prose(words, 1, at)[:90], "code": str(code)}
    for code, words in enumerate(WORDS.values())
    for at in range(99)
]


@pytest.fixture
def processor(monkeypatch, smollm2):
    """Two cores with bfloat16, and 32 GB of which little is free."""
    monkeypatch.setattr(machine, "cpu_speed", lambda precision: 4e11)
    monkeypatch.setattr(machine, "total_host_bytes", lambda: 32 * 10**9)
    monkeypatch.setattr(machine, "free_host_bytes", lambda: 5 * 10**9)
    return {"device": "cpu", "precision": "bfloat16"}


def test_the_shape_that_is_written_down_is_that_of_the_hub(smollm2):
    assert default_bases.SIZES[-1].architecture.shapes() == smollm2.architecture.shapes()
    assert [size.architecture.parameters for size in default_bases.SIZES] == [1_711_376_384, 361_821_120, 134_515_008]


def test_the_budget_that_is_offered_buys_the_base_that_is_named(processor, capsys):
    def chosen(**options):
        plan = api.plan(input=ROWS, **processor | options)
        return plan["settings"]["model"], plan["settings"]["method"], plan["seconds"] / 60

    assert chosen(time_budget=0.1)[0] == SMALL
    (offer,) = [line for line in capsys.readouterr().err.splitlines() if LARGE in line]
    minutes = int(offer.split("time_budget=")[1].split()[0])
    model, method, needed = chosen(time_budget=minutes)
    assert (model, method) == (LARGE, "lora")
    assert minutes - 1 < needed <= minutes
    assert chosen(time_budget=minutes - 1)[:2] == (MIDDLE, "full")
    assert chosen(time_budget=minutes, memory_limit="4GB")[:2] == (MIDDLE, "lora")
    assert chosen(time_budget=minutes, learning_rate=1e-4)[:2] == (MIDDLE, "full")


def test_the_teacher_is_the_largest_that_drafts_in_half_of_the_budget(processor):
    def planned(minutes):
        plan = api.plan(input=ROWS, rewrite=True, time_budget=minutes, **processor)
        return plan["settings"]["teacher"], plan["seconds_by_phase"]["drafting"] / 60

    assert planned(0.1)[0] == f"{SMALL}-Instruct"
    teacher, minutes = planned(999)
    assert teacher == f"{LARGE}-Instruct"
    assert planned(2 * minutes)[0] == f"{LARGE}-Instruct"
    assert planned(minutes)[0] == f"{MIDDLE}-Instruct"


def test_the_planned_peak_is_the_teachers_where_that_is_larger_than_the_base(processor):
    options = {"input": ROWS, "model": SMALL, "time_budget": 999, **processor}
    weights_in_int8_and_their_copies = 3 * 1_711_376_384
    assert api.plan(**options)["peak_bytes"] < weights_in_int8_and_their_copies
    assert api.plan(**options, rewrite=True)["peak_bytes"] > weights_in_int8_and_their_copies


def test_conversations_from_an_iterator_get_a_chat_model(processor):
    turns = ([{"role": "user", "content": "Say"}, {"role": "assistant", "content": row["text"]}] for row in ROWS)
    plan = api.plan(input=({"messages": messages} for messages in turns), time_budget=0.1, **processor)
    assert plan["settings"]["model"] == f"{SMALL}-Instruct"
    assert next(iter(plan["seconds_by_phase"])) == "replay"


def test_records_get_a_base_with_their_tokenizer(processor, tmp_path):
    api.build_records(input=ROWS, output=tmp_path / "smol")
    api.build_records(input=ROWS, model="scratch", output=tmp_path / "bytes")
    models = [
        api.plan(records=tmp_path / name, time_budget=999, **processor)["settings"]["model"]
        for name in ("smol", "bytes")
    ]
    assert models == [LARGE, "scratch"]


@pytest.mark.slow
def test_train_takes_the_choice_and_a_stored_run_keeps_it(processor, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(machine, "free_host_bytes", lambda: 12 * 10**9)
    options = {
        "input": ROWS,
        "output": tmp_path / "run",
        "steps": 1,
        "distill_steps": 0,
        "batch_size": 1,
        "sequence_len": 32,
    }
    options |= {"show_samples": False, "labeller": False, "device": "cpu"}
    history = open_model(str(api.train(**options, time_budget=0.1))).history
    assert (history["base"], history["settings"]["method"]) == (SMALL, "lora")
    api.train(**options, time_budget=999)
    assert "is already finished" in capsys.readouterr().err


def test_a_base_that_cannot_be_downloaded_names_those_in_the_cache(monkeypatch):
    def unreachable(name):
        raise hub.Unreachable(f"{name} could not be fetched.")

    monkeypatch.setattr(hub, "read", unreachable)
    monkeypatch.setattr(hub, "is_cached", lambda name: name == MIDDLE)
    with pytest.raises(InputError, match=f"1.7B could not be fetched.*in the cache, pass .*{MIDDLE}"):
        auto.download(LARGE)


def test_plan_reads_the_text_and_foresees_the_steps_that_train_takes(tmp_path, capsys):
    options = TINY | {"input": ROWS[::3], "distill_steps": None, "sequence_len": 64}
    with pytest.raises(InputError, match=r"nosuch\.csv"):
        api.plan(**options | {"input": tmp_path / "nosuch.csv"})
    plan = api.plan(**options)
    assert list(plan["seconds_by_phase"]) == ["tuning", "distilling", "saving"]
    assert api.plan(**options | {"input": ROWS * 9})["seconds"] > plan["seconds"]

    def stop(metrics):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        api.train(**options, output=tmp_path / "run", callbacks=[stop])
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["steps"] == plan["settings"]["steps"]
    assert f"Time: about {timing.spoken(plan['seconds'])} (tuning" in capsys.readouterr().err


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


@pytest.mark.slow
def test_a_default_run_keeps_its_best_step_in_little_disk_and_can_go_further(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("ab" * 1200)
    (tmp_path / "held.txt").write_text("aaab" * 300)  # It first gains from the training text, and then loses.
    options = TINY | {"input": {"A": tmp_path / "a.txt"}, "validation_input": {"A": tmp_path / "held.txt"}}
    options |= {"learning_rate": 0.01, "keep_names": True, "keep_checkpoints": None, "output": tmp_path / "run"}
    run = api.train(**options)
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    best = min((line for line in lines if "validation_loss" in line), key=lambda line: line["validation_loss"])["step"]
    last = lines[-1]["step"]
    model = open_model(str(run))
    assert model.history["steps"] == best < last
    assert "overfitting" not in capsys.readouterr().err
    assert checkpoint.steps_in(run) == [best]
    assert size_of(run) < 2.1 * size_of(run / "model")

    api.train(**options)
    assert "is already finished" in capsys.readouterr().err
    weights = model.weights["embedding"]
    shutil.rmtree(run / "model")
    np.testing.assert_array_equal(open_model(str(api.train(**options))).weights["embedding"], weights)
    assert len((run / "metrics.jsonl").read_text().splitlines()) == len(lines)

    assert open_model(str(api.train(**options, steps=last + 5))).history["steps"] == last + 5
    steps = [
        line["step"] for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if "loss" in line
    ]
    assert steps == list(range(1, last + 6))
