import shutil

import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft import api
from ctrl_ft.training import in_place
from ctrl_ft.training.update_rules import RULES
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.opening import open_model
from tests.support import TINY, contents, last_checkpoint, metrics


def test_updates_far_under_one_step_of_bfloat16_add_up():
    shape, optimizer = (100, 100), RULES["adamw"]
    weight, state = tf.Variable(tf.ones(shape, tf.bfloat16)), [tf.Variable(tf.zeros(shape)) for _ in range(2)]
    for count in range(1, 201):  # Each moves it up by a 78th of the step from 1 to the next number.
        scalars = in_place.UpdateScalars(tf.constant(True), tf.constant(1.0), tf.constant(float(count)))
        rule = optimizer, scalars, tf.constant(1e-4), 0.0, tf.constant(7, tf.uint32)
        in_place.update(weight, -tf.ones(shape), state, in_place.Band(tf.constant(0), shape, None), *rule)
    moved = weight.numpy().astype(np.float64) - 1
    assert moved.mean() == pytest.approx(200 * 1e-4, rel=0.02)
    assert moved.std() == pytest.approx((200 * 1e-4 * 2**-7) ** 0.5, rel=0.05)  # As if each draw were independent.


@pytest.mark.slow
def test_a_run_learns_as_in_float32_and_resumes_bit_for_bit_on_two_replicas(table, tmp_path):
    options = TINY | {"input": table, "family": "gpt2", "steps": 12, "checkpoint_every": 6, "validate_every": 12}
    options |= {"strategy": "mirrored", "cpu_replicas": 2}
    run, plain = (api.train(**options, half_weights=half, output=tmp_path / str(half)) for half in (True, False))
    assert metrics(run) == pytest.approx(metrics(plain), abs=0.01)
    assert checkpoint.tensors(last_checkpoint(run), "weights")["blocks.0.up.kernel"].dtype == ml_dtypes.bfloat16
    ours, theirs = (open_model(str(own)).weights["embedding"] for own in (run, plain))
    assert np.abs(ours - theirs).mean() < 3e-4 < np.abs(theirs.mean(axis=0)).mean()

    losses, model = metrics(run), contents(run / "model")
    shutil.rmtree(run / "model")
    shutil.rmtree(last_checkpoint(run))
    api.train(**options, output=run)
    assert (metrics(run), contents(run / "model")) == (losses, model)
