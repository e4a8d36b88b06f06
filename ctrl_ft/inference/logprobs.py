"""The log-probability of each token, and of its likeliest rivals, under a sample's codes and before any sampling."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ctrl_ft.inference.requests import Logprob
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.runtime.graphs import traced

_CHUNK = 128


class Prefix(NamedTuple):
    ids: list[int]
    weight: float


class Logprobs:
    def __init__(self, model: Transformer) -> None:
        self._model = model
        states, ids = tf.TensorSpec([None, model.architecture.width]), tf.TensorSpec([None], tf.int32)
        self._hidden = traced(lambda ids: model.hidden(ids[None])[0], input_signature=[ids])
        self._ranked = traced(self._rank, input_signature=[states, ids, tf.TensorSpec([], tf.int32)])

    def _rank(self, hidden: tf.Tensor, tokens: tf.Tensor, count: tf.Tensor) -> list[tf.Tensor]:
        logprobs = tf.nn.log_softmax(self._model.softmax.logits(hidden))
        return [tf.gather(logprobs, tokens, batch_dims=1), *tf.math.top_k(logprobs, count)]

    def after(self, hidden: np.ndarray, tokens: Sequence[int], count: int) -> list[Logprob]:
        """Of each token, after the state at its place in `[tokens, width]`."""
        found = []
        for at in range(0, len(tokens), _CHUNK):
            ranked = self._ranked(hidden[at : at + _CHUNK], np.array(tokens[at : at + _CHUNK], np.int32), count)
            for own, values, ids in zip(*(part.numpy().tolist() for part in ranked), strict=True):
                found.append(Logprob(own, dict(zip(ids, values, strict=True))))
        return found

    def of_prompt(self, prefixes: Sequence[Prefix], tokens: list[int], count: int) -> list[Logprob]:
        """Of all its tokens but the first."""
        hidden = np.zeros((len(tokens), self._model.architecture.width), np.float32)
        for ids, weight in prefixes:
            padding = [0] * (-len(ids + tokens) % 32)  # Every new shape costs memory in a library's pools.
            window = (ids + tokens + padding)[: self._model.architecture.context]
            hidden += weight * self._hidden(window).numpy()[len(ids) :][: len(tokens)]
        return self.after(hidden[:-1], tokens[1:], count)
