"""Each family against the stored answers of transformers. tests/oracle/test_runtimes.py runs transformers itself."""

import json

import numpy as np
import pytest

from ctrl_ft import api
from ctrl_ft.data.records.store import Records
from ctrl_ft.data.windows.window import blank_row
from ctrl_ft.weights.opening import open_model
from tests import families
from tests.families import CONFIGS, IDS
from tests.support import built, logits_of, with_codes
from tests.training.steps import step_of, take


@pytest.mark.parametrize("name", CONFIGS)
def test_logits_before_and_after_an_export(name, tmp_path):
    base = families.write_stored(tmp_path / "base", name)
    for path in (base, api.export(model=base, format="huggingface", output=tmp_path / "out")):
        logits = logits_of(built(open_model(str(path))), IDS)
        np.testing.assert_allclose(logits[families.SHOWN], families.stored(name)["logits"], atol=1e-4)


@pytest.mark.parametrize("name", families.NESTED)
def test_a_base_that_also_reads_images_opens_and_is_exported_as_its_text_model(name, tmp_path):
    exported = api.export(
        model=families.write_nested(tmp_path / "base", name), format="huggingface", output=tmp_path / "out"
    )
    logits = logits_of(built(open_model(str(exported))), IDS)
    np.testing.assert_allclose(logits[families.SHOWN], families.stored(name)["logits"], atol=1e-4)
    assert json.loads((exported / "config.json").read_text())["model_type"] == CONFIGS[name]["model_type"]
    assert "images" in (exported / "README.md").read_text()


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("granite4", {"layer_types": ["mamba", "attention"]}, "Mamba"),
        ("granite4", {"num_local_experts": 8}, "experts"),
        ("gemma4", {"enable_moe_block": True}, "experts"),
        ("qwen3.5", {"model_type": "qwen3_5_moe"}, "experts.*qwen3_5"),
    ],
)
def test_experts_and_mamba_are_refused_by_name(name, change, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | change))
    with pytest.raises(api.InputError, match=words):
        api.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "recompute"),
    [
        ("qwen3.5", True),
        *((name, False) for name in ("gpt2", "ctrl", "llama")),
        *(pytest.param(name, True, marks=pytest.mark.slow) for name in ("gemma3", "granite4", "gemma4", "lfm2")),
        *(
            pytest.param(name, False, marks=pytest.mark.variant)
            for name in ("phi4-mini", "smollm3", "olmo3", "ministral3")
        ),
    ],
)
def test_losses_of_adamw(name, recompute, tmp_path):
    model = built(open_model(str(families.write_stored(tmp_path, name))), method="full", recompute=recompute)
    length = len(IDS) - 1
    options = {"batch_size": 1, "sequence_len": length, "clip_norm": 0, "weight_decay": 0}
    step = step_of(model, options=options, micro_batch_size=1, recompute=recompute)
    row = blank_row(length)._replace(ids=np.int32(IDS[:-1]), targets=np.int32(IDS[1:]), weights=np.ones(length, "f"))
    losses = [take(step, [row], families.LEARNING_RATE).loss for _ in range(families.STEPS)]
    assert losses == pytest.approx(families.stored(name)["losses"], rel=1e-4)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen2", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}),
        ("qwen2", {"hidden_act": "gelu"}),
        ("qwen2", {"partial_rotary_factor": 0.5}),
        ("qwen2", {"num_key_value_heads": 5}),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}),
        ("gemma3", {"final_logit_softcapping": 30.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("smollm3", {"no_rope_layers": [1]}),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, change, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | change))
    with pytest.raises(api.InputError, match=next(iter(change))):
        api.load(tmp_path)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        *(
            ({"quantization_config": {"quant_method": name, "group_size": 128}}, name)
            for name in ("bitsandbytes", "gptq", "fp8")
        ),
        ({"quantization": {"bits": 4, "group_size": 64}}, "quantized"),
    ],
)
def test_a_quantized_base_is_refused_with_what_to_take(change, name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama"] | change))
    with pytest.raises(api.InputError, match=f"{name}.*unquantized model.*quantize='int8'") as refusal:
        api.load(tmp_path)
    assert "group_size" not in str(refusal.value)


def test_granites_codes_do_not_follow_its_end_of_text(corpus, tmp_path):
    base = families.write(tmp_path / "base", CONFIGS["granite"], families.stored("granite")["shapes"])
    description = json.loads((base / "tokenizer.json").read_text())
    (base / "tokenizer.json").write_text(json.dumps(description | {"post_processor": None}))  # It has no BOS.
    api.build_records(input=corpus, model=base, output=tmp_path / "records")
    model = with_codes(open_model(str(base)), Records(tmp_path / "records"), 2)
    assert model.tokenizer.decode(model.codes.window("Sea")[:1]) == "."


@pytest.mark.parametrize(("name", "by_block"), [("qwen3", False), ("qwen3.5", True)])
def test_on_a_cpu_24_blocks_of_the_delta_rule_are_not_compiled_as_one_program(name, by_block, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | {"num_hidden_layers": 24, "layer_types": None}))
    assert api.plan(model=tmp_path, device="cpu")["settings"]["by_block"] == by_block
