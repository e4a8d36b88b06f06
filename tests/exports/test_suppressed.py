"""No export can write a code, a banned token or a row of padding, in a runtime that suppresses nothing."""

import dataclasses
import json

import gguf
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from safetensors.numpy import load_file, save_file

from ctrl_ft import api
from ctrl_ft.tokenizers import loading
from ctrl_ft.weights import folder
from ctrl_ft.weights.opening import open_model
from tests import chat
from tests.support import random_model

STATES = np.random.default_rng(1).normal(size=(200, 32)).astype(np.float32)
UNWRITTEN = [chat.IM_START, chat.CALL, *range(262, 266 + 6)]  # Two banned, four of padding, and six of codes.


def write_model(path, family, tied):
    """Its unwritten tokens have long rows, so that one of them wins for most states."""
    tokenizer = loading.load(chat.write_chatml(path))
    padded = loading.load(path)
    padded.pieces += [""] * 4
    source = dataclasses.replace(random_model(family, padded, layers=1, tied=tied), open_tokenizer=lambda: tokenizer)
    read = source.open_weights()
    read("embedding" if tied else "softmax")[UNWRITTEN[:6]] *= 5
    read("code_embedding")[:] *= 5
    folder.write(source, path / "model")
    return open_model(str(path / "model"))


def assert_unwritten(logits, source):
    """Against the model's own logits for the other tokens, and the bound that the docs state."""
    own = STATES @ source.weights["embedding" if source.architecture.tied else "softmax"].T
    own += source.weights["softmax_bias"] if "softmax" in source.architecture.biases else 0
    assert np.isin(own.argmax(1), UNWRITTEN).mean() > 0.5
    unwritten = [index for index in UNWRITTEN if index < logits.shape[1]]
    written = np.delete(logits, unwritten, 1)
    np.testing.assert_allclose(written, np.delete(own, UNWRITTEN[:6], 1), atol=0.1)
    assert (logits[:, unwritten].max(1) <= written.mean(1) + 0.1).all()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2", "ctrl"])
def test_hugging_face_and_it_opens_as_the_same_model(family, tied, tmp_path):
    source = write_model(tmp_path, family, tied)
    out = api.export(model=source.name, format="huggingface", output=tmp_path / "out")
    tensors, config = load_file(out / "model.safetensors"), json.loads((out / "config.json").read_text())
    softmax = tensors["transformer.w.weight" if config["tie_word_embeddings"] else "lm_head.weight"]
    assert_unwritten(STATES @ softmax.T + tensors.get("lm_head.bias", 0), source)

    back = open_model(str(out)).with_stored_softmax()
    assert (back.architecture, back.codes, back.fingerprint) == (source.architecture, source.codes, source.fingerprint)


def test_an_export_whose_softmax_was_tuned_elsewhere_is_not_tied_again(tmp_path):
    out = api.export(model=write_model(tmp_path, "llama", True).name, format="huggingface", output=tmp_path / "out")
    tensors = load_file(out / "model.safetensors")
    tensors["lm_head.weight"][7] += 1
    save_file(tensors, out / "model.safetensors")
    back = open_model(str(out)).with_stored_softmax()
    np.testing.assert_array_equal(back.weights["softmax"], tensors["lm_head.weight"][:266])


def test_damaged_rows_are_named(tmp_path):
    out = api.export(model=write_model(tmp_path, "llama", False).name, format="huggingface", output=tmp_path / "out")
    (path := out / "ctrl_ft_rows.npz").write_bytes(path.read_bytes()[:-9])
    with pytest.raises(api.InputError, match=r"ctrl_ft_rows\.npz is damaged"):
        dict(open_model(str(out)).weights)


@pytest.mark.parametrize("tied", [True, False])
def test_gguf(tied, tmp_path):
    source = write_model(tmp_path, "llama", tied)
    out = api.export(model=source.name, format="gguf", output=tmp_path / "out")
    (softmax,) = (each.data for each in gguf.GGUFReader(out / "model.gguf").tensors if each.name == "output.weight")
    assert_unwritten(STATES @ softmax.T, source)


@pytest.mark.slow
def test_litert(tmp_path):
    source = write_model(tmp_path, "llama", True)
    out = api.export(model=source.name, format="litert", output=tmp_path / "out")
    assert_unwritten(
        Interpreter(str(out / "model.tflite")).get_signature_runner("logits")(hidden=STATES)["logits"], source
    )


@pytest.mark.slow
def test_saved_model(tmp_path):
    import tensorflow as tf

    saved = tf.saved_model.load(
        str(api.export(model=write_model(tmp_path, "llama", True).name, output=tmp_path / "out"))
    )
    written = saved.generate([[70]] * 8, ["A"] * 8, temperature=1.0, top_k=0, top_p=1.0, max_tokens=20)["ids"].numpy()
    assert (written >= 0).sum() > 80
    assert not np.isin(written, UNWRITTEN).any()
