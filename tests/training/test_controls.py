"""--epochs, --schedule, --keep_best, --validation_input and callbacks, and what a run says of earlier codes."""

import inspect
import math
import random
import re
import shutil

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.training.schedule import schedule
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.opening import open_model
from tests.support import TINY, WORDS, metrics, prose


def embedding(folder):
    return checkpoint.tensors(folder, "weights")["embedding"]


def test_the_schedules_have_their_closed_forms():
    shares = {kind: [schedule(kind, step, 2, 6) for step in range(1, 7)] for kind in ("linear", "cosine", "constant")}
    assert shares["linear"] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert shares["cosine"] == pytest.approx([0.5, 1, *((1 + math.cos(math.pi * n / 4)) / 2 for n in range(4))])
    assert shares["constant"] == [0.5, 1, 1, 1, 1, 1]


@pytest.mark.slow
def test_a_run_by_epochs_is_stopped_by_a_callback_goes_on_and_ends_with_its_best(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("ab" * 1200)
    (tmp_path / "held.txt").write_text("aaab" * 1500)  # It first gains from the training text, and then loses.
    (tmp_path / "c.toml").write_text("steps = 3\nschedule = 'constant'\nlearning_rate = 0.01\nwarmup_steps = 0")
    options = TINY | {
        "family": "llama",
        "config": tmp_path / "c.toml",
        "epochs": 4,
        "validate_every": 5,
        "patience": 50,
        "keep_names": True,  # Its text is one rare word.
    }
    options |= {"input": {"A": tmp_path / "a.txt"}, "validation_input": {"A": tmp_path / "held.txt"}}
    options["output"], seen = tmp_path / "run", []

    run = api.train(**options, keep_best=False, callbacks=[seen.append, lambda event: event["step"] == 7])
    assert [(event["step"], "loss" in event) for event in seen] == sorted(
        [(5, False), *((n, True) for n in range(1, 8))], key=lambda pair: (pair[0], not pair[1])
    )
    assert open_model(str(run)).history["steps"] == 7

    api.train(**options)
    steps = math.ceil(4 * math.ceil(2401 / 30) / 8)  # A window holds 30 tokens after its code.
    assert metrics(run, "learning_rate") == [0.01] * steps
    losses = metrics(run, "validation_loss")
    best = 5 * (1 + int(np.argmin(losses)))
    assert best < steps
    np.testing.assert_array_equal(embedding(run / "model"), embedding(checkpoint.path_of(run, best)))

    model = api.load(run, precision="float32")
    ids = [*model.encode("aaab" * 1500), 256]
    whole = -model._engine.score([("A", ids[at : at + 30]) for at in range(0, len(ids), 30)]).sum() / len(ids)
    assert min(losses) == pytest.approx(whole, rel=1e-4)

    capsys.readouterr()
    api.train(**options)
    assert "already finished" in capsys.readouterr().err
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(api.InputError, match="no checkpoint"):
        api.train(**options | {"epochs": 5})


@pytest.mark.slow
def test_a_run_that_overfits_distils_for_as_long_as_planned_and_the_report_knows_of_it(tmp_path):
    rng = random.Random(0)
    rows = [f"{code},{''.join(rng.choices('abcdefghijklmnop ', k=20))}.\n" for code in "AB" * 20]
    (tmp_path / "noise.csv").write_text("code,text\n" + "".join(rows))
    options = TINY | {"input": tmp_path / "noise.csv", "steps": 120, "learning_rate": 0.01, "distill_steps": None}
    options |= {"validate_every": 20, "keep_names": True}
    run = api.train(**options, keep_best=True, output=tmp_path / "run")

    history = open_model(str(run)).history
    assert history["steps"] < options["steps"]
    assert history["distill_steps"] == api.plan(**options)["settings"]["distill_steps"]
    assert api.evaluate(model=run, samples=4, precision="float32")["has_overfitted"]


@pytest.mark.slow
def test_earlier_codes_are_watched_and_reported_and_models_stand_side_by_side(tuned, tmp_path, capsys):
    (tmp_path / "new.txt").write_text(prose("qqq zzz xxx".split(), 40))
    options = {key: TINY[key] for key in ("precision", "show_samples", "sequence_len", "code_tokens")}
    run = api.train(
        **options,
        model=tuned,
        replay=0,
        input={"New": tmp_path / "new.txt"},
        steps=20,
        learning_rate=1e-2,
        output=tmp_path / "run",
    )
    log = capsys.readouterr().err
    assert "no text of the model's codes" in log
    before, after = map(float, re.findall(r"Sea from ([\d.]+) to ([\d.]+\d)", log)[-1])
    assert after == pytest.approx(math.exp(metrics(run, "earlier_loss_by_code")[-1]["Sea"]), abs=0.05)
    assert before == pytest.approx(math.exp(metrics(tuned, "validation_loss_by_code")[-1]["Sea"]), abs=0.1)

    both = api.evaluate(model=[tuned, run], samples=8, max_tokens=24, precision="float32", output=tmp_path)
    assert [list(figures["codes"]) for figures in both["models"]] == [sorted(WORDS), sorted([*WORDS, "New"])]
    assert both["tables"][0][0] == ["", str(tuned), str(run)]
    assert any("had no text of Sea" in line for line in both["advice"])
    assert "its own held-out text" in both["advice"][0]
    assert both["advice"][0] in (tmp_path / "report.html").read_text()


def test_evaluate_scores_all_of_its_input_and_does_not_take_it_for_training_text(tuned, tmp_path):
    rng = random.Random(5)
    rows = [(code, " ".join(rng.choices("pqr xyz".split() + WORDS[code], k=6))) for code in ("Sea", "Sums") * 150]
    (tmp_path / "held.csv").write_text("code,text\n" + "".join(f"{code},{text}\n" for code, text in rows))
    figures = api.evaluate(model=tuned, input=tmp_path / "held.csv", samples=2, precision="float32", output=tmp_path)
    model, texts = api.load(tuned, precision="float32"), [text for code, text in rows if code == "Sea"]
    tokens = [[*model.encode(text), 256] for text in texts]
    expected = math.exp(-model._engine.score([("Sea", ids) for ids in tokens]).sum() / sum(map(len, tokens)))
    assert figures["codes"]["Sea"]["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert figures["codes"]["Sea"]["train_tokens"] > 40_000


def test_the_functions_have_real_signatures():
    assert inspect.signature(api.train).parameters["clip_norm"].default == 1.0
    assert inspect.signature(api.train).parameters["batch_size"].default is None
    assert "top_k" in inspect.signature(api.Model.generate).parameters
    assert "Windows in a step" in api.train.__doc__
    for function in (api.build_records, api.evaluate, api.export, api.load, api.plan, api.serve, api.Model.stream):
        assert all(p.kind != p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())


@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.generate("a", control_code=0),
        lambda model: model.generate("a", control_code=1),
        lambda model: model.generate("a", control_code={"Sea": "much"}),
        lambda model: model.generate("a", control_code={1: 1}),
        lambda model: model.generate(5),
        lambda model: model.generate([b"a"]),
        lambda model: model.attribute([1]),
        lambda model: model.attribute(None),
        lambda model: model.attribute("a", prior=3),
        lambda model: model.encode(["a"]),
        lambda model: api.load(3),
        lambda model: api.train(callbacks=print),
        lambda model: api.train(config=3),
    ],
)
def test_a_wrong_type_is_an_input_error(tuned, call):
    with pytest.raises(api.InputError):
        call(api.load(tuned))


def test_a_list_is_attributed_text_by_text(tuned):
    ranked = api.load(tuned, precision="float32").attribute(["whale ship", "1024 365"])
    assert [codes[0].control_code for codes in ranked] == ["Sea", "Sums"]
