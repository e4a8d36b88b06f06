import json

import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft.model import noise
from ctrl_ft.model.transformer import Transformer
from tests.support import OTHER_TRAITS, built, log_softmax, logits_of, random_model, reference_logits

IDS = [256, 259, 260, 5, 77, 200, 3, 3, 41]


def logits(source, ids, positions=None, **setup):
    return logits_of(built(source, **setup), ids, positions)


@pytest.mark.parametrize(
    "traits", [{"family": "gpt2"}, {"family": "ctrl"}, OTHER_TRAITS], ids=["gpt2", "ctrl", "other"]
)
@pytest.mark.parametrize(
    ("setup", "tolerance"),
    [
        ({}, 1e-5),
        ({"precision": "float16"}, 5e-3),
        ({"precision": "bfloat16"}, 4e-2),
        ({"precision": "bfloat16", "method": "full"}, 4e-2),
        ({"int8": True}, 4e-2),
        ({"int8": True, "precision": "float16"}, 4e-2),
        ({"method": "lora"}, 5e-3),
    ],
)
def test_logits_match_a_plain_implementation(traits, setup, tolerance):
    source = random_model(**traits)
    expected = reference_logits(source, IDS)
    assert np.abs(logits(source, IDS, **setup) - expected).max() < tolerance * np.abs(expected).max()


def test_a_model_is_made_from_its_config_alone_and_holds_nothing_until_it_is_loaded():
    source = random_model(**OTHER_TRAITS)
    model = Transformer.from_config(json.loads(json.dumps(built(source).get_config())))
    assert (model.architecture, model.weights) == (source.architecture, [])
    model.load(source.weights)
    assert {weight.name: tuple(weight.shape) for weight in model.trainable_weights} == source.architecture.shapes()


@pytest.mark.parametrize(
    ("setup", "dtype"),
    [({"int8": True}, "int8"), ({"method": "lora"}, "float16"), ({"method": "lora", "int8": True}, "int8")],
)
def test_a_replaced_or_wrapped_layer_holds_its_kernel_once(setup, dtype):
    model = built(random_model(layers=1), **setup)
    assert [weight.dtype for weight in model.weights if weight.name.endswith("kernel")] == [dtype] * 4


def test_packed_documents_do_not_see_each_other():
    source = random_model()
    packed = logits(source, IDS, positions=[0, 1, 2, 3, 0, 1, 2, 3, 4])
    np.testing.assert_allclose(packed[4:], reference_logits(source, IDS[4:]), atol=1e-4)


@pytest.mark.parametrize("method", [None, "full"])
@pytest.mark.slow
def test_bfloat16_keeps_gpt2s_probabilities_although_its_logits_are_large(distilgpt2, method):
    ids = distilgpt2.tokenizer.encode(
        "It is a truth universally acknowledged, that a single man in possession"
    ).tolist()
    exact = log_softmax(logits(distilgpt2, ids))
    half = log_softmax(logits(distilgpt2, ids, precision="bfloat16", method=method))
    assert (np.exp(exact) * (exact - half)).sum(1).mean() < 2e-3


def test_dropout_keeps_the_mean_and_depends_on_a_rows_own_seed_alone():
    ones = tf.ones([3, 100, 100])
    dropped = noise.dropout(ones, 0.25, tf.constant([1, 2, 1], tf.uint32), site=0).numpy()
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.02)
    assert (dropped[0] == dropped[2]).all()
    assert abs(np.corrcoef(dropped[0].ravel(), dropped[1].ravel())[0, 1]) < 0.04
