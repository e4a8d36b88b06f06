import re

import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft.model.products import outer_sum
from ctrl_ft.runtime import machine


@pytest.mark.skipif("bfloat16" not in machine.cpu_precisions(), reason="needs a CPU with bfloat16")
def test_the_gradient_of_a_matrix_is_multiplied_in_bfloat16():
    rng = np.random.default_rng(0)
    left, right = (tf.constant(rng.integers(-1, 2, (256, columns)), tf.bfloat16) for columns in (384, 128))
    program = outer_sum.experimental_get_compiler_ir(left, right)("optimized_hlo")
    assert re.findall(r"= (\w+)\S+ dot\(", program) == ["bf16"]
    expected = left.numpy().astype(float).T @ right.numpy().astype(float)
    assert (outer_sum(left, right).numpy() == expected).all()
