"""transformers, PEFT and llama.cpp write no code, banned token or row of padding, though they suppress nothing."""

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.weights.opening import open_model
from tests import families
from tests.families import IDS
from tests.oracle.test_llama import their_logits, their_model, torch
from tests.oracle.test_runtimes import llama_server, peft
from tests.support import TINY


@pytest.mark.parametrize("name", ["qwen2", "llama", "gpt2", "ctrl"])
def test_they_are_never_above_the_mean_of_the_rest(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = {"use_sliding_window": False, "rope_scaling": None} if name in ("qwen2", "llama") else {}
    options = TINY | {
        "model": families.write_stored(tmp_path / "base", name, **plain),
        "method": "lora",
        "lora_rank": 2,
    }
    run = api.train(**options, steps=1, validation_fraction=0, input={"A": api.Texts(["whale"])}, output="run")
    source = open_model(str(run))
    ids = source.codes.window("A", IDS)
    expected = api.load(run, precision="float32").keras(np.array([ids]))[0].numpy()
    written = [index for index in range(268) if index != 265]  # 265 is <s>, and padding begins at 268.

    def check(logits, expected):
        np.testing.assert_allclose(logits[:, written], expected[:, written], atol=1e-3)
        assert (np.delete(logits, written, 1).max(1) < expected[:, written].mean(1) + 1e-3).all()

    merged, adapter = (api.export(model=run, format=each, output=each) for each in ("huggingface", "peft"))
    check(their_logits(their_model(merged), ids), expected)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    check(their_logits(theirs, ids), expected)
    check(their_logits(theirs.merge_and_unload(), ids), expected)
    for path in (merged, adapter):
        back = open_model(str(path)).with_stored_softmax()
        assert back.architecture == source.architecture
        for key, weight in source.weights.items():
            np.testing.assert_allclose(back.weights[key], weight, atol=1e-6)

    if plain:
        with llama_server(api.export(model=run, format="gguf", output="gguf") / "model.gguf") as client:
            asked = {"prompt": ids, "n_predict": 1, "n_probs": 1000, "logit_bias": [[70, 100]]}
            (step,) = client.post("/completion", json=asked).raise_for_status().json()["completion_probabilities"]
        found = np.array([[each["logprob"] for each in sorted(step["top_logprobs"], key=lambda each: each["id"])]])
        check(found - found[0, 70] + expected[-1, 70], expected[-1:])
