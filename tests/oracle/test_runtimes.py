"""Each family is decoded, tuned and exported, and then run by transformers, PEFT and llama.cpp."""

import contextlib
import dataclasses
import json
import shutil

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.exports import gguf_tokenizer
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.settings import config
from ctrl_ft.weights import folder
from ctrl_ft.weights.opening import open_model
from tests import families
from tests.families import IDS
from tests.oracle.test_llama import assert_exported, their_logits, their_model, torch
from tests.support import TINY, built, log_softmax, logits_of
from tools.check_exports import free_port, running

peft, transformers = map(pytest.importorskip, ("peft", "transformers"))
ROTARY = [name for name in families.CONFIGS if name not in ("gpt2", "ctrl")]


def with_a_vision_tower(path, name):
    """The whole model that the text model in `path` is a part of, as transformers saves it."""
    text, outer = their_model(path), families.NESTED[name][0]
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower |= {"depth": 1, "num_heads": 2, "head_dim": 8, "num_key_value_heads": 2, "image_size": 28, "patch_size": 14}
    sizes = transformers.AutoConfig.for_model(
        outer, text_config=text.config.to_dict() | {"pad_token_id": 0}, vision_config=tower, tie_word_embeddings=True
    )
    whole = transformers.AutoModelForImageTextToText.from_config(sizes)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(path)
    return path


@pytest.mark.parametrize("name", ROTARY)
def test_logits_past_the_window_without_a_cache_and_with_one_and_after_an_export(name, tmp_path):
    base = families.write_stored(tmp_path / "base", name)
    source, theirs = open_model(str(base)), their_model(base)
    for ids in (IDS, IDS * 2):  # The second is past the original context of the stretched ones.
        expected = their_logits(theirs, ids)
        np.testing.assert_allclose(logits_of(built(source), ids), expected, atol=1e-4)
    exported = api.export(model=base, format="huggingface", output=tmp_path / "out")
    assert_exported(their_logits(their_model(exported), ids), expected, exported, atol=1e-5)

    settings = config.Sampling(max_tokens=12, temperature=0)
    (request,) = make_requests(source, [(" whale ship" * 3, None)], settings, top_logprobs=0)
    Engine(source).finish([request])
    logits = their_logits(theirs, [*source.tokenizer.beginning, *request.ids_from(0)])[-13:-1]
    chosen = log_softmax(logits)[range(12), request.token_ids]
    np.testing.assert_allclose([each.value for each in request.logprobs], chosen, atol=1e-4)


@pytest.mark.parametrize("name", ["phi4-mini", "granite4", "lfm2", *families.NESTED])
def test_a_recomputed_lora_run_has_our_logits_in_transformers_and_peft(name, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = TINY | {"method": "lora", "lora_rank": 2, "steps": 6, "learning_rate": 2e-2, "recompute": True}
    base = families.write_stored(tmp_path / "base", name)
    options |= {"model": with_a_vision_tower(base, name) if name in families.NESTED else base}
    options |= {"validation_fraction": 0, "lora_alpha": 6}
    run = api.train(**options, input=corpus, output=tmp_path / "run")
    ours = api.load(run, precision="float32")
    ids = ours.code_ids("Sea") + IDS
    expected = ours.keras(np.array([ids]))[0].numpy()
    merged, adapter = (api.export(model=run, format=each, output=tmp_path / each) for each in ("huggingface", "peft"))
    if name == "ministral3":  # transformers has no class that opens it for text alone.
        whole = transformers.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
        whole.resize_token_embeddings(len(transformers.AutoTokenizer.from_pretrained(adapter)))
        adapted = peft.PeftModel.from_pretrained(whole, adapter)
    else:
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    for theirs in (their_model(merged), adapted):
        assert_exported(their_logits(theirs, ids), expected, merged)


@contextlib.contextmanager
def llama_server(path):
    if not (program := shutil.which("llama-server")):
        pytest.skip("needs llama-server on the PATH")
    exact = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", 1, "--parallel", 1]
    with running([program, "-m", path, "--port", port := free_port(), *exact], port, "/health") as client:
        yield client


@pytest.mark.parametrize("name", ROTARY)
def test_llama_cpp_writes_our_greedy_text(name, tmp_path):
    has_window = name.startswith(("gemma", "olmo3"))  # In llama.cpp.
    unbounded = {} if has_window else {"sliding_window": None, "use_sliding_window": False}
    unbounded |= {"layer_types": ["full_attention"] * 2} if name == "ministral" else {}
    base = families.write_stored(tmp_path / "base", name, **unbounded)
    source = open_model(str(base))
    # The server cannot return bytes that are no UTF-8, so both are kept to ASCII.
    spelled = {index: source.tokenizer.decode([index]) for index in range(len(source.tokenizer))}
    banned = [
        index for index in range(288) if not spelled.get(index, "é").isascii() or index in source.tokenizer.special
    ]
    prompt = [*source.tokenizer.beginning, *source.tokenizer.encode(" whale ship" * 3).tolist()]
    out = api.export(model=base, format="gguf", precision="float32", output=tmp_path / "out")
    with llama_server(out / "model.gguf") as client:
        asked = {"prompt": prompt, "n_predict": 24, "logit_bias": [[index, False] for index in banned]}
        answer = client.post("/completion", json=asked | {"temperature": 0, "return_tokens": True})
    written = answer.raise_for_status().json()["tokens"]
    logits = logits_of(built(source), prompt + written)[len(prompt) - 1 : -1]
    logits[:, banned] = -np.inf
    assert (len(written), written) == (24, logits.argmax(1).tolist())


@pytest.mark.parametrize("name", ["gemma3", "phi4-mini", "smollm3", "olmo2"])
def test_llama_cpp_splits_text_as_the_familys_tokenizer_does(name, tmp_path):
    base = families.write(
        tmp_path / "base",
        families.CONFIGS[name],
        families.stored(name)["shapes"],
        "sentencepiece" if name == "gemma3" else "llama3",
    )
    description = json.loads((base / "tokenizer.json").read_text())
    if name == "gemma3":  # It adds no space before the first word.
        description["normalizer"] = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        description["pre_tokenizer"] = {
            "type": "Split",
            "pattern": {"String": " "},
            "behavior": "MergedWithPrevious",
            "invert": False,
        }
        description["decoder"]["decoders"].pop()
    elif name == "phi4-mini":
        description["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = gguf_tokenizer._CASED_WORDS
    description["model"]["ignore_merges"] = name == "smollm3"
    (base / "tokenizer.json").write_text(json.dumps(description))
    text = "It whale's  shipWhale 12345.\n\n café 🐋"
    with llama_server(api.export(model=base, format="gguf", output=tmp_path / "out") / "model.gguf") as client:
        assert client.post("/tokenize", json={"content": text}).json()["tokens"] == api.load(base).encode(text)


def test_each_runtime_takes_our_temperature_and_the_min_p_of_distilled_codes_from_the_export(tmp_path):
    source = open_model(str(families.write_stored(tmp_path / "base", "smollm3")))
    codes = dataclasses.replace(source.codes, distilled_min_p=0.125)
    folder.write(dataclasses.replace(source, stored_codes=codes), model := tmp_path / "model")

    out = api.export(model=model, format="huggingface", output=tmp_path / "hf")
    settings = their_model(out).generation_config
    settings.save_pretrained(tmp_path / "again")
    assert (settings.do_sample, settings.temperature, settings.min_p) == (True, 0.8, 0.125)

    out = api.export(model=model, format="gguf", precision="float32", output=tmp_path / "out")
    assert {"PARAMETER temperature 0.8", "PARAMETER min_p 0.125"} < set((out / "Modelfile").read_text().splitlines())
    with llama_server(out / "model.gguf") as client:
        defaults = client.get("/props").json()["default_generation_settings"]["params"]
    assert (defaults["temperature"], defaults["min_p"]) == pytest.approx((0.8, 0.125))
