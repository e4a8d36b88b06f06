import numpy as np
import pytest

from ctrl_ft.inference.engine import Engine
from ctrl_ft.labelling.middle_layer import first_half
from ctrl_ft.weights.opening import open_model
from tests import families
from tests.support import built

VARIANT = pytest.mark.variant


@pytest.mark.parametrize("name", ["gemma4", *(pytest.param(name, marks=VARIANT) for name in families.CONFIGS)])
def test_it_is_the_mean_of_the_whole_model_s_states_after_half_its_blocks(name, tmp_path):
    model = open_model(str(families.write_stored(tmp_path, name)))
    texts = [list(range(60, 70)), list(range(80, 83))]
    whole = built(model)
    half = len(first_half(model).architecture.blocks)
    assert 0 < half < len(whole.blocks)
    for block in whole.blocks[half:]:
        block.call = lambda streams, *_, **__: [streams[0]]
    expected = [whole.hidden(np.array([[model.opening, *ids]], np.int32))[0, 1:].numpy().mean(0) for ids in texts]
    np.testing.assert_allclose(Engine(first_half(model)).mean_states(texts), expected, atol=1e-4)
