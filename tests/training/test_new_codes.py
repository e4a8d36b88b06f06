import json
import shutil

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.data.records.store import Records
from ctrl_ft.weights import checkpoint, folder
from ctrl_ft.weights.opening import open_model
from tests.support import TINY, WORDS, contents, last_checkpoint, metrics, prose, random_model, with_codes


def test_a_code_starts_as_the_words_that_only_its_text_has(ctrl_tokenizer, tmp_path):
    ctrl_tokenizer.save(tmp_path)
    (tmp_path / "a").write_text(prose(["shell"] * 5 + ["whale", "ship", "42"], 10))
    (tmp_path / "b").write_text(prose(["shell"] * 5 + ["sail", "wave"], 10))
    api.build_records(input={"A": tmp_path / "a", "Wikipedia": tmp_path / "b"}, model=tmp_path, output=tmp_path / "r")
    base = random_model("ctrl", ctrl_tokenizer, with_codes=False)
    model = with_codes(base, Records(tmp_path / "r"), 2)

    assert model.codes.window("Wikipedia") == [ctrl_tokenizer.vocabulary["Wikipedia"]]
    rows = model.weights["code_embedding"][np.array(model.codes.window("A")) - len(ctrl_tokenizer)]
    copied = [np.flatnonzero((base.weights["embedding"] == row).all(1))[0] for row in rows]
    assert {ctrl_tokenizer.pieces[index] for index in copied} == {"whale", "ship"}


def test_a_code_ends_in_a_line_break_and_not_in_a_word_after_which_the_model_would_begin_again(tuned):
    base = random_model(with_codes=False)
    model = with_codes(base, Records(tuned / "records"), 4)
    rows = model.weights["code_embedding"].reshape(-1, 4, 32)
    assert (rows[:, -1] == base.weights["embedding"][ord("\n")]).all()


def test_the_codes_steer(tuned):
    model = api.load(tuned, precision="float32")
    for code, words in WORDS.items():
        letters = "".join(sample.text for sample in model.generate("", code, samples=8, max_tokens=20, seed=0))
        assert np.mean([letter in " \n".join(words) for letter in letters]) > 0.9


@pytest.mark.slow
def test_lora_on_a_tuned_model_adds_a_code_and_stores_only_what_it_trains(tuned, tmp_path):
    base = shutil.copytree(tuned / "model", tmp_path / "base")
    (tmp_path / "new.txt").write_text(prose(["whale", "BORN"], 40))
    options = TINY | {"model": base, "method": "lora", "lora_rank": 2, "quantize": "int8", "checkpoint_every": 20}
    options |= {"input": {"New": tmp_path / "new.txt"}, "steps": 40, "output": tmp_path / "run", "validate_every": 40}
    options["learning_rate"] = 5e-3
    run = api.train(**options)
    assert np.mean(metrics(run)[-5:]) < metrics(run)[0] - 0.3
    assert contents(base) == contents(tuned / "model")

    before, after = open_model(str(base)), open_model(str(run))
    assert after.codes.prefixes.items() > before.codes.prefixes.items()
    assert (after.weights["embedding"] == before.weights["embedding"]).all()
    assert all(
        ".lora_" in name or name == "code_embedding"
        for name in checkpoint.tensors(last_checkpoint(run), "weights").names
    )

    # The merged model scores held-out text as the adapters did in training.
    held = [piece.tokens for piece in Records(run / "records").sample("validation", "New", 100, 30)]
    loss = -api.load(run, precision="float32")._engine.score([("New", ids) for ids in held]).sum() / sum(map(len, held))
    assert loss == pytest.approx(metrics(run, "validation_loss")[-1], rel=0.05)

    losses = metrics(run)
    shutil.rmtree(run / "model")
    shutil.rmtree(last_checkpoint(run))
    assert metrics(api.train(**options)) == losses

    shutil.rmtree(base)
    folder.write(random_model(), base)
    with pytest.raises(api.InputError, match="has changed since"):
        api.load(last_checkpoint(run)).generate("a")


@pytest.mark.slow
def test_600_codes_train_in_a_step_that_grows_only_by_their_rows(tmp_path):
    rows = [json.dumps({"code": f"c{n}", "text": f"text {n} " * 3}) for n in range(600)]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    options = TINY | {"input": tmp_path / "rows.jsonl", "steps": 3, "keep_names": True}
    model = open_model(str(api.train(**options, output=tmp_path / "run")))
    assert len(model.codes.prefixes) == 600
    assert (model.architecture.vocabulary, model.architecture.code_rows) == (257, 601 * 2)
    assert len({tuple(model.codes.window(code)) for code in model.codes.prefixes}) == 600
    assert metrics(tmp_path / "run")[0] == pytest.approx(np.log(257), abs=0.2)  # The softmax has no rows for codes.
