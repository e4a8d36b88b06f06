"""Exports of the Llama family, against transformers and PEFT."""

import json
import re

import numpy as np
import pytest

from ctrl_ft import api
from tests.support import TINY, built, logits_of, write_tokenizer

torch = pytest.importorskip("torch", reason="needs torch and transformers")
transformers = pytest.importorskip("transformers", reason="needs torch and transformers")

SCALED = {"rope_type": "llama3", "rope_theta": 5e3, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
KINDS = {
    "llama": {
        "rope_parameters": SCALED | {"original_max_position_embeddings": 64},
        "attention_bias": True,
        "mlp_bias": True,
    },
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16, "num_key_value_heads": 1},
}


def save_random(kind, path, tokenizer="llama3", **changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 131072}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes | KINDS[kind] | changes)
    )
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(write_tokenizer(path, tokenizer), max_shard_size="20KB")
    return their_model(path)


def their_model(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def their_logits(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0].detach().numpy()


def assert_exported(found, expected, export, atol=1e-4):
    """An export has the same logits for the tokens that can be written, and no more than their mean for the rest."""
    unwritten = json.loads((export / "generation_config.json").read_text())["suppress_tokens"]
    written = [index for index in range(found.shape[1]) if index not in unwritten]
    np.testing.assert_allclose(found[:, written], expected[:, written], atol=atol)
    caps = (json.loads(path.read_text()).get("final_logit_softcapping") for path in export.glob("config.json"))
    if cap := next(caps, None):  # The mean is taken before it.
        found, expected = (cap * np.arctanh(logits / cap) for logits in (found, expected))
    assert (found[:, unwritten].max(1) <= expected[:, written].mean(1) + atol).all()


def test_smollm2s_ids_and_logits(smollm2):
    text = "In 1851,\t\t12345 whales  7 🐋👩‍🔬 ½\r\n\r\n    def f(x):   return  x\n<|endoftext|><|im_start|>"
    # AutoTokenizer would take GPT-2's class, which leaves out the model's own rule for digits.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(smollm2.name, split_special_tokens=True)
    ids = smollm2.tokenizer.encode(text).tolist()
    assert ids == tokenizer(text).input_ids
    expected = their_logits(their_model(smollm2.name), ids)
    assert np.abs(logits_of(built(smollm2), ids) - expected).max() < 1e-5 * np.abs(expected).max()


@pytest.mark.parametrize(("kind", "tokenizer", "tied"), [("llama", "sentencepiece", True), ("qwen3", "llama3", False)])
def test_a_lora_run_writes_the_same_from_each_export(kind, tokenizer, tied, corpus, tmp_path, monkeypatch):
    peft = pytest.importorskip("peft")
    save_random(kind, tmp_path / "base", tokenizer, num_hidden_layers=1, tie_word_embeddings=tied)
    (tmp_path / "base/README.md").write_text("---\nlicense: mit\n---\n")
    options = TINY | {"model": tmp_path / "base", "method": "lora", "lora_rank": 2, "steps": 10, "learning_rate": 2e-2}
    run = api.train(**options, input=corpus, validation_fraction=0, output=tmp_path / "run")
    ours = api.load(run, precision="float32")
    ids = ours.code_ids("Sea") + ours.encode("whale ship")
    expected = ours.keras(np.array([ids]))[0].numpy()

    for format, kind in (("huggingface", transformers.AutoModelForCausalLM), ("peft", peft.AutoPeftModelForCausalLM)):
        monkeypatch.chdir(tmp_path)
        out = api.export(model=run, format=format, output=tmp_path / format)
        code = json.loads((out / "control_codes.json").read_text())["Sea"]
        assert transformers.AutoTokenizer.from_pretrained(out)(code + "whale ship").input_ids == ids
        theirs = kind.from_pretrained(out, dtype=torch.float32)
        assert_exported(their_logits(theirs, ids), expected, out)
        if format == "peft":
            assert_exported(their_logits(theirs.merge_and_unload(), ids), expected, out)
        card = (out / "README.md").read_text()
        assert 'license: "mit"' in card
        assert "| lora_rank | 2 |" in card
        assert str(tmp_path) not in card
        monkeypatch.chdir(out)
        exec(re.search(r"```python\n(.*?)```", card, re.S)[1], {})

    back = api.load(tmp_path / "huggingface", precision="float32")
    assert back.code_ids("Sea") + back.encode("whale ship") == ids


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_gguf_holds_what_transformers_reads_back_as_the_same_model(kind, tmp_path):
    pytest.importorskip("accelerate")
    plain = {"rope_parameters": None, "attention_bias": False, "mlp_bias": False}
    theirs, ids = save_random(kind, tmp_path / "model", **plain), list(range(60, 100))
    out = api.export(model=tmp_path / "model", format="gguf", output=tmp_path / "out")
    back = transformers.AutoModelForCausalLM.from_pretrained(out, gguf_file="model.gguf", dtype=torch.float32)
    listed = api.export(model=tmp_path / "model", format="huggingface", output=tmp_path / "listed")
    assert_exported(their_logits(back, ids), their_logits(theirs, ids), listed)
