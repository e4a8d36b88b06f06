"""A small transformer that ONNX Runtime runs, on one text at a time."""

import concurrent.futures
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrl_ft.runtime import machine
from ctrl_ft.tokenizers.huggingface import encode_and_decode

_MOST_CHARACTERS = 8064  # More than any model here reads of a text, so the rest need not be tokenized.
_ONLY_FATAL_ERRORS = 4  # As ONNX Runtime's level of logging.

Ids = Sequence[int]


@dataclass(frozen=True)
class OnnxModel:
    """A graph with its tokenizer.

    Each text runs alone. Activations are rounded over a whole batch, so a result would depend on its neighbours.
    """

    name: str
    graph: bytes  # An ONNX model.
    tokenizer: bytes  # The content of a tokenizer.json.

    @functools.cached_property
    def _session(self) -> Any:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Each of our threads takes whole texts, which is faster.
        options.log_severity_level = _ONLY_FATAL_ERRORS
        return onnxruntime.InferenceSession(self.graph, options, providers=["CPUExecutionProvider"])

    @functools.cached_property
    def _input_names(self) -> list[str]:
        return [each.name for each in self._session.get_inputs()]

    @functools.cached_property
    def _encode(self) -> Callable[..., Any]:
        encode, _ = encode_and_decode(json.loads(self.tokenizer))
        return encode

    def _ids(self, text: str) -> list[int]:
        """The token ids of a text, between the two special tokens that frame it."""
        valid = text[:_MOST_CHARACTERS].encode(errors="replace").decode()
        return list(self._encode(valid, add_special_tokens=True).ids)

    def _run(self, ids: Ids) -> np.ndarray:
        """The graph's first output for one row of tokens."""
        row = np.array([ids], np.int64)
        inputs = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": np.zeros_like(row)}
        output: np.ndarray = self._session.run(None, {name: inputs[name] for name in self._input_names})[0][0]
        return output

    def _on_all_cores(self, function: Callable[[Ids], np.ndarray], rows: Sequence[Ids]) -> np.ndarray:
        """Apply a function to each row of tokens, and stack the results."""
        threads = min(machine.usable_cores(), len(rows))
        by_length = np.argsort(list(map(len, rows)))
        shares = [by_length[thread::threads] for thread in range(threads)]
        self._input_names  # noqa: B018  (opens the session before the threads need it)
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            results = pool.map(lambda share: [function(rows[index]) for index in share], shares)
            return np.concatenate(list(results))[np.argsort(np.concatenate(shares))]
