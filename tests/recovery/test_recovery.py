import os
import resource
import shutil
import signal

import numpy as np
import psutil
import pytest

from ctrl_ft import api
from ctrl_ft.training import state
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.opening import open_model
from tests.support import TINY, contents, last_checkpoint, metrics, start, wait_until

pytestmark = pytest.mark.slow

STEPS = 400


@pytest.fixture(scope="module")
def options(table):
    return TINY | {
        "input": table,
        "steps": STEPS,
        "dropout": 0.1,
        "checkpoint_every": 100,
        "validate_every": STEPS,
        "keep_checkpoints": 3,
    }


@pytest.fixture(scope="module")
def whole(options, tmp_path_factory):
    return api.train(**options, output=tmp_path_factory.mktemp("whole") / "run")


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def assert_same_run(run, whole):
    assert metrics(run) == metrics(whole)
    assert contents(run / "model") == contents(whole / "model")


def test_damaged_checkpoints_are_skipped_and_kept(options, whole, run, capsys):
    shutil.rmtree(run / "model")
    truncated = next(checkpoint.path_of(run, 400).glob("weights*"))
    truncated.write_bytes(truncated.read_bytes()[:-100])
    flipped = next(checkpoint.path_of(run, 300).glob("optimizer*"))
    data = bytearray(flipped.read_bytes())
    data[-5] ^= 1
    flipped.write_bytes(data)

    assert_same_run(api.train(**options, output=run), whole)
    log = capsys.readouterr().err
    assert log.count("is damaged") == 2
    assert "Resuming from step 200" in log
    assert len(list(run.glob("checkpoints/*-damaged"))) == 2


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "bfloat16"},
        {"precision": "float16", "optimizer": "adafactor"},
        {"precision": "bfloat16", "method": "lora", "lora_rank": 2, "quantize": "int8"},
    ],
    ids=["bfloat16", "float16", "lora"],
)
def test_half_precision_resumes_bit_for_bit(options, whole, settings, tmp_path):
    options = options | settings | {"model": whole / "model", "steps": 12, "checkpoint_every": 6}
    unbroken = api.train(**options, output=tmp_path / "unbroken")
    run = shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("model", "step-*12"))
    assert checkpoint.steps_in(run) == [6]
    assert_same_run(api.train(**options, output=run), unbroken)


def test_a_failed_write_leaves_every_earlier_checkpoint_whole(options, run):
    before = contents(run / "checkpoints")
    process = start("train", options | {"output": run, "steps": STEPS + 1})
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (150_000, 150_000))  # Only the optimizer's file is larger.
    log = process.communicate()[1]
    assert process.returncode == 1
    assert "File too large" in log
    assert "Traceback" not in log
    assert contents(run / "checkpoints") == before


def test_signals_save_and_a_second_process_is_kept_out(options, whole, tmp_path):
    run = tmp_path / "run"
    for number in (signal.SIGINT, signal.SIGTERM):
        done, process = len(metrics(run)), start("train", options | {"output": run, "deterministic": True})
        wait_until(lambda done=done: len(metrics(run)) > done)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(api.InputError, match="Another process"):
            api.train(**options, output=run)
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        assert "Stopped and saved" in process.communicate()[1]
        assert process.returncode == 75
        assert checkpoint.steps_in(run)[-1] == len(metrics(run))
    saved = checkpoint.tensors(last_checkpoint(run), "weights")["embedding"]
    assert (open_model(str(run)).weights["embedding"] == saved).all()
    assert_same_run(api.train(**options, output=run), whole)


def test_the_supervisor_restarts_a_stopped_and_a_killed_child(options, whole, tmp_path):
    run = tmp_path / "run"
    parent = start("train", options | {"output": run, "max_restarts": 2, "hang_seconds": 12})
    for number, step in ((signal.SIGSTOP, 110), (signal.SIGKILL, 210)):
        wait_until(lambda step=step: len(metrics(run)) > step)
        os.kill(psutil.Process(parent.pid).children()[0].pid, number)
    log = parent.communicate(timeout=180)[1]
    assert parent.returncode == 0, log
    assert "made no progress for 12 seconds. Restart 1" in log
    assert "killed by SIGKILL. Restart 2" in log
    assert_same_run(run, whole)


def test_a_finished_run_says_so_and_a_change_of_meaning_is_refused(options, run, corpus, capsys):
    before = contents(run)
    api.train(**options, output=run)
    assert "already finished" in capsys.readouterr().err
    for change, message in (
        ({"batch_size": 3}, "batch_size was 8, and is now 3"),
        ({"learning_rate": 1.0}, "learning_rate was 0.002"),
        ({"input": corpus}, "not what it was trained on"),
        ({"model": run}, "model was scratch"),
        ({"steps": 5}, "past steps=5"),
    ):
        with pytest.raises(api.InputError, match=message):
            api.train(**options | change, output=run)
    assert contents(run) == before


def test_more_steps_in_another_precision_keep_the_earlier_model(options, whole, run):
    api.train(**options | {"steps": STEPS + 5, "precision": "float16"}, output=run)
    assert metrics(run)[:-5] == metrics(whole)
    assert contents(run / f"model-step-{STEPS}") == contents(whole / "model") != contents(run / "model")


def test_a_streak_of_non_finite_steps_stops_the_run_and_is_never_saved(options, tmp_path):
    run = tmp_path / "run"
    with pytest.raises(api.Diverged, match="lower learning_rate"):
        api.train(**options | {"learning_rate": 1e6, "precision": "float16", "checkpoint_every": 1}, output=run)
    assert metrics(run, "skipped") == [True] * 25
    assert not (run / "model").exists()
    saved = checkpoint.tensors(last_checkpoint(run), "weights")
    assert all(np.isfinite(saved[name]).all() for name in saved.names)


def test_overfitting_is_warned_of_and_patience_keeps_the_best(options, tmp_path, capsys):
    (tmp_path / "noise.txt").write_text("".join(np.random.default_rng(0).choice(list("abcdefgh \n"), 1500)))
    change = {
        "input": {"A": tmp_path / "noise.txt"},
        "steps": 2000,
        "validate_every": 40,
        "patience": 4,
        "learning_rate": 1e-2,
    }
    options = options | change | {"family": "gpt2", "dropout": 0.0, "warmup_steps": 5, "output": tmp_path / "run"}
    run = api.train(**options)
    losses, log = metrics(run, "validation_loss"), capsys.readouterr().err
    best = checkpoint.path_of(run, 40 * (1 + int(np.argmin(losses))))
    assert len(losses) == np.argmin(losses) + 5
    assert "overfitting" in log
    assert "may memorize it" in log
    assert (
        checkpoint.tensors(run / "model", "weights")["embedding"] == checkpoint.tensors(best, "weights")["embedding"]
    ).all()
    api.train(**options)
    assert "already finished" in capsys.readouterr().err


def test_a_long_run_neither_grows_nor_traces_again(options, tmp_path, monkeypatch):
    seen, save = [], state.save

    def watched(job, step, *others):
        save(job, step, *others)
        graphs = [*(call for call, _ in step.calls), step._validate]
        seen.append((psutil.Process().memory_info().rss, [graph.experimental_get_tracing_count() for graph in graphs]))

    monkeypatch.setattr(state, "save", watched)
    run = api.train(**options | {"steps": 2000, "validate_every": 100}, output=tmp_path / "run")
    assert len(seen) == 20
    assert seen[-1][0] < 1.02 * seen[0][0]
    assert seen[-1][1] == [1, 1]
    assert len(checkpoint.steps_in(run)) <= 4

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard"), {"tensors": 0}).Reload()
    shown = {event.step: event.tensor_proto.float_val[0] for event in events.Tensors("validation_loss")}
    assert shown == pytest.approx(dict(zip(range(100, 2001, 100), metrics(run, "validation_loss"), strict=True)))
