import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft.model import noise
from ctrl_ft.model.layers import Setup
from ctrl_ft.model.transformer import Transformer
from tests.support import log_softmax, random_model, reference_logits

IDS = [256, 259, 260, 5, 77, 200, 3, 3, 41]


def logits(source, ids, positions=None, **setup):
    model = Transformer(source.architecture, Setup(source.weights, **setup))
    return model.embedding.logits(model(tf.constant([ids]), positions and tf.constant([positions]))[0][0]).numpy()


@pytest.mark.parametrize("family", ["gpt2", "ctrl"])
@pytest.mark.parametrize(
    ("setup", "tolerance"),
    [
        ({}, 1e-5),
        ({"precision": "float16"}, 5e-3),
        ({"precision": "bfloat16"}, 4e-2),
        ({"precision": "bfloat16", "method": "full"}, 4e-2),
        ({"int8": True}, 4e-2),
        ({"int8": True, "precision": "float16"}, 4e-2),
        ({"method": "lora", "lora_rank": 2}, 5e-3),
    ],
)
def test_logits_match_a_plain_implementation(family, setup, tolerance):
    source = random_model(family)
    expected = reference_logits(source, IDS)
    assert np.abs(logits(source, IDS, **setup) - expected).max() < tolerance * np.abs(expected).max()


def test_packed_documents_do_not_see_each_other():
    source = random_model()
    packed = logits(source, IDS, positions=[0, 1, 2, 3, 0, 1, 2, 3, 4])
    np.testing.assert_allclose(packed[4:], reference_logits(source, IDS[4:]), atol=1e-4)


@pytest.mark.parametrize("method", [None, "full"])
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
