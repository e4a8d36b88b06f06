import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft.inference import sampling

DRAWS = 6000


def draw(probabilities, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    logits = tf.constant(np.tile(np.log(probabilities) - 50, (DRAWS, 1)), tf.float32)
    values = (
        np.resize(np.array(value, dtype), DRAWS)
        for value, dtype in zip((temperature, top_k, top_p, min_p, 1), "fifff", strict=True)
    )
    return sampling.sample(logits, sampling.SamplingParams(*values, tf.cast(tf.range(DRAWS), tf.uint32)), 0).numpy()


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),
        ({"min_p": 0.4}, [0, 4, 2, 3]),
        ({"min_p": 0.4, "temperature": 0.5}, [0, 16, 0, 9]),
        ({"min_p": 0.6, "top_k": 3}, [0, 4, 0, 3]),
        ({"min_p": 0.4, "top_p": 0.75}, [0, 4, 2, 3]),  # Min-p first would leave top-p only two.
        ({"min_p": 1}, [0, 1, 0, 0]),
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(params, weights):
    shares, expected = (
        np.bincount(draw([0.1, 0.4, 0.2, 0.3], **params), minlength=4) / DRAWS,
        np.array(weights) / sum(weights),
    )
    np.testing.assert_allclose(shares, expected, atol=0.02)
    assert not shares[expected == 0].any()


def test_top_p_reaches_past_the_shortlist_when_it_has_to():
    probabilities = np.linspace(1.01, 1, 1000)
    assert 590 < draw(probabilities / probabilities.sum(), top_p=0.6).max() <= 600


def test_a_rows_draw_does_not_depend_on_its_neighbours_settings():
    probabilities = np.random.default_rng(0).dirichlet(np.ones(400))
    mixed = draw(probabilities, top_k=[0, 5, 0], top_p=[1, 1, 0.3])
    for row, params in enumerate([{}, {"top_k": 5}, {"top_p": 0.3}]):
        assert (mixed[row::3] == draw(probabilities, **params)[row::3]).all()


def test_the_penalty_lowers_positive_and_negative_logits_once_each():
    logits = sampling.penalize(tf.constant([[4.0, -4, 1, -1]]), tf.constant([[0, 1, 1, -1]]), tf.constant([2.0]))
    assert logits.numpy().tolist() == [[2, -8, 1, -1]]
