import dataclasses
import shutil

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.training.untrained import fresh_rows
from ctrl_ft.weights import folder
from ctrl_ft.weights.opening import open_model
from tests.support import TINY, random_model

UNSEEN = [1, 2, 9, 255]


def test_of_gpt2s_tokens_only_the_unlearned_are_moved(distilgpt2):
    used = np.unique(distilgpt2.tokenizer.encode("def f(x):\n\treturn x  # Ishmael's RandomRedditor, 291"))
    moved = fresh_rows(distilgpt2, used, seed=0)["embedding.ids"]
    assert [distilgpt2.tokenizer.decode([index]) for index in moved] == ["\t", " RandomRedditor"]


def test_an_adapter_learns_the_tab_and_not_its_twins_and_opens_on_a_moved_base(tmp_path):
    source = random_model(layers=1, with_codes=False)
    weights = dict(source.weights)
    weights["embedding"][UNSEEN] = weights["embedding"][255]
    folder.write(dataclasses.replace(source, open_weights=lambda: weights.__getitem__), tmp_path / "base")
    (tmp_path / "a.txt").write_text("x\t" * 500)
    options = TINY | {"model": tmp_path / "base", "method": "lora", "steps": 100, "learning_rate": 2e-2}
    run = api.train(**options, input={"A": tmp_path / "a.txt"}, output=tmp_path / "run")

    adapter = api.export(model=run, format="adapter", output=tmp_path / "adapter")
    merged = dict(open_model(str(run)).weights)
    shutil.rmtree(run)
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(api.InputError, match="Pass base_model"):
        api.load(adapter).generate()
    np.testing.assert_equal(dict(open_model(str(adapter), base_model=str(moved)).weights), merged)
    model = api.load(adapter, base_model=moved, precision="float32")
    logits = model.keras(np.array([model.code_ids("A") + model.encode("x\tx")]))[0, -1].numpy()
    assert logits.argmax() == 9
    assert logits[9] - logits[1] > 3


@pytest.mark.parametrize("name", ["embedding", "blocks.1.qkv.kernel", "blocks.0.down.kernel"])
def test_a_fingerprint_covers_every_weight(name):
    source, other = random_model(), random_model()
    other.weights[name][-1, -1] += 1
    assert source.fingerprint != other.fingerprint
