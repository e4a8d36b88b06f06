"""Against transformers and torch themselves. CI installs them."""

import os
import pickle
import re
import subprocess
import sys

import httpx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrl_ft import api
from ctrl_ft.weights import folder
from ctrl_ft.weights.opening import open_model
from ctrl_ft.weights.torch_pickle import TorchFiles
from tests.original import save_checkpoint
from tests.serving.servers import serving_here
from tests.support import ENVIRONMENT, ROOT, TINY, built, logits_of, random_model, shared, write_ctrl_vocabulary

torch = pytest.importorskip("torch", reason="needs torch and transformers")
transformers = pytest.importorskip("transformers", reason="needs torch and transformers")


def assert_same_logits(source, theirs, ids):
    ours = logits_of(built(source), ids)
    expected = theirs.eval()(torch.tensor([ids])).logits[0].detach().numpy()
    assert np.abs(ours - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.fixture(scope="module")
def their_tokenizer(distilgpt2):
    return transformers.AutoTokenizer.from_pretrained(distilgpt2.name, split_special_tokens=True)


def test_distilgpt2s_logits(distilgpt2):
    ids = distilgpt2.tokenizer.encode("Call me Ishmael. Some years ago, never mind how long precisely").tolist()
    assert_same_logits(distilgpt2, transformers.AutoModelForCausalLM.from_pretrained(distilgpt2.name), ids)


@given(st.text(st.characters(exclude_categories=["Cs", "Cn"])) | st.text(st.sampled_from("ab's1 \n\t\x1c\x85\xa0é.")))
def test_gpt2s_ids(distilgpt2, their_tokenizer, text):
    assert distilgpt2.tokenizer.encode(text).tolist() == their_tokenizer(text).input_ids


def test_gpt2s_ids_for_a_book(distilgpt2, their_tokenizer):
    text = (shared("corpora") / "moby.txt").read_text(encoding="utf-8")
    assert distilgpt2.tokenizer.encode(text).tolist() == their_tokenizer(text).input_ids


def test_a_tokenizer_that_transformers_saved_opens(distilgpt2, their_tokenizer, tmp_path):
    from ctrl_ft.tokenizers import loading

    their_tokenizer.save_pretrained(tmp_path)
    assert loading.load(tmp_path).fingerprint == distilgpt2.tokenizer.fingerprint


@pytest.mark.parametrize("layout", ["sharded safetensors", "zip", "legacy", "tf1"])
def test_ctrls_logits_from_every_layout(ctrl_tokenizer, tmp_path, layout):
    torch.manual_seed(0)
    shape = {"vocab_size": len(ctrl_tokenizer), "n_positions": 40, "n_embd": 32, "dff": 48, "n_layer": 12, "n_head": 16}
    theirs = transformers.CTRLLMHeadModel(transformers.CTRLConfig(**shape))
    for parameter in theirs.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    path = write_ctrl_vocabulary(tmp_path / "model")
    if layout in ("zip", "legacy"):
        theirs.config.save_pretrained(path)
        torch.save(theirs.state_dict(), path / "pytorch_model.bin", _use_new_zipfile_serialization=layout == "zip")
    else:
        theirs.save_pretrained(path, max_shard_size="50KB")
    if layout == "tf1":
        path = save_checkpoint(open_model(str(path)), path / "original", slots=True)
    assert_same_logits(open_model(str(path)), theirs, list(range(3, 40)))


@pytest.mark.parametrize("zipped", [True, False])
def test_strides_offsets_and_half_types_are_honoured(tmp_path, zipped):
    whole = torch.arange(24.0).reshape(4, 6)
    state = {
        "turned": whole.T,
        "cut": whole[1:, ::2],
        "half": whole.half(),
        "brain": whole.bfloat16(),
        "one": torch.tensor(3),
    }
    torch.save(
        state | {"learned": torch.nn.Parameter(whole)}, tmp_path / "a.bin", _use_new_zipfile_serialization=zipped
    )
    read = TorchFiles([tmp_path / "a.bin"])
    for name, tensor in (state | {"learned": whole}).items():
        assert read[name].astype("f").tolist() == tensor.float().tolist()


@pytest.mark.parametrize("write", ["zip", "legacy", "pickle"])
def test_a_pickle_that_names_anything_else_is_refused_and_not_run(tmp_path, write):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    if write == "pickle":
        (tmp_path / "a.bin").write_bytes(pickle.dumps(MakesFolder()))
    else:
        torch.save({"a": MakesFolder()}, tmp_path / "a.bin", _use_new_zipfile_serialization=write == "zip")
    with pytest.raises(api.InputError, match=r"names .*mkdir"):
        TorchFiles([tmp_path / "a.bin"])
    assert not (tmp_path / "ran").exists()


def test_10000_mutated_files_cause_only_clean_errors(tmp_path):
    for zipped in (True, False):
        state = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.LayerNorm(3)).state_dict()
        torch.save(state, tmp_path / f"{zipped}.bin", _use_new_zipfile_serialization=zipped)
    command = [sys.executable, ROOT / "tests/oracle/mutate.py", *sorted(tmp_path.iterdir())]
    result = subprocess.run(command, env=ENVIRONMENT | {"OPENBLAS_NUM_THREADS": "1"}, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert 5000 < int(result.stdout) < 10_000


@pytest.mark.parametrize("family", ["gpt2", "ctrl"])
@pytest.mark.slow
def test_a_lora_run_writes_the_same_in_transformers_and_after_coming_back(
    family, corpus, ctrl_tokenizer, tmp_path, monkeypatch
):
    folder.write(
        random_model(family, ctrl_tokenizer if family == "ctrl" else None, context=64, with_codes=False),
        tmp_path / "base",
    )
    options = TINY | {"model": tmp_path / "base", "method": "lora", "lora_rank": 2, "steps": 10, "learning_rate": 2e-2}
    run = api.train(**options, input=corpus, validation_fraction=0, output=tmp_path / "run")
    out = api.export(model=run, format="huggingface", output=tmp_path / "out")
    tokenizer, theirs = (
        transformers.AutoTokenizer.from_pretrained(out),
        transformers.AutoModelForCausalLM.from_pretrained(out),
    )
    theirs.save_pretrained(tmp_path / "back")
    tokenizer.save_pretrained(tmp_path / "back")

    ours, back = (api.load(path, precision="float32") for path in (run, tmp_path / "back"))
    assert list(theirs.config.control_codes) == ours.codes
    for code, text in theirs.config.control_codes.items():
        ids = tokenizer(text + "whale", return_tensors="pt").input_ids
        assert ids[0].tolist() == open_model(str(run)).codes.window(code, ours.encode("whale"))
        written = theirs.generate(ids, max_new_tokens=20, do_sample=False, repetition_penalty=1.0)[
            0, ids.shape[1] :
        ].tolist()
        for model in (ours, back):
            (sample,) = model.generate("whale", code, temperature=0, guidance=1, max_tokens=20)
            assert sample.token_ids == [index for index in written if index != theirs.config.eos_token_id]

    monkeypatch.chdir(out)
    exec(re.search(r"```python\n(.*?)```", (out / "README.md").read_text(), re.S)[1], {})


def test_served_logprobs_are_those_of_transformers(distilgpt2):
    with serving_here(distilgpt2) as url:
        body = {"prompt": "Call me Ishmael. Some", "echo": True, "logprobs": 0, "max_tokens": 6, "seed": 0}
        found = httpx.post(f"{url}/v1/completions", json=body, timeout=120).json()["choices"][0]["logprobs"]
    ids = [index for token in found["tokens"] for index in distilgpt2.tokenizer.encode(token).tolist()]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(distilgpt2.name)(torch.tensor([ids])).logits[0]
    expected = theirs.log_softmax(1)[range(len(ids) - 1), ids[1:]].tolist()
    assert found["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
