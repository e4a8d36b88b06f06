import json
import re

import pytest

from ctrl_ft import api
from ctrl_ft.weights.opening import open_model
from tests.support import ROOT


@pytest.fixture
def ctrl(tmp_path):
    """Only the config of the full-size model."""
    (tmp_path / "ctrl").mkdir()
    (tmp_path / "ctrl" / "config.json").write_text(
        json.dumps({"model_type": "ctrl", "n_positions": 50000, "n_ctx": 512})
    )
    return {"model": tmp_path / "ctrl", "sequence_len": 256, "device": "cpu"}


def test_the_parts_are_those_of_the_arithmetic(ctrl):
    plan = api.plan(**ctrl, optimizer="adagrad", memory_limit="32GB")
    assert [round(plan["parts"][part] / 1e9, 2) for part in ("weights", "gradients", "optimizer")] == [6.55] * 3
    lora = api.plan(**ctrl, method="lora", lora_rank=16, quantize="int8", optimizer="adamw", memory_limit="32GB")[
        "parts"
    ]
    adapters = 48 * 16 * (4 * 1280 + 2 * 1280 + 2 * (1280 + 8192))  # Rank times inputs and outputs, in 48 blocks.
    assert lora["optimizer"] == pytest.approx(2 * 4 * adapters, rel=0.01)


def test_less_memory_gets_leaner_settings_and_never_another_method(ctrl):
    plans = [api.plan(**ctrl, memory_limit=f"{size}GB") for size in (80, 15.65, 11.4, 8.5, 7)]
    chosen = [tuple(p["settings"][key] for key in ("optimizer", "keep_products", "half_gradients")) for p in plans]
    assert chosen[:3] == [("adamw", True, False), ("adafactor", True, False), ("adafactor", False, True)]
    assert [plan["fits"] for plan in plans] == [True, True, True, True, False]
    assert [plan["settings"]["half_weights"] for plan in plans[:4]] == [False, False, False, True]


@pytest.mark.parametrize(("stated", "longest"), [({"n_ctx": 512}, 512), ({}, 50_000)])
def test_the_published_config_is_taken_as_trained_at_256_and_can_be_tuned_longer(ctrl, stated, longest):
    (ctrl["model"] / "config.json").write_text(json.dumps({"model_type": "ctrl", "n_positions": 50000, **stated}))
    model = open_model(str(ctrl["model"]))
    contexts = [own.architecture.context for own in (model, model.with_context(384), model.as_fingerprinted("0" * 16))]
    assert contexts == [256, 384, longest]
    assert api.plan(**ctrl | {"sequence_len": 512}, memory_limit="80GB")["fits"]


def test_the_plan_counts_the_phase_that_needs_the_most(ctrl):
    options = ctrl | {"method": "lora", "quantize": "int4", "batch_size": 1, "memory_limit": "3GB"}
    with_distilling = api.plan(**options)
    assert (api.plan(**options, distill_steps=0)["fits"], with_distilling["fits"]) == (True, False)
    assert with_distilling["peak_bytes"] == pytest.approx(3.37e9, rel=0.03)  # As docs/benchmarks.md has it measured.


def test_only_a_deep_model_goes_block_by_block_when_memory_is_plentiful(ctrl):
    def recomputes(**options):
        return api.plan(**ctrl | options, memory_limit="80GB")["settings"]["recompute"]

    assert [recomputes(), recomputes(recompute=False), recomputes(model="scratch")] == [True, False, False]


def test_train_refuses_before_loading_with_flags_that_would_fit(ctrl, corpus, tmp_path):
    with pytest.raises(api.InputError, match=r"would fit in .* with method='lora', quantize='int8'"):
        api.train(**ctrl, input=corpus, memory_limit="4GB", output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.fixture
def qwen3_8b(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32}
    sizes |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3", "tie_word_embeddings": False, **sizes}))
    return {"model": tmp_path, "sequence_len": 2048, "method": "lora"}


def test_two_v100s_hold_every_weight_of_ctrl_with_adamw_only_if_it_is_sharded(ctrl):
    options = {"model": ctrl["model"], "sequence_len": 256, "card": "V100-16GB", "cards": 2}
    plan = api.plan(**options)
    assert [plan["settings"][key] for key in ("strategy", "optimizer", "precision")] == ["sharded", "adamw", "float16"]
    assert (plan["fits"], round(plan["parts"]["optimizer"] / 1e9, 1)) == (True, 6.6)
    assert plan["peak_bytes"] <= plan["available_bytes"] == 15.65e9
    advice = api.plan(**options, strategy="mirrored", optimizer="adamw")["advice"]
    assert "GB with strategy='sharded', optimizer='adamw'" in advice
    assert "on each of 2 such devices" in api.plan(**options | {"cards": 1}, optimizer="adamw")["advice"]


def test_eight_billion_weights_fit_one_card_in_four_bits_and_an_older_card_at_a_shorter_length(qwen3_8b):
    plan = api.plan(**qwen3_8b, card="rtx 4080", quantize="int4")
    assert (plan["fits"], plan["settings"]["flash_attention"]) == (True, True)
    assert plan["parts"]["weights"] == pytest.approx(6.95e9 * 5 / 8 + 1.245e9 + 4 * 38e6, rel=0.01)
    advice = api.plan(**qwen3_8b, card="T4", memory_limit="9GB", quantize="int4")["advice"]
    length = int(re.search(r"sequence_len=(\d+)", advice)[1])
    assert api.plan(**qwen3_8b | {"sequence_len": length}, card="T4", memory_limit="9GB", quantize="int4")["fits"]


def test_a_gpu_compiles_a_deep_model_whole_and_an_unknown_card_is_refused(ctrl):
    options = {"model": ctrl["model"], "sequence_len": 256}
    assert not api.plan(**options, card="A100-80GB")["settings"]["recompute"]
    with pytest.raises(api.InputError, match="RTX4090"):
        api.plan(**options, card="RTX4009")


@pytest.mark.parametrize(("name", "gibibytes"), [("ctrl-16gb", 16), ("ctrl-8gb", 8), ("ctrl-4gb", 4)])
def test_the_configs_fit_their_cards(ctrl, name, gibibytes):
    options = {"config": ROOT / f"configs/{name}.toml", "model": ctrl["model"]}
    assert api.plan(**options)["peak_bytes"] < gibibytes * 2**30
    assert not api.plan(**options, memory_limit=f"{gibibytes / 3:.1f}GB")["fits"]


def test_a_cpu_takes_a_model_of_over_a_billion_weights_block_by_block():
    def by_block(width):
        options = {"model": "scratch", "family": "llama", "layers": 24, "width": width, "method": "lora"}
        return api.plan(**options, device="cpu", memory_limit="64GB")["settings"]["by_block"]

    assert [by_block(width) for width in (1024, 2048)] == [False, True]
