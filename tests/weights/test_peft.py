"""Adapters that are not plain LoRA over their base. tests/oracle has PEFT write them."""

import json

import pytest

from ctrl_ft import api

STARTS = "pissa", "pissa_niter_4", "olora", "OLoRA", "corda", "astra", "loftq", "lora_ga", "one of next year"


@pytest.mark.parametrize(
    "change",
    [
        *({"init_lora_weights": start} for start in STARTS),
        *({key: True} for key in ("use_dora", "use_qalora")),
        *({key: {"size": 2}} for key in ("use_bdlora", "arrow_config", "kasa_config")),
    ],
    ids=str,
)
def test_it_is_refused_by_name_before_its_base_is_fetched(change, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2} | change))
    ((key, value),) = change.items()
    with pytest.raises(api.InputError, match=f"{value if isinstance(value, str) else key}.*merge_and_unload"):
        api.load(tmp_path)
