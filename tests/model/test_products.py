import re

import numpy as np
import pytest
import tensorflow as tf

from ctrl_ft.model.products import outer_sum, project_converting
from ctrl_ft.runtime import machine
from tests.support import built, random_model


@pytest.mark.skipif("bfloat16" not in machine.cpu_precisions(), reason="needs a CPU with bfloat16")
def test_the_gradient_of_a_matrix_is_multiplied_in_bfloat16():
    rng = np.random.default_rng(0)
    left, right = (tf.constant(rng.integers(-1, 2, (256, columns)), tf.bfloat16) for columns in (384, 128))
    program = outer_sum.experimental_get_compiler_ir(left, right)("optimized_hlo")
    assert re.findall(r"= (\w+)\S+ dot\(", program) == ["bf16"]
    expected = left.numpy().astype(float).T @ right.numpy().astype(float)
    assert (outer_sum(left, right).numpy() == expected).all()


@pytest.mark.parametrize("int8", [False, True])
def test_outside_xla_no_float32_product_has_the_form_that_is_slow_without_onednn(int8):
    model = built(random_model(layers=1), int8=int8)
    write = tf.function(lambda ids: model.softmax.logits(model.hidden(ids)[:, 0]), autograph=False)
    graph = write.get_concrete_function(tf.TensorSpec([None, 1], tf.int32)).graph
    branches = [op._false_graph for op in graph.get_operations() if op.type == "StatelessIf"]
    products = [op for own in (graph, *branches) for op in own.get_operations() if op.type == "MatMul"]
    assert len(products) == 5
    assert not [op for op in products if op.get_attr("transpose_b") and op.inputs[1].shape.is_fully_defined()]


@pytest.mark.parametrize("held", ["int8", "float16"])
def test_a_narrow_matrix_gives_the_same_product_for_few_rows_and_many(held):
    rng, specs = np.random.default_rng(0), [tf.TensorSpec([None, 24]), tf.TensorSpec([7, 24], held)]
    matrix, multiply = rng.integers(-127, 128, (7, 24)), tf.function(project_converting, specs, autograph=False)
    for rows in (1, 8, 9):
        x = rng.integers(-9, 10, (rows, 24))
        assert (multiply(x.astype("float32"), matrix.astype(held)).numpy() == x @ matrix.T).all()
