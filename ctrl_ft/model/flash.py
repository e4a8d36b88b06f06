"""cuDNN's flash attention, as a kernel for training under XLA on Ampere and later cards, in half precision.

XLA does not find attention in a graph by itself, and Keras offers no way in, so cuDNN is called through the custom
calls that XLA keeps for the purpose. They are no public interface, which is why `failure` checks them before a run.
"""

import json
from collections.abc import Callable, Sequence

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.kernels import Kernel, Mask, plain
from ctrl_ft.runtime.graphs import compiled

_TOLERANCE = 0.03  # Ten times what bfloat16's rounding accounts for.
_LONGEST_CHECK = 512  # The plain kernel needs memory for the square of this.
# The axes that each product of a pass sums over, on its left and on its right.
_FORWARD = {"bmm1": (3, 3), "bmm2": (3, 2)}
_BACKWARD = {"bmm1_grad_gemm1": (2, 2), "bmm1_grad_gemm2": (3, 2), "bmm2_grad_gemm1": (2, 2), "bmm2_grad_gemm2": (3, 3)}


def _cudnn(backward: bool, operands: Sequence[tf.Tensor], results: Sequence[tf.TensorSpec]) -> list[tf.Tensor]:
    batch, heads, length, head_width = operands[0].shape
    scores = {
        "element_type": "BF16" if operands[0].dtype == tf.bfloat16 else "F16",
        "dimensions": [batch, heads, length, length],
        "layout": {"minor_to_major": [3, 2, 1, 0]},
        "is_dynamic_dimension": [False] * 4,
    }
    settings = {
        "fmha_scale": head_width**-0.5,
        "mask_type": "CAUSAL",
        "is_flash_attention": True,
        "max_seg_per_batch": 1,
        "intermediate_tensor_shape": scores,
    }
    for name, (left, right) in (_BACKWARD if backward else _FORWARD).items():
        settings[f"{name}_dot_dimension_numbers"] = {
            "lhs_contracting_dimensions": [left],
            "rhs_contracting_dimensions": [right],
            "lhs_batch_dimensions": [0, 1],
            "rhs_batch_dimensions": [0, 1],
        }
    target = "__cudnn$fmhaScaleBiasSoftmax" + ("Backward" if backward else "")
    workspace = tf.TensorSpec([0], tf.uint8)  # XLA gives it its size.
    config = json.dumps({"cudnn_fmha_backend_config": settings})
    return list(xla.custom_call_v2(target, operands, [*results, workspace], config)[:-1])


def attend(queries: tf.Tensor, keys: tf.Tensor, values: tf.Tensor, mask: Mask) -> tf.Tensor:
    """cuDNN is causal by itself, and a bias keeps packed documents apart."""
    bias = tf.cast(tf.where(mask.dense(), 0.0, -3e4), queries.dtype)

    @tf.custom_gradient
    def fused(*qkv: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], list[tf.Tensor]]]:
        specs = [tf.TensorSpec(part.shape, part.dtype) for part in qkv]
        mixed, statistics = _cudnn(False, [*qkv, bias], [specs[0], tf.TensorSpec(queries.shape[:3])])
        return mixed, lambda d_mixed: _cudnn(True, [*qkv, statistics, d_mixed, bias, mixed], specs)

    return fused(queries, keys, values)


def failure(architecture: Architecture, precision: str, length: int, kernel: Kernel = attend) -> str | None:
    """Why `kernel` cannot be used on the current device, if it fails or its results are not the plain kernel's."""
    length = min(length, _LONGEST_CHECK)
    heads = architecture.heads, architecture.kv_heads, architecture.kv_heads, architecture.heads

    @compiled
    def error(positions: tf.Tensor, seen_until: tf.Tensor) -> tf.Tensor:
        *qkv, d_mixed = (
            tf.cast(tf.random.stateless_normal([2, count, length, architecture.head_width], [seed, 0]), precision)
            for seed, count in enumerate(heads)
        )

        def results(kernel: Kernel, dtype: str) -> list[tf.Tensor]:
            queries, keys, values = inputs = [tf.cast(part, dtype) for part in qkv]
            with tf.GradientTape() as tape:
                tape.watch(inputs)
                mixed = kernel(queries, keys, values, Mask(positions, seen_until=seen_until))
            return [tf.cast(x, tf.float32) for x in (mixed, *tape.gradient(mixed, inputs, tf.cast(d_mixed, dtype)))]

        pairs = zip(results(kernel, precision), results(plain, "float32"), strict=True)
        return tf.add_n([tf.norm(found - expected) / tf.norm(expected) for found, expected in pairs]) / 4

    # One row is a single document, and the other is two that share their first token.
    places, middle = tf.range(length), length // 2 + 1
    positions = tf.stack([places, tf.where(places < middle, places, places - middle + 1)])
    seen_until = tf.stack([tf.fill([length], length), tf.where((places > 0) & (places < middle), middle, length)])
    try:
        found = float(error(positions, seen_until))
    except tf.errors.OpError as failure:
        return f"it fails with {type(failure).__name__}"
    return None if found < _TOLERANCE else f"its results are {found:.0%} off"
