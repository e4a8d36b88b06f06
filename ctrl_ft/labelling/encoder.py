"""A sentence encoder, run by ONNX Runtime. It knows what a text is about."""

import json
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from ctrl_ft.labelling.onnx_model import Ids, OnnxModel

_WINDOW = 126  # Tokens between the two that frame a text. Sentence encoders are trained on little more.
_MOST_WINDOWS = 4
_MOST_UNKNOWN = 0.2  # The share of unknown tokens above which the encoder cannot read a language.


class Encoder(OnnxModel):
    """The view of a text that a sentence encoder gives: the mean of its final states, at unit length."""

    kind: ClassVar[str] = "encoder"
    is_standardized: ClassVar[bool] = False
    novelty_slack: ClassVar[float] = 1.0

    def _summed_states(self, ids: Ids) -> np.ndarray:
        first, *tokens, last = ids
        starts = range(0, max(1, len(tokens)), _WINDOW)[:_MOST_WINDOWS]
        windows = [[first, *tokens[start : start + _WINDOW], last] for start in starts]
        return np.asarray(np.concatenate(list(map(self._run, windows))).sum(axis=0))

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return the `[texts, width]` embeddings."""
        sums = self._on_all_cores(self._summed_states, list(map(self._ids, texts)))
        return np.asarray(sums / np.linalg.norm(sums, axis=1, keepdims=True))

    def can_read(self, texts: Sequence[str]) -> bool:
        """Whether the encoder's vocabulary covers the script that these texts are in."""
        model = json.loads(self.tokenizer)["model"]
        unknown = model["vocab"].get(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        tokens = [token for text in texts for token in self._ids(text)[1:-1]]
        return tokens.count(unknown) <= _MOST_UNKNOWN * len(tokens)
