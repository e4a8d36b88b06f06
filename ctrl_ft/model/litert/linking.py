"""Put a LiteRT model together from converted parts and their weights.

LiteRT's converter takes half a minute over a small model, and several times its memory. So it is given one block
without its weights, which takes a moment, and the result is repeated here with the weights of each.
"""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema

from ctrl_ft.messages.streams import native_stderr_silenced
from ctrl_ft.runtime.graphs import traced

_ALIGNMENT = 64
_ABSENT = -1  # As an operator's input.


class Weight(NamedTuple):
    values: np.ndarray
    scale: np.ndarray | None = None  # For each row of an int8 matrix that takes the place of a float32 one.


def convert(function: Callable[[Mapping[str, tf.Tensor]], Sequence[tf.Tensor]], specs: Iterable[tf.TensorSpec]) -> Any:
    """A part, as LiteRT's schema describes it. `function` takes its inputs by the names of their specs."""
    graph = traced(function, input_signature=[{spec.name: spec for spec in specs}]).get_concrete_function()
    with native_stderr_silenced():
        return schema.ModelT.InitFromPackedBuf(tf.lite.TFLiteConverter.from_concrete_functions([graph]).convert())


class Linker:
    """One file with several signatures, which share their weights."""

    def __init__(self) -> None:
        self.model = schema.ModelT(version=3, operatorCodes=[], subgraphs=[], signatureDefs=[])
        self.model.buffers = [schema.BufferT()]
        self._arrays: dict[int, tuple[int, np.ndarray]] = {}  # By identity: the number of its buffer, and the array.

    def buffer_of(self, array: np.ndarray) -> int:
        if id(array) not in self._arrays:
            self._arrays[id(array)] = len(self.model.buffers), array
            self.model.buffers.append(schema.BufferT(size=array.nbytes))
        return self._arrays[id(array)][0]

    def opcode_of(self, code: Any) -> int:
        known = [vars(each) for each in self.model.operatorCodes]
        if vars(code) not in known:
            self.model.operatorCodes.append(code)
        return [*known, vars(code)].index(vars(code))

    def file(self) -> bytes:
        """The weights follow the flatbuffer, which itself can hold only 2 GB."""
        tensors = [tensor for graph in self.model.subgraphs for tensor in graph.tensors]
        scales = sum(12 * len(t.quantization.scale) for t in tensors if t.quantization is not None)
        end = start = 4096 + 512 * len(tensors) + scales  # Ample for the flatbuffer.
        parts: list[Any] = []
        for number, array in self._arrays.values():
            parts += [bytes(-end % _ALIGNMENT), np.ascontiguousarray(array).data]
            self.model.buffers[number].offset = end + len(parts[-2])
            end += len(parts[-2]) + array.nbytes
        builder = flatbuffers.Builder(start)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return b"".join([builder.Output(), bytes(start - len(builder.Output())), *parts])


class Signature:
    """Parts are chained by the names of their values. A name that no part has made is an input."""

    def __init__(self, linker: Linker, name: str) -> None:
        self._linker, self._name = linker, name.encode()
        self._graph = schema.SubGraphT(tensors=[], operators=[], name=self._name)
        self._values, self._inputs = dict[str, int](), dict[str, int]()
        self._constants: dict[int, int] = {}
        self._results: dict[tuple[int, ...], list[int]] = {}

    def _added(self, like: Any, **changes: Any) -> int:
        tensor = copy.copy(like)
        vars(tensor).update({"buffer": 0, "name": None, "quantization": None} | changes)
        self._graph.tensors.append(tensor)
        return len(self._graph.tensors) - 1

    def _bound(self, tensor: Any, given: str | Weight) -> int:
        if isinstance(given, str):
            if given not in self._values:
                self._values[given] = self._inputs[given] = self._added(tensor, name=given.encode())
            return self._values[given]
        if given.scale is None:
            return self._added(tensor, buffer=self._linker.buffer_of(given.values))
        scales = schema.QuantizationParametersT(scale=given.scale, zeroPoint=np.zeros(len(given.scale), np.int64))
        buffer = self._linker.buffer_of(given.values)
        return self._added(tensor, buffer=buffer, type=schema.TensorType.INT8, quantization=scales)

    def call(self, part: Any, given: Mapping[str, str | Weight], results: Sequence[str]) -> None:
        """An input that is not `given` is the value of its own name."""
        (graph,), places = part.subgraphs, {_ABSENT: _ABSENT}
        for index in graph.inputs:
            name = graph.tensors[index].name.decode()
            places[index] = self._bound(graph.tensors[index], given.get(name, name))
        for index, tensor in enumerate(graph.tensors):
            if (data := part.buffers[tensor.buffer].data) is not None and len(data):
                if id(tensor) not in self._constants:
                    self._constants[id(tensor)] = self._bound(tensor, Weight(data))
                places[index] = self._constants[id(tensor)]
        for operator in graph.operators:
            inputs = [places[index] for index in operator.inputs]
            if (key := (id(operator), *inputs)) not in self._results:  # So all blocks share a mask and their angles.
                self._results[key] = [self._added(graph.tensors[index]) for index in operator.outputs]
                linked, opcode = copy.copy(operator), self._linker.opcode_of(part.operatorCodes[operator.opcodeIndex])
                linked.inputs, linked.outputs, linked.opcodeIndex = inputs, self._results[key], opcode
                self._graph.operators.append(linked)
            places |= zip(operator.outputs, self._results[key], strict=True)
        self._values |= zip(results, (places[index] for index in graph.outputs), strict=True)

    def finish(self, results: Sequence[str]) -> None:
        model, outputs = self._linker.model, {name: self._values[name] for name in results}
        self._graph.inputs, self._graph.outputs = list(self._inputs.values()), list(outputs.values())
        ends = ([schema.TensorMapT(name, at) for name, at in side.items()] for side in (self._inputs, outputs))
        model.signatureDefs.append(schema.SignatureDefT(*ends, self._name, len(model.subgraphs)))
        model.subgraphs.append(self._graph)
