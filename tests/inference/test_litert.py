import dataclasses
import json
import sys

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter, SignatureRunner

from ctrl_ft import api
from ctrl_ft.inference import loading
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.loading import Use, is_for_litert
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.model import kernels
from ctrl_ft.model.architecture import BlockTraits
from ctrl_ft.model.litert.host_attention import Starts, attend, mask_bias, shared_starts
from ctrl_ft.model.rope import Rope
from ctrl_ft.runtime import machine
from ctrl_ft.settings import config
from ctrl_ft.weights.opening import open_model
from tests.support import OTHER_TRAITS, log_softmax, random_model, reference_logits
from tests.training.steps import CPU, GPU

PROMPTS = ["", "whale", "whale", "ship sail 42 " * 12]


@pytest.mark.parametrize(
    "traits", [{"family": "gpt2"}, {"family": "ctrl"}, OTHER_TRAITS], ids=["gpt2", "ctrl", "other"]
)
def test_each_token_is_drawn_from_nearly_the_exact_distribution(traits):
    source = random_model(context=256, **traits)
    engine = Engine(source, in_litert=True)
    requests = make_requests(
        source, [(p, "A") for p in PROMPTS], config.Sampling(min_tokens=9, max_tokens=40, seed=0), 1
    )
    engine.finish(requests)
    for request in requests:
        count, window = len(request.sampled_ids), source.codes.window("A", request.prompt_ids + request.sampled_ids)
        exact = log_softmax(reference_logits(source, window[:-1]))[-count:][range(count), request.sampled_ids]
        assert np.abs([logprob.value for logprob in request.logprobs[:count]] - exact).mean() < 0.08
    text = list(b"ship sail 42")
    exact = log_softmax(reference_logits(source, source.codes.window("A", text[:-1])))[-12:][range(12), text]
    assert engine.score([("A", text), ("A", text[:3])]) == pytest.approx([exact.sum(), exact[:3].sum()], rel=0.02)


@pytest.mark.slow
def test_blocks_of_several_kinds_keep_their_own_windows_and_positions():
    blocks = BlockTraits(Rope(width=4), window=3), BlockTraits(), BlockTraits(Rope(width=6, theta=10.0))
    source, text = random_model(**OTHER_TRAITS | {"blocks": blocks, "norm_places": "both"}), list(b"a whale and a ship")
    asked = [("A", text[:end]) for end in range(1, len(text))]
    exact, rounded = (np.diff(Engine(source, in_litert=each).score(asked)) for each in (False, True))
    assert np.abs(rounded - exact).mean() < 0.08


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("positions", [[[0, 1, 2, 3]] * 2, [[5, 6], [1, 2]], [[7], [0]]], ids=["new", "more", "one"])
def test_attention_in_numpy_is_the_plain_kernel(positions, window):
    random, positions = np.random.default_rng(0), np.int32(positions)
    queries = random.normal(size=(2, 6, positions.shape[1], 8)).astype(np.float32)
    keys, values = random.normal(size=(2, 2, 2, 12, 8)).astype(np.float32)
    mask = kernels.Mask(tf.constant(positions), tf.range(12)[None], window)
    expected = kernels.plain(*map(tf.constant, (queries, keys, values)), mask)
    found = attend(queries, keys, values, mask_bias(positions, window), Starts())
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_rows_that_start_alike_read_that_start_from_one_of_them():
    random = np.random.default_rng(0)
    ids = random.integers(50, size=(5, 120))
    ids[[2, 3], :100] = ids[0, :100]
    ids[4, :110] = ids[1, :110]
    starts = shared_starts(ids[:, :115])
    assert (starts.length, sorted(map(list, starts.groups))) == (96, [[0, 2, 3], [1, 4]])
    assert shared_starts(ids[:2]) == shared_starts(ids[:, :40]) == Starts()

    keys, values = random.normal(size=(2, 50, 2, 8)).astype(np.float32)[:, ids].swapaxes(2, 3)
    queries = random.normal(size=(5, 6, 2, 8)).astype(np.float32)
    bias = mask_bias(np.add.outer([115, 118, 116, 115, 117], [0, 1]), None)
    expected = attend(queries, keys, values, bias, Starts())
    keys[2:, :, :96] = values[2:, :, :96] = np.nan
    np.testing.assert_allclose(attend(queries, keys, values, bias, starts), expected, atol=1e-5)


def test_a_cpu_writes_in_litert_unless_it_is_told_a_precision_or_lacks_the_memory(smollm2):
    def chosen(source=smollm2, place=CPU, use=Use.GENERATING, **flags):
        return is_for_litert(source, config.Hardware(**flags), place, use)

    assert [chosen(), chosen(use=Use.SCORING, quantize="int8"), chosen(random_model(), quantize="int8")] == [True] * 3
    assert not any([chosen(precision="float32"), chosen(use=Use.SCORING), chosen(place=GPU), chosen(random_model())])
    assert not chosen(place=dataclasses.replace(CPU, memory=12 * 10**8), quantize="int8")


@pytest.mark.parametrize(("flags", "in_int8"), [({"avx2"}, False), ({"avx2", "avx512_vnni"}, True)])
def test_a_cpu_reads_batches_in_int8_only_if_it_has_instructions_for_that(smollm2, monkeypatch, flags, in_int8):
    monkeypatch.setattr(machine, "_cpu_flags", lambda: flags)
    place = dataclasses.replace(CPU, precision="float32")
    assert is_for_litert(smollm2, config.Hardware(), place, Use.READING) == in_int8


@pytest.mark.parametrize(
    "break_it",
    [
        lambda patch: patch.delattr(tf.lite, "TFLiteConverter"),
        lambda patch: patch.setitem(sys.modules, "ctrl_ft.model.litert", None),
        lambda patch: patch.delattr(SignatureRunner, "__call__"),
    ],
    ids=["converter", "import", "runner"],
)
def test_where_litert_fails_a_cpu_writes_in_float32_and_says_so(break_it, monkeypatch, capsys):
    monkeypatch.setattr(loading, "_WORTH_ROUNDING", 0)
    break_it(monkeypatch)
    source, text = random_model(layers=1), list(b"ship")
    engine = loading.load_engine(source, config.Hardware(), Use.GENERATING)
    assert "so this runs in float32" in capsys.readouterr().err
    exact = log_softmax(reference_logits(source, source.codes.window("A", text[:-1])))[-4:][range(4), text]
    assert engine.score([("A", text)]) == pytest.approx([exact.sum()], abs=1e-4)
    assert loading.load_exact(source, config.Hardware(), engine) is None


def test_the_export_runs_with_litert_alone(tuned, tmp_path):
    folder = api.export(model=tuned, format="litert", output=tmp_path / "lite")
    interpreter, source = Interpreter(str(folder / "model.tflite")), open_model(str(tuned))
    ids = np.int32([[*json.loads((folder / "control_code_ids.json").read_text())["Sea"], *b"whale s"]])
    past = dict.fromkeys(["past_keys_0", "past_values_0"], np.zeros((1, 2, 1, 16), np.float32))
    positions = {"positions": np.arange(ids.size, dtype=np.int32)[None], "past_positions": np.int32([[2**30]])}
    read = interpreter.get_signature_runner("prefill")(ids=ids, **positions, **past)

    def assert_predicts(hidden, exact_logits):
        logits = interpreter.get_signature_runner("logits")(hidden=hidden)["logits"]
        np.testing.assert_allclose(np.exp(log_softmax(logits)), np.exp(log_softmax(exact_logits)), atol=0.03)

    assert_predicts(read["hidden"], reference_logits(source, ids[0]))
    tokens = np.int32([list(b"a"), list(b"h")])
    past = {f"past_{kind}_0": read[f"new_{kind}_0"].repeat(2, 0) for kind in ("keys", "values")}
    positions = {"positions": np.full_like(tokens, ids.size), "past_positions": positions["positions"].repeat(2, 0)}
    decoded = interpreter.get_signature_runner("decode")(ids=tokens, **positions, **past)
    assert_predicts(decoded["hidden"], np.stack([reference_logits(source, [*ids[0], *each])[-1] for each in tokens]))


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param("distilgpt2", marks=pytest.mark.variant), "smollm2"])
def test_real_models_keep_their_perplexity_despite_their_outliers(name, request):
    source = request.getfixturevalue(name)
    text = (
        "The harbour was quiet that morning, and the boats lay still on the water. Nobody had seen the old man leave. "
    )
    text += "His daughter asked at the inn, at the church and at the market, where a boy said that he had gone north."
    ids = source.tokenizer.encode(text)
    exact, rounded = (Engine(source, in_litert=each).score([(None, ids)])[0] / len(ids) for each in (False, True))
    assert rounded == pytest.approx(exact, abs=0.02)
