import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft.model.setup import Setup
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.settings.quantization import Quantization
from tests.support import OTHER_TRAITS, logits_of, random_model, reference_logits


@pytest.mark.parametrize("traits", [{"family": "ctrl"}, OTHER_TRAITS], ids=["ctrl", "other"])
def test_four_bits_lie_near_each_weight_and_the_model_computes_with_just_those(traits):
    source = random_model(**traits)
    model, rounded = Transformer(source.architecture, Setup(quantization=Quantization.INT4)), dict(source.weights)
    model.trainable = False
    model.load(source.weights, compact=True)
    for block in model.blocks:
        for linear in (block.mixer.qkv, block.mixer.out, block.mlp.up, block.mlp.down):
            name, (outputs, inputs) = f"{linear.name}.kernel", linear.shape
            rounded[name] = linear.multiply(tf.eye(inputs)).numpy().T
            assert np.std(rounded[name] - source.weights[name]) < 0.08 * np.std(source.weights[name])
            assert (linear.kernel.dtype, linear.kernel.shape) == ("int8", (outputs, 16 * -(-inputs // 32)))
    for table in (model.embedding, model.softmax):
        rounded[table.name] = table(tf.range(257)).numpy()
        assert (table.matrix.dtype, np.abs(rounded[table.name] - source.weights[table.name]).max() < 0.005) == (
            "int8",
            True,
        )
    ids, as_rounded = [258, *b"a whale"], dataclasses.replace(source, open_weights=lambda: rounded.__getitem__)
    np.testing.assert_allclose(logits_of(model, ids), reference_logits(as_rounded, ids), atol=1e-4)
