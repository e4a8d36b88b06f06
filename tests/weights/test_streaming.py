"""Gemma 4's per-layer embedding, which is half of the model, is never held whole in float32."""

import hashlib
import json
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ctrl_ft import api
from ctrl_ft.exports import gguf as gguf_export
from ctrl_ft.exports import huggingface
from ctrl_ft.model.layer_embeddings import LayerEmbeddings
from ctrl_ft.model.setup import Setup
from ctrl_ft.settings.quantization import Quantization
from ctrl_ft.storage import bands
from ctrl_ft.weights import folder, shards
from ctrl_ft.weights.opening import open_model
from tests import families

KEY = "model.embed_tokens_per_layer.weight"
ROWS = 4096
LAYER_WIDTH = 256
TABLE = np.random.default_rng(0).random((ROWS, 4 * LAYER_WIDTH), np.float32).astype(ml_dtypes.bfloat16)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"vocab_size": ROWS, "vocab_size_per_layer_input": ROWS, "hidden_size_per_layer_input": LAYER_WIDTH}
    shapes = {}
    for key, shape in families.stored("gemma4")["shapes"].items():
        grown = {288: ROWS, 8: LAYER_WIDTH} if "per_layer" in key else {288: ROWS}
        shapes[key] = [grown.get(size, size) for size in shape]
    shapes |= {KEY: [1], "model.per_layer_model_projection.weight": [4 * LAYER_WIDTH, 32]}
    base = families.write(tmp_path_factory.mktemp("base"), families.CONFIGS["gemma4"] | sizes, shapes)
    save_file(load_file(base / "model.safetensors") | {KEY: TABLE}, base / "model.safetensors")
    return open_model(str(base))


@pytest.fixture(autouse=True)
def small_bands_and_shards(monkeypatch):
    monkeypatch.setattr(bands, "_BAND", 100_000)
    monkeypatch.setattr(shards, "SHARD_BYTES", 1_000_000)


def streamed(function, *arguments):
    """The function's result. It fails if the call held as many bytes as the table has in 16 bits."""
    tracemalloc.start()
    try:
        result = function(*arguments)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < TABLE.nbytes
    return result


def test_the_fingerprint_is_that_of_the_whole_weights(model):
    digest = hashlib.sha256((model.tokenizer.fingerprint + model.tokenizer.rules).encode())
    for name in model.weights:
        digest.update(TABLE.astype("f") if name == "layer_embedding" else model.weights[name])
    assert streamed(lambda: model.fingerprint) == digest.hexdigest()[:32]


@pytest.mark.parametrize(
    ("matrix_type", "quantization", "error"),
    [("float32", "none", 0), ("float16", "none", 2**-12), ("float16", "int4", 3e-3)],
)
def test_loading(model, matrix_type, quantization, error):
    table = LayerEmbeddings(model.architecture, Setup(quantization=Quantization(quantization))).table
    streamed(table.load, model.weights, matrix_type)
    np.testing.assert_allclose(table(np.arange(0, ROWS, 13)), TABLE[::13].astype("f"), atol=error)


def test_a_model_folder_and_its_export_for_transformers(model, tmp_path):
    streamed(folder.write, families.with_a_code(model), tmp_path / "model")
    streamed(huggingface.write, open_model(str(tmp_path / "model")), tmp_path / "out", "bfloat16")
    shard = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"][KEY]
    assert load_file(tmp_path / "out" / shard)[KEY].tobytes() == np.pad(TABLE, [(0, 4), (0, 0)]).tobytes()
    np.testing.assert_array_equal(open_model(str(tmp_path / "out")).weights["layer_embedding"], TABLE.astype("f"))


@pytest.mark.parametrize(("precision", "error"), [("float32", 0), ("int8", 5e-3)])
def test_a_gguf_file(model, precision, error, tmp_path):
    streamed(gguf_export.write, families.with_a_code(model), tmp_path / "out", precision)
    tensors = gguf.GGUFReader(tmp_path / "out/model.gguf").tensors
    (stored,) = (each for each in tensors if each.name == "per_layer_token_embd.weight")
    expected = np.pad(TABLE.astype("f"), [(0, 4), (0, 0)])
    assert np.abs(gguf.dequantize(stored.data, stored.tensor_type) - expected).max() <= error


def test_a_peft_adapter_leaves_it_unread_unless_it_changes_a_row(model, tmp_path):
    def adapted(layer, width):
        config = {"peft_type": "LORA", "base_model_name_or_path": model.name, "trainable_token_indices": [5]}
        (tmp_path / "adapter_config.json").write_text(json.dumps(config))
        key = f"base_model.model.model.{layer}.token_adapter.trainable_tokens_delta"
        save_file({key: np.full((1, width), 7, "f")}, tmp_path / "adapter_model.safetensors")
        return open_model(str(tmp_path)).weights["layer_embedding"]

    np.testing.assert_array_equal(streamed(adapted, "embed_tokens", 32)[5:6], TABLE[5:6].astype("f"))
    assert (adapted("embed_tokens_per_layer", 4 * LAYER_WIDTH)[5:6] == 7).all()


def test_the_plan_for_e2b_holds_its_table_in_8_bits_and_no_copy_in_float32(tmp_path):
    config = {"model_type": "gemma4_text", "hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_key_value_heads": 1}))
    options = {"method": "lora", "quantize": "int4", "sequence_len": 64, "micro_batch_size": 1, "device": "cpu"}
    table = 262_144 * 35 * 256
    assert table < api.plan(model=tmp_path, **options)["peak_bytes"] < 4 * table
