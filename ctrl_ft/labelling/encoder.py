"""A sentence encoder, run by ONNX Runtime. It knows what a text is about."""

import concurrent.futures
import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ctrl_ft.runtime import machine
from ctrl_ft.tokenizers.huggingface import encode_and_decode

_WINDOW = 126  # Tokens between the two that frame a text. Sentence encoders are trained on little more.
_MOST_WINDOWS = 4
_MOST_CHARACTERS = 16 * _WINDOW * _MOST_WINDOWS  # More than those windows hold, so the rest need not be tokenized.
_MOST_UNKNOWN = 0.2  # The share of unknown tokens above which the encoder cannot read a language.
_ONLY_FATAL_ERRORS = 4  # As ONNX Runtime's level of logging.


@dataclass(frozen=True)
class Encoder:
    """The view of a text that a sentence encoder gives: the mean of its final states, at unit length."""

    kind: ClassVar[str] = "encoder"
    is_standardized: ClassVar[bool] = False
    novelty_slack: ClassVar[float] = 1.0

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

    def _states(self, ids: Sequence[int]) -> np.ndarray:
        """The `[tokens, width]` final states of one window."""
        row = np.array([ids], np.int64)
        inputs = {"input_ids": row, "attention_mask": np.ones_like(row), "token_type_ids": np.zeros_like(row)}
        states: np.ndarray = self._session.run(None, {name: inputs[name] for name in self._input_names})[0][0]
        return states

    def _embed_each(self, texts: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """The summed states of each text.

        Each runs alone. Activations are rounded over a whole batch, so a text's label would depend on its neighbours.
        """
        sums = []
        for first, *tokens, last in texts:
            starts = range(0, max(1, len(tokens)), _WINDOW)[:_MOST_WINDOWS]
            windows = [[first, *tokens[start : start + _WINDOW], last] for start in starts]
            sums.append(np.concatenate(list(map(self._states, windows))).sum(axis=0))
        return sums

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return the `[texts, width]` embeddings."""
        ids = list(map(self._ids, texts))
        threads = min(machine.usable_cores(), len(ids))
        by_length = np.argsort(list(map(len, ids)))
        shares = [by_length[thread::threads] for thread in range(threads)]
        self._input_names  # noqa: B018  (opens the session before the threads need it)
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            results = pool.map(self._embed_each, [[ids[index] for index in share] for share in shares])
            sums = np.concatenate(list(results))[np.argsort(np.concatenate(shares))]
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))

    def can_read(self, texts: Sequence[str]) -> bool:
        """Whether the encoder's vocabulary covers the script that these texts are in."""
        model = json.loads(self.tokenizer)["model"]
        unknown = model["vocab"].get(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        tokens = [token for text in texts for token in self._ids(text)[1:-1]]
        return tokens.count(unknown) <= _MOST_UNKNOWN * len(tokens)
