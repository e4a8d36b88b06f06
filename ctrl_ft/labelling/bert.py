"""Convert a BERT encoder's weights to an ONNX graph with 8-bit matrices.

Most sentence encoders are BERTs, and many are published only as safetensors.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ctrl_ft.weights.shards import Shards

_CONTRIB = "com.microsoft"  # The domain of ONNX Runtime's fused operators.
_OPSETS = {"": 20, _CONTRIB: 1}
_IR_VERSION = 9
_EMBEDDING_LEVELS = 127
_KERNEL_LEVELS = 63  # A CPU without VNNI adds pairs of products in 16 bits, which 127 would overflow.


def _rounded(matrix: np.ndarray, levels: int) -> tuple[np.ndarray, np.ndarray]:
    """Round a matrix to int8, and return it with the scale of each row."""
    scales = np.maximum(np.abs(matrix).max(axis=1), 1e-12) / levels
    return np.round(matrix / scales[:, None]).astype(np.int8), scales


class _Graph:
    """Collects the nodes and constants of a BERT. Each method adds a layer, and returns the name of its output."""

    def __init__(self, config: Mapping[str, Any], weights: Shards) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._config = config
        self._weights = weights
        self._prefix = "bert." if any(name.startswith("bert.") for name in weights.names) else ""

    def _weight(self, name: str) -> np.ndarray:
        return self._weights[self._prefix + name].astype(np.float32, copy=False)

    def _name_of(self, value: str | np.ndarray) -> str:
        if isinstance(value, str):
            return value
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(value, name))
        return name

    def _node(self, operator: str, *inputs: str | np.ndarray, **attributes: Any) -> str:
        output = f"value_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, list(map(self._name_of, inputs)), [output], **attributes))
        return output

    def _linear(self, x: str, name: str) -> str:
        kernel, scales = _rounded(self._weight(f"{name}.weight"), _KERNEL_LEVELS)
        no_zero_point = ""
        bias = self._weight(f"{name}.bias")
        return self._node("DynamicQuantizeMatMul", x, kernel.T, scales, no_zero_point, bias, domain=_CONTRIB)

    def _add_and_norm(self, x: str, residual: str, name: str) -> str:
        scale = self._weight(f"{name}.LayerNorm.weight")
        bias = self._weight(f"{name}.LayerNorm.bias")
        total = self._node("Add", x, residual)
        return self._node("LayerNormalization", total, scale, bias, epsilon=self._config["layer_norm_eps"])

    def embeddings(self, ids: str) -> str:
        table, scales = _rounded(self._weight("embeddings.word_embeddings.weight"), _EMBEDDING_LEVELS)
        levels = self._node("Cast", self._node("Gather", table, ids), to=TensorProto.FLOAT)
        words = self._node("Mul", levels, self._node("Gather", scales[:, None], ids))
        first_segment = self._weight("embeddings.token_type_embeddings.weight")[0]
        positions = self._weight("embeddings.position_embeddings.weight") + first_segment
        length = self._node("Shape", ids, start=1)
        used_positions = self._node("Slice", positions, np.array([0], np.int64), length)
        return self._add_and_norm(words, used_positions, "embeddings")

    def block(self, x: str, name: str) -> str:
        projections = [self._linear(x, f"{name}.attention.self.{part}") for part in ("query", "key", "value")]
        heads = self._config["num_attention_heads"]
        attended = self._node("MultiHeadAttention", *projections, num_heads=heads, domain=_CONTRIB)
        x = self._add_and_norm(self._linear(attended, f"{name}.attention.output.dense"), x, f"{name}.attention.output")
        hidden = self._node("Gelu", self._linear(x, f"{name}.intermediate.dense"))
        return self._add_and_norm(self._linear(hidden, f"{name}.output.dense"), x, f"{name}.output")


def is_bert(config: Mapping[str, Any]) -> bool:
    """Whether a Hugging Face config describes a model that `to_onnx` converts."""
    has_absolute_positions = config.get("position_embedding_type", "absolute") == "absolute"
    return config.get("model_type") == "bert" and config.get("hidden_act") == "gelu" and has_absolute_positions


def to_onnx(config: Mapping[str, Any], weights: Shards) -> bytes:
    """Return an ONNX model that maps one text's `[1, length]` ids to its `[1, length, width]` final states."""
    graph = _Graph(config, weights)
    x = graph.embeddings("input_ids")
    for index in range(config["num_hidden_layers"]):
        x = graph.block(x, f"encoder.layer.{index}")
    ids = helper.make_tensor_value_info("input_ids", TensorProto.INT64, [1, "length"])
    states = helper.make_tensor_value_info(x, TensorProto.FLOAT, [1, "length", config["hidden_size"]])
    model = helper.make_model(
        helper.make_graph(graph.nodes, "bert", [ids], [states], graph.constants),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()],
    )
    return bytes(model.SerializeToString())
