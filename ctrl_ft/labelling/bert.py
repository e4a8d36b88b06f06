"""Convert the weights of a BERT or a RoBERTa to an ONNX graph with 8-bit matrices.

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
_INPUT = "input_ids"
_INT8_LEVELS = 127
_KERNEL_LEVELS = 63  # A CPU without VNNI adds pairs of products in 16 bits, which 127 would overflow.


def _rounded(matrix: np.ndarray, levels: int) -> tuple[np.ndarray, np.ndarray]:
    """Round a matrix to int8, and return it with the scale of each row."""
    scales = np.maximum(np.abs(matrix).max(axis=1), 1e-12) / levels
    return np.round(matrix / scales[:, None]).astype(np.int8), scales


class _Graph:
    """Collects the nodes and constants of a BERT. Each method adds a layer, and returns the name of its output."""

    def __init__(self, config: Mapping[str, Any], weights: Shards, multiplies_in_int8: bool) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._config = config
        self._weights = weights
        self._multiplies_in_int8 = multiplies_in_int8
        self._stored_names = {name.removeprefix(f"{config['model_type']}."): name for name in weights.names}

    def _weight(self, name: str) -> np.ndarray:
        return self._weights[self._stored_names[name]].astype(np.float32, copy=False)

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
        bias = self._weight(f"{name}.bias")
        if self._multiplies_in_int8:
            kernel, scales = _rounded(self._weight(f"{name}.weight"), _KERNEL_LEVELS)
            no_zero_point = ""
            return self._node("DynamicQuantizeMatMul", x, kernel.T, scales, no_zero_point, bias, domain=_CONTRIB)
        kernel, scales = _rounded(self._weight(f"{name}.weight"), _INT8_LEVELS)
        restored = self._node("Mul", self._node("Cast", kernel.T, to=TensorProto.FLOAT), scales)  # Once, at loading.
        return self._node("Add", self._node("MatMul", x, restored), bias)

    def _add_and_norm(self, x: str, residual: str, name: str) -> str:
        scale = self._weight(f"{name}.LayerNorm.weight")
        bias = self._weight(f"{name}.LayerNorm.bias")
        total = self._node("Add", x, residual)
        return self._node("LayerNormalization", total, scale, bias, epsilon=self._config["layer_norm_eps"])

    def _embeddings(self, ids: str) -> str:
        table, scales = _rounded(self._weight("embeddings.word_embeddings.weight"), _INT8_LEVELS)
        levels = self._node("Cast", self._node("Gather", table, ids), to=TensorProto.FLOAT)
        words = self._node("Mul", levels, self._node("Gather", scales[:, None], ids))
        first_segment = self._weight("embeddings.token_type_embeddings.weight")[0]
        positions = self._weight("embeddings.position_embeddings.weight") + first_segment
        if self._config["model_type"] == "roberta":  # It counts positions from after its padding token's id.
            positions = positions[self._config["pad_token_id"] + 1 :]
        length = self._node("Shape", ids, start=1)
        used_positions = self._node("Slice", positions, np.array([0], np.int64), length)
        return self._add_and_norm(words, used_positions, "embeddings")

    def _block(self, x: str, name: str) -> str:
        projections = [self._linear(x, f"{name}.attention.self.{part}") for part in ("query", "key", "value")]
        heads = self._config["num_attention_heads"]
        attended = self._node("MultiHeadAttention", *projections, num_heads=heads, domain=_CONTRIB)
        x = self._add_and_norm(self._linear(attended, f"{name}.attention.output.dense"), x, f"{name}.attention.output")
        hidden = self._node("Gelu", self._linear(x, f"{name}.intermediate.dense"))
        return self._add_and_norm(self._linear(hidden, f"{name}.output.dense"), x, f"{name}.output")

    def states(self) -> str:
        """Add the whole transformer, up to its final states."""
        x = self._embeddings(_INPUT)
        for index in range(self._config["num_hidden_layers"]):
            x = self._block(x, f"encoder.layer.{index}")
        return x

    def probability(self, states: str, label: int) -> str:
        """Add RoBERTa's classifier, up to the probability of one label."""
        first_state = self._node("Gather", states, np.array(0, np.int64), axis=1)
        hidden = self._node("Tanh", self._linear(first_state, "classifier.dense"))
        probabilities = self._node("Softmax", self._linear(hidden, "classifier.out_proj"))
        return self._node("Gather", probabilities, np.array(label, np.int64), axis=1)

    def serialized(self, output: str, shape: list[int | str]) -> bytes:
        """Return the layers so far as an ONNX model, whose input is one text's `[1, length]` ids."""
        ids = helper.make_tensor_value_info(_INPUT, TensorProto.INT64, [1, "length"])
        result = helper.make_tensor_value_info(output, TensorProto.FLOAT, shape)
        model = helper.make_model(
            helper.make_graph(self.nodes, "bert", [ids], [result], self.constants),
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid(domain, version) for domain, version in _OPSETS.items()],
        )
        return bytes(model.SerializeToString())


def is_bert(config: Mapping[str, Any]) -> bool:
    """Whether a Hugging Face config describes a model that `to_onnx` converts."""
    has_absolute_positions = config.get("position_embedding_type", "absolute") == "absolute"
    return config.get("model_type") == "bert" and config.get("hidden_act") == "gelu" and has_absolute_positions


def to_onnx(config: Mapping[str, Any], weights: Shards) -> bytes:
    """Return an ONNX model that maps one text's `[1, length]` ids to its `[1, length, width]` final states."""
    graph = _Graph(config, weights, multiplies_in_int8=True)
    return graph.serialized(graph.states(), [1, "length", config["hidden_size"]])


def classifier_to_onnx(config: Mapping[str, Any], weights: Shards, label: str) -> bytes:
    """Return an ONNX model of a RoBERTa classifier, which maps one text's ids to the `[1]` probability of a label."""
    graph = _Graph(config, weights, multiplies_in_int8=False)  # RoBERTa's activations have outliers.
    return graph.serialized(graph.probability(graph.states(), config["label2id"][label]), [1])
