"""Log-probabilities of whole texts and of single tokens under a code, before any guidance or sampling."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ctrl_ft.control.codes import Asked
from ctrl_ft.inference import sizes
from ctrl_ft.inference.language_model import LanguageModel
from ctrl_ft.inference.padding import lengths, padded
from ctrl_ft.inference.requests import Logprob, Request
from ctrl_ft.runtime.graphs import traced
from ctrl_ft.weights.pretrained import Pretrained

_BATCH_TOKENS = 1024
_MAX_ROTARY_WINDOW = 2048  # Attention's scores over a context of 128k would not fit anywhere.
_MAX_LOGITS = 2**25  # That exist at once.
_MAX_RANKED_TOKENS = 128  # Positions whose likeliest tokens are found in one call.
_ROW_MULTIPLE = 2  # A batch of mean states is padded to few shapes, for the reason below.
_PROMPT_MULTIPLE = 32  # Prompts are padded to this, since every new shape costs memory in a library's pools.


class _Window(NamedTuple):
    """A part of a text that fits in the model's context."""

    owner: int  # The index of the text.
    prefix: list[int]
    text: list[int]

    @property
    def length(self) -> int:
        return len(self.prefix) + len(self.text)


def _batches(windows: Sequence[_Window]) -> Iterator[list[_Window]]:
    """Yield the windows in batches of like lengths, so that little is padded."""
    left = sorted(windows, key=lambda window: window.length, reverse=True)
    while left:
        count = max(1, _BATCH_TOKENS // sizes.PLAIN.prefill_width(left[0].length))
        yield left[:count]
        del left[:count]


class Scorer:
    """Computes log-probabilities with a loaded model, without a KV cache."""

    def __init__(self, source: Pretrained, model: LanguageModel) -> None:
        self._source = source
        self._model = model
        architecture = source.architecture
        window = architecture.context
        if architecture.positions == "rotary":
            window = min(window, _MAX_ROTARY_WINDOW)
        self.room = window - max(1, source.codes.longest)  # Tokens of text in a window.
        self._chunk = max(1, _MAX_LOGITS // architecture.vocabulary)  # Tokens whose logits exist at once.

        scalar = tf.TensorSpec([], tf.int32)
        vector = tf.TensorSpec([None], tf.int32)
        table = tf.TensorSpec([None, None], tf.int32)
        states = tf.TensorSpec([None, architecture.width])
        self._hidden = traced(lambda ids: model.hidden(ids[None])[0], input_signature=[vector])
        self._batch_hidden = traced(lambda ids: tf.cast(model.hidden(ids), tf.float32), input_signature=[table])
        self._ranked = traced(self._rank, input_signature=[states, vector, scalar])
        self.windows = traced(self._windows, input_signature=[table, vector, vector])

    def prefix(self, name: Asked) -> list[int]:
        """Return the ids that go before a text to be scored: its code's, or else the model's opening token."""
        return self._source.codes.window(name) or [self._source.opening]

    def _logprobs(self, hidden: tf.Tensor, tokens: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """From `[tokens, width]` states, return the log-probabilities of `tokens`, and of the whole vocabulary."""
        logprobs = tf.nn.log_softmax(self._model.softmax.logits(hidden))
        return tf.gather(logprobs, tokens, batch_dims=1), logprobs

    def _rank(self, hidden: tf.Tensor, tokens: tf.Tensor, count: tf.Tensor) -> list[tf.Tensor]:
        """Return the log-probabilities of `tokens`, and the values and ids of the `count` likeliest at each."""
        chosen, logprobs = self._logprobs(hidden, tokens)
        values, ids = tf.math.top_k(logprobs, tf.minimum(count, logprobs.shape[1]))
        return [chosen, values, ids]

    def token_logprobs(self, hidden: np.ndarray, tokens: Sequence[int], count: int) -> list[Logprob]:
        """Return each token's log-probability, with the `count` likeliest tokens at its position.

        `hidden` is `[tokens, width]`: the state that predicts each token.
        """
        size = min(self._chunk, _MAX_RANKED_TOKENS)
        logprobs = []
        for at in range(0, len(tokens), size):
            ranked = self._ranked(hidden[at : at + size], np.array(tokens[at : at + size], np.int32), count)
            columns = [tensor.numpy().tolist() for tensor in ranked]
            for chosen, values, ids in zip(*columns, strict=True):
                logprobs.append(Logprob(chosen, dict(zip(ids, values, strict=True))))
        return logprobs

    def of_prompt(self, request: Request) -> list[Logprob]:
        """Return the log-probability of each token of a request's prompt but the first, under its code or blend."""
        tokens = request.prompt_ids
        architecture = self._model.architecture
        hidden = np.zeros((len(tokens), architecture.width), np.float32)
        for condition, weights in request.mixture.items():
            if weights.plain:
                window = self._source.codes.window(condition, tokens)
                padding = [0] * (-len(window) % _PROMPT_MULTIPLE)
                states = self._hidden((window + padding)[: architecture.context]).numpy()
                hidden += weights.plain * states[len(window) - len(tokens) : len(window)]
        return self.token_logprobs(hidden[:-1], tokens[1:], request.top_logprobs or 0)

    def _windows(self, ids: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
        """Return, for each row of `[rows, length]` ids, the log-probability of `ids[start:end]` given what precedes."""
        positions = tf.range(1, tf.shape(ids)[1])
        scored = tf.where((positions >= starts[:, None]) & (positions < ends[:, None]))  # `[tokens, 2]`
        hidden = tf.gather_nd(self._model.hidden(ids[:, :-1]), scored)
        targets = tf.gather_nd(ids[:, 1:], scored)
        size = self._chunk

        def has_more(at: tf.Tensor, totals: tf.Tensor) -> tf.Tensor:
            return at < tf.size(targets)

        def add_chunk(at: tf.Tensor, totals: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            chosen, _ = self._logprobs(hidden[at : at + size], targets[at : at + size])
            rows = scored[at : at + size, :1]
            return at + size, tf.tensor_scatter_nd_add(totals, rows, chosen)

        start = (0, tf.zeros_like(starts, tf.float32))
        _, totals = tf.while_loop(has_more, add_chunk, start, parallel_iterations=1)
        return totals

    def score(self, asked: Sequence[tuple[Asked, Sequence[int] | np.ndarray]]) -> np.ndarray:
        """Return, for each (code, tokens) pair, the total log-probability of the tokens under the code.

        A long text goes in windows that each start with the code.
        """
        windows = [
            _Window(index, self.prefix(name), list(tokens[at : at + self.room]))
            for index, (name, tokens) in enumerate(asked)
            for at in range(0, len(tokens), self.room)
        ]
        totals = np.zeros(len(asked))
        for batch in _batches(windows):
            rows = [window.prefix + window.text for window in batch]
            starts = lengths([window.prefix for window in batch])
            scores = self.windows(padded(rows), starts, lengths(rows))
            np.add.at(totals, [window.owner for window in batch], scores.numpy())
        return totals

    def mean_states(self, texts: Sequence[Sequence[int]]) -> np.ndarray:
        """Return the `[texts, width]` means of the texts' final states. A long text goes in windows.

        The opening token is left out of the mean, since it is an attention sink with the same state in every text.
        """
        windows = [
            _Window(index, [self._source.opening], list(tokens[at : at + self.room]))
            for index, tokens in enumerate(texts)
            for at in range(0, len(tokens), self.room)
        ]
        means = np.zeros((len(texts), self._model.architecture.width), np.float32)
        for batch in _batches(windows):
            rows = [window.prefix + window.text for window in batch]
            rows += [[]] * (-len(rows) % _ROW_MULTIPLE)
            width = min(sizes.PLAIN.prefill_width(batch[0].length), self.room + 1)
            states = self._batch_hidden(padded(rows, width=width)).numpy()
            for window, of_window in zip(batch, states, strict=False):
                means[window.owner] += of_window[1 : window.length].sum(axis=0) / len(texts[window.owner])
        return means
