"""Adding a code leaves the earlier ones as they were. Rated rows teach what was preferred."""

import shutil

import pytest
import tensorflow as tf

from ctrl_ft import __main__, api
from ctrl_ft.data.records.replay import WithReplay
from ctrl_ft.data.records.store import Records
from ctrl_ft.data.windows.packing import Windows
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.weights.opening import open_model
from tests.support import TINY, WORDS, as_flags, metrics, prose, resolved_run

NEW = "qqq zzz xxx".split()
OPTIONS = {key: TINY[key] for key in ("precision", "show_samples", "sequence_len", "code_tokens", "distill_steps")}
OPTIONS |= {"input": {"New": api.Texts([prose(NEW, 40)])}, "steps": 300, "batch_size": 16, "learning_rate": 1e-2}


def losses(model):
    """On text that no run has seen."""
    model = api.load(model, precision="float32")
    texts = {code: model.encode(prose(words, 12, seed=9))[:2400] for code, words in WORDS.items()}
    asked = [(code, ids[at : at + 30]) for code, ids in texts.items() for at in range(0, 2400, 30)]  # As in training.
    return -model._engine.score(asked).reshape(len(texts), -1).sum(axis=1) / 2400


@pytest.mark.parametrize("has_records", [True, False])
@pytest.mark.slow
def test_a_new_code_steers_and_the_old_ones_keep_their_loss(tuned, has_records, tmp_path, capsys):
    base = tuned if has_records else shutil.copytree(tuned / "model", tmp_path / "alone")
    run = api.train(**OPTIONS, model=base, output=tmp_path / "run")
    assert ("generates some to replay" in capsys.readouterr().err) != has_records
    assert (losses(run) < losses(tuned) * (1.03 if has_records else 1.1)).all()
    samples = api.load(run, precision="float32").generate("", "New", samples=8, max_tokens=24, seed=0)
    assert sum(set(sample.text) <= set("qzx \n") for sample in samples) >= 7
    if has_records:
        assert set(metrics(run, "earlier_loss_by_code")[-1]) == set(WORDS)
        model, spec = open_model(str(run)), resolved_run(replay=0.25, sequence_len=32).data
        records = WithReplay(Records(run / "records"), Records(run / "replay"), model.codes)
        rows = Windows(records, model.codes, model.tokenizer, spec, Recipe()).training_rows(range(400))
        assert sum(ord("q") not in row.targets and ord("z") not in row.targets for row in rows) == pytest.approx(
            100, abs=10
        )


@pytest.mark.slow
def test_a_run_with_replay_resumes_when_the_earlier_records_are_gone(tuned, tmp_path):
    base = shutil.copytree(tuned, tmp_path / "base")
    options = OPTIONS | {"model": base, "steps": 6, "validate_every": 3}
    whole = api.train(**options, output=tmp_path / "whole")
    api.train(**options, output=tmp_path / "run", callbacks=[lambda event: event["step"] == 3])
    shutil.rmtree(base / "records")
    assert metrics(api.train(**options, output=tmp_path / "run")) == metrics(whole)


def test_input_and_records_go_together(tuned, tmp_path):
    run = api.train(**OPTIONS | {"steps": 1}, model=tuned, records=tuned / "records", output=tmp_path / "run")
    found, earlier = Records(run / "records").codes, Records(tuned / "records").codes
    assert found == earlier | {"New": found["New"]}
    assert not (run / "replay").exists()


@pytest.fixture(scope="module")
def rated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rated")
    table = folder / "rated.csv"
    table.write_text("prompt,chosen,rejected\n" + "".join(f"Q{n}:,yes,no\n" for n in range(40)))
    return TINY | {"input": table, "steps": 120, "learning_rate": 1e-2, "output": folder / "run"}


@pytest.mark.slow
def test_a_model_of_rated_rows_writes_as_preferred_and_leans_away_from_rejected(rated, capsys):
    assert __main__.command("train")(as_flags(rated)) == 0
    assert "--control_code preferred --prompt Q" in capsys.readouterr().err
    model = api.load(rated["output"], precision="float32")
    samples = model.generate(["Q7:"] * 3, [None, "", "rejected"], temperature=0)
    assert [sample.text for sample in samples] == ["yes", "yes", "no"]
    (request,) = make_requests(open_model(str(rated["output"])), [("Q", None)], config.Sampling(guidance=3))
    assert request.mixture == {("preferred",): (3, 1), ("rejected",): (-2, 0)}


@pytest.mark.slow
def test_its_saved_model_does_the_same(rated, tmp_path):
    run, codes = api.train(**rated), ["", "preferred", "rejected"]
    saved = tf.saved_model.load(str(api.export(model=run, output=tmp_path / "saved")))
    settings = {"seed": 0, "max_tokens": 9, "temperature": 4.0, "guidance": 0.5}
    written = saved.generate(["a", "b", "c"], codes, **settings)["text"].numpy()
    expected = api.load(run, precision="float32").generate(["a", "b", "c"], [None, *codes[1:]], **settings)
    assert [text.decode() for text in written] == [sample.text for sample in expected]
