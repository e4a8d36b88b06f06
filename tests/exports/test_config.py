"""An export's config.json keeps its base's keys, unless they are no longer true."""

import json

import pytest

from ctrl_ft import api
from ctrl_ft.weights import folder
from ctrl_ft.weights.opening import open_model
from tests import families


def config_after_tuning(base):
    """The config of an export from a model folder with codes, once the base's config is gone."""
    folder.write(families.with_a_code(open_model(str(base))), base.parent / "model")
    (base / "config.json").unlink()
    out = api.export(model=base.parent / "model", format="huggingface", output=base.parent / "out")
    return json.loads((out / "config.json").read_text())


def test_lfm2_has_the_sizes_that_vllm_reads_and_is_not_tied_by_its_other_key(tmp_path):
    published = {"block_ff_dim": 60, "block_auto_adjust_ff_dim": True, "tie_embedding": True, "use_pos_enc": True}
    config = config_after_tuning(families.write_stored(tmp_path / "base", "lfm2", **published))
    # Two thirds of 60, rounded up to a multiple of 24, are 48.
    expected = {"conv_dim": 32, "block_dim": 32, "block_ff_dim": 48, "block_auto_adjust_ff_dim": False}
    expected |= {"block_multiple_of": 24, "use_pos_enc": True, "tie_embedding": False, "vocab_size": 292}
    assert {key: config[key] for key in expected} == expected


@pytest.mark.parametrize("name", families.NESTED)
def test_the_keys_of_a_text_config_are_kept(name, tmp_path):
    config = config_after_tuning(families.write_nested(tmp_path / "base", name))
    stated = families.CONFIGS[name]
    assert config.keys() >= stated.keys()
    assert config.get("rope_parameters", {}).items() >= stated.get("rope_parameters", {}).items()
    assert "nested_in" not in config


def test_paths_and_what_describes_the_bases_files_are_dropped(tmp_path):
    stale = {"_name_or_path": "base", "origin": {"path": "/home/ada/base"}, "torch_dtype": "bfloat16", "auto_map": {}}
    config = config_after_tuning(families.write_stored(tmp_path / "base", "phi3", attention_dropout=0.1, **stale))
    assert config["attention_dropout"] == 0.1
    assert not config.keys() & stale.keys()
