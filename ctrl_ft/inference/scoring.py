"""Log-probabilities of whole texts and of single tokens under a code, before any guidance or sampling."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ctrl_ft.control.codes import Asked
from ctrl_ft.inference.language_model import LanguageModel
from ctrl_ft.inference.padding import lengths, padded
from ctrl_ft.inference.requests import Logprob, Request
from ctrl_ft.runtime.graphs import traced
from ctrl_ft.weights.pretrained import Pretrained

_BATCH_TOKENS = 1024
_LONG_WINDOW = 2048  # Attention's scores over a context of 128k would not fit anywhere.
_LOGITS = 2**25


class Scorer:
    def __init__(self, source: Pretrained, model: LanguageModel) -> None:
        self._source, self._model = source, model
        architecture = source.architecture
        window = min(architecture.context, _LONG_WINDOW) if architecture.positions == "rotary" else architecture.context
        self.room = window - max(1, source.codes.longest)
        table, vector = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None], tf.int32)
        self._chunk = max(1, _LOGITS // architecture.vocabulary)  # Of the tokens whose logits exist at once.
        self._hidden = traced(lambda ids: model.hidden(ids[None])[0], input_signature=[vector])
        states, count = tf.TensorSpec([None, architecture.width]), tf.TensorSpec([], tf.int32)
        self._ranked = traced(self._rank, input_signature=[states, vector, count])
        self.windows = traced(self._windows, input_signature=[table, vector, vector])

    def prefix(self, name: Asked) -> list[int]:
        return self._source.codes.window(name) or [self._source.opening]

    def _logprobs(self, hidden: tf.Tensor, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """After each of `[tokens, width]` states: the log-probability of its token, and those of the vocabulary."""
        logprobs = tf.nn.log_softmax(self._model.softmax.logits(hidden))
        return tf.gather(logprobs, tokens, batch_dims=1), logprobs

    def _rank(self, hidden: tf.Tensor, tokens: tf.Tensor, count: tf.Tensor) -> list[tf.Tensor]:
        chosen, logprobs = self._logprobs(hidden, tokens)
        return [chosen, *tf.math.top_k(logprobs, tf.minimum(count, logprobs.shape[1]))]

    def after(self, hidden: np.ndarray, tokens: Sequence[int], count: int) -> list[Logprob]:
        """Of each token, after the state at its place in `[tokens, width]`, with the `count` likeliest there."""
        found, size = [], min(self._chunk, 128)
        for at in range(0, len(tokens), size):
            ranked = self._ranked(hidden[at : at + size], np.array(tokens[at : at + size], np.int32), count)
            for chosen, values, ids in zip(*(part.numpy().tolist() for part in ranked), strict=True):
                found.append(Logprob(chosen, dict(zip(ids, values, strict=True))))
        return found

    def of_prompt(self, request: Request) -> list[Logprob]:
        """Of all the prompt's tokens but the first."""
        tokens, architecture = request.prompt_ids, self._model.architecture
        hidden = np.zeros((len(tokens), architecture.width), np.float32)
        for condition, weights in request.mixture.items():
            if weights.plain:
                window = self._source.codes.window(condition, tokens)
                padding = [0] * (-len(window) % 32)  # Every new shape costs memory in a library's pools.
                states = self._hidden((window + padding)[: architecture.context]).numpy()
                hidden += weights.plain * states[len(window) - len(tokens) : len(window)]
        return self.after(hidden[:-1], tokens[1:], request.top_logprobs or 0)

    def _windows(self, ids: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
        """For each row of `[rows, length]`, the log-probability of `ids[start:end]` after what precedes it."""
        places = tf.range(1, tf.shape(ids)[1])
        scored = tf.where((places >= starts[:, None]) & (places < ends[:, None]))
        hidden, targets = tf.gather_nd(self._model.hidden(ids[:, :-1]), scored), tf.gather_nd(ids[:, 1:], scored)
        size = self._chunk

        def add_chunk(at: tf.Tensor, totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            chosen, _ = self._logprobs(hidden[at : at + size], targets[at : at + size])
            return at + size, tf.tensor_scatter_nd_add(totals, scored[at : at + size, :1], chosen)

        start = 0, tf.zeros_like(starts, tf.float32)
        return tf.while_loop(lambda at, _: at < tf.size(targets), add_chunk, start, parallel_iterations=1)[1]

    def score(self, asked: Sequence[tuple[Asked, Sequence[int] | np.ndarray]]) -> np.ndarray:
        """The log-probability of each (code, tokens). A long text goes in windows that each start with the code."""
        windows = [
            (index, self.prefix(name), list(tokens[at : at + self.room]))
            for index, (name, tokens) in enumerate(asked)
            for at in range(0, len(tokens), self.room)
        ]
        windows.sort(key=lambda window: len(window[1]) + len(window[2]), reverse=True)
        totals = np.zeros(len(asked))
        while windows:
            count = max(1, _BATCH_TOKENS // (len(windows[0][1]) + len(windows[0][2])))
            owners, prefixes, texts = zip(*windows[:count], strict=True)
            del windows[:count]
            rows = [prefix + text for prefix, text in zip(prefixes, texts, strict=True)]
            scores = self.windows(padded(rows), lengths(prefixes), lengths(rows))
            np.add.at(totals, list(owners), scores.numpy())
        return totals
