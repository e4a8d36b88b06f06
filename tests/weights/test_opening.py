import json
import shutil
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors

from ctrl_ft import api
from ctrl_ft.weights import shards
from ctrl_ft.weights.opening import open_model
from tests.support import run_command


@pytest.mark.parametrize("format", ["ctrl_ft", "huggingface"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_an_export_in_shards_opens_elsewhere_with_the_same_weights_and_codes(
    tuned, tmp_path, monkeypatch, format, precision
):
    monkeypatch.setattr(shards, "SHARD_BYTES", 10_000)
    api.export(model=tuned, output=tmp_path / "out", format=format, precision=precision)
    source, moved = open_model(str(tuned)), open_model(str((tmp_path / "out").rename(tmp_path / "moved")))
    assert len(list(tmp_path.glob("moved/*.safetensors"))) > 1
    assert (moved.codes, moved.architecture) == (source.codes, source.architecture)
    for name in source.weights:
        np.testing.assert_array_equal(moved.weights[name], source.weights[name].astype(precision).astype("f"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, "Mamba layers.*nearest"),
        ({"scale_attn_by_inverse_layer_idx": True}, "does not implement"),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
        ({"n_layer": 2}, "lack h.1"),
        ({"dff": 7}, "different models"),
        ({"n_head": 5}, "n_head"),
        ({"n_embd": "wide"}, "n_embd"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused(tuned, tmp_path, change, message):
    path = api.export(model=tuned, output=tmp_path / "out", format="huggingface") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(api.InputError, match=message):
        dict(open_model(str(path.parent)).weights)


def test_a_cut_off_file_and_a_newer_format_are_explained(tuned, tmp_path):
    folder = shutil.copytree(tuned / "model", tmp_path / "model")
    weights = next(folder.glob("*.safetensors"))
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(api.InputError, match="damaged"):
        api.load(folder).generate()
    (folder / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(api.InputError, match="newer ctrl-ft"):
        api.load(folder)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (errors.GatedRepoError, "gated"),
        (errors.RepositoryNotFoundError, "neither a folder"),
        (errors.RevisionNotFoundError, "no revision 'v2'"),
    ],
)
def test_the_hubs_refusals_become_plain_messages(monkeypatch, error, message):
    download = mock.Mock(side_effect=error("no", response=mock.Mock(headers={})))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(api.InputError, match=message):
        open_model("someone/model@v2")
    download.assert_called_once_with("someone/model", "config.json", revision="v2")


@pytest.mark.slow
def test_offline_a_cached_model_works_and_the_demo_names_the_tiny_config(distilgpt2, tmp_path):
    assert distilgpt2.fingerprint
    flags = "--model distilbert/distilgpt2@main --temperature 0 --max_tokens 3 --precision float32 --prompt".split()
    result = run_command("generate", *flags, "One, two, three,", env={"HF_HUB_OFFLINE": "1"})
    assert (result.stdout, result.stderr) == ("One, two, three, four, five\n", "")
    result = run_command("train", env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}, cwd=tmp_path)
    assert result.returncode == 2
    assert "configs/tiny.toml" in result.stderr
