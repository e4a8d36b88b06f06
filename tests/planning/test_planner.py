import json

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
    contexts = [own.architecture.context for own in (model, model.holding(384), model.as_fingerprinted("0" * 16))]
    assert contexts == [256, 384, longest]
    assert api.plan(**ctrl | {"sequence_len": 512}, memory_limit="80GB")["fits"]


def test_only_a_deep_model_goes_block_by_block_when_memory_is_plentiful(ctrl):
    def recomputes(**options):
        return api.plan(**ctrl | options, memory_limit="80GB")["settings"]["recompute"]

    assert [recomputes(), recomputes(recompute=False), recomputes(model="scratch")] == [True, False, False]


def test_train_refuses_before_loading_with_flags_that_would_fit(ctrl, corpus, tmp_path):
    with pytest.raises(api.InputError, match=r"would fit in .* with --method lora --quantize int8"):
        api.train(**ctrl, input=corpus, memory_limit="4GB", output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("name", "gibibytes"), [("ctrl-16gb", 16), ("ctrl-8gb", 8), ("ctrl-4gb", 4)])
def test_the_configs_fit_their_cards(ctrl, name, gibibytes):
    options = {"config": ROOT / f"configs/{name}.toml", "model": ctrl["model"]}
    assert api.plan(**options)["peak_bytes"] < gibibytes * 2**30
    assert not api.plan(**options, memory_limit=f"{gibibytes / 3:.1f}GB")["fits"]
