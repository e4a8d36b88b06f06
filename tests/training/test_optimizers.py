import keras
import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft.training.update_rules import RULES

PEERS = {
    "adamw": lambda: keras.optimizers.Adam(1.0, epsilon=1e-8),
    "adagrad": lambda: keras.optimizers.Adagrad(1.0, epsilon=0.0),
    # Keras scales the step by max(epsilon_2, the weight's size), which this makes a constant.
    "adafactor": lambda: keras.optimizers.Adafactor(1e-3, epsilon_2=1e3, relative_step=False),
}


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("shape", [(5,), (4, 6)])
def test_updates_match_keras(name, shape):
    optimizer, peer, rng = RULES[name], PEERS[name](), np.random.default_rng(0)
    ours, theirs = np.zeros(shape), keras.Variable(np.zeros(shape, np.float32))
    state = [tf.fill(*slot) for slot in optimizer.initial_state(shape)]
    for count in range(1, 6):
        gradient = tf.constant(rng.normal(size=shape) * count, tf.float32)
        state = optimizer.next_state(gradient, state, tf.constant(float(count)))
        ours -= optimizer.direction(gradient, state, tf.constant(float(count))).numpy()
        peer.apply([gradient], [theirs])
    np.testing.assert_allclose(ours, theirs.numpy(), atol=1e-3)
