"""The metadata that Ollama reads, under its own keys. tests/oracle/test_ollama.py runs Ollama itself."""

import json
import re

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from ctrl_ft.exports.gguf import write
from ctrl_ft.weights.opening import open_model
from tests import chat, families


def exported(base):
    out = base.parent / "out"
    write(families.with_a_code(open_model(str(base))), out, "float32")
    return out, {name: field.contents() for name, field in gguf.GGUFReader(out / "model.gguf").fields.items()}


def test_gemma_4_has_its_bos_and_merges_and_a_way_to_its_codes_in_ollama(tmp_path, capsys):
    base = chat.write_gemma(families.write_stored(tmp_path / "base", "gemma4"))
    out, fields = exported(base)
    tokens = fields["tokenizer.ggml.tokens"]
    assert fields["tokenizer.ggml.add_bos_token"]
    assert tokens[fields["tokenizer.ggml.bos_token_id"]] == "<s>"
    assert fields["tokenizer.ggml.merges"] == ["\n \n", "w h", "wh a", "l e", "wha le", "▁ whale", "▁ s", "▁ I"]
    assert fields["tokenizer.ggml.token_type"][tokens.index("\n")] == gguf.TokenType.NORMAL
    assert fields["tokenizer.ggml.eos_token_ids"] == [fields["tokenizer.ggml.eot_token_id"]] == [tokens.index("</s>")]

    assert "drop the control code" in capsys.readouterr().err
    request = json.loads(re.search(r"<<'END'\n(.*)\nEND", (out / "README.md").read_text())[1])
    assert request["raw"]
    assert request["prompt"] == "<|code:290|><|code:291|><|turn>user\nHello!</s>\n<|turn>assistant\n"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"scaling.mscale": 1, "scaling.mscale_all_dim": 1, "scaling_beta": pytest.approx(0.3)}),
        ({"mscale": None, "llama_4_scaling_beta": 0}, {"scaling.mscale": None, "scaling_beta": 0}),
    ],
)
def test_ministral_3_has_its_rope_under_ollamas_keys(changes, expected, tmp_path, capsys):
    rope = families.CONFIGS["ministral3"]["rope_parameters"] | changes
    _, fields = exported(families.write_stored(tmp_path / "base", "ministral3", rope_parameters=rope))
    assert {key: fields.get(f"mistral3.rope.{key}") for key in expected} == expected
    assert "Ollama" not in capsys.readouterr().err


def test_the_queries_of_qwen_3_hold_the_factor_of_yarn(tmp_path):
    out, fields = exported(families.write_stored(tmp_path / "base", "qwen3"))
    factor = 1 + 0.1 * np.log(4)
    stored = load_file(tmp_path / "base/model.safetensors")["model.layers.0.self_attn.q_norm.weight"]
    tensors = {each.name: each.data for each in gguf.GGUFReader(out / "model.gguf").tensors}
    np.testing.assert_allclose(tensors["blk.0.attn_q_norm.weight"], stored * factor**2, rtol=1e-6)
    assert fields["qwen3.rope.scaling.attn_factor"] == pytest.approx(1 / factor)


@pytest.mark.parametrize(("period", "warns"), [(3, True), (6, False)])
def test_a_gemma_3_that_ollama_would_compute_differently_is_warned_of(period, warns, tmp_path, capsys):
    out, fields = exported(families.write_stored(tmp_path / "base", "gemma3", sliding_window_pattern=period))
    assert fields["gemma3.rope.local.freq_base"] == 1000
    assert ("order of sliding windows" in capsys.readouterr().err) == warns
    assert ("ollama create" in (out / "README.md").read_text()) != warns
