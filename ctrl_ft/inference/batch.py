"""Write many texts at once. Requests join and leave between bursts of the decoder, and none affects another."""

import collections
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from ctrl_ft.inference import sampling
from ctrl_ft.inference.decoder import Decoder, Rows, resized, window_start
from ctrl_ft.inference.padding import lengths, padded
from ctrl_ft.inference.requests import Request
from ctrl_ft.model.transformer import Memory
from ctrl_ft.weights.pretrained import Pretrained

_CACHE_BYTES = 2.5e9
_MOST_ROWS = 64
_PREFILL_TOKENS = 2048


def _columns(rows: Sequence[Sequence[float]], *types: type) -> list[np.ndarray]:
    return [np.array(column, type_) for column, type_ in zip(zip(*rows, strict=True), types, strict=True)]


def _seeds(requests: Sequence[Request]) -> list[int]:
    prompts, seeds, repeats = zip(*((r.prompt_ids, r.seed, r.repeat) for r in requests), strict=True)
    text = tf.ragged.constant(prompts, tf.int32, ragged_rank=1)
    return list(sampling.sample_seeds(tf.constant(seeds), text, tf.constant(repeats)).numpy().tolist())


class Batch:
    def __init__(self, model: Pretrained, decoder: Decoder, burst: int) -> None:
        self._model, self._decoder, self._burst = model, decoder, burst
        shape = model.architecture
        self._room = shape.context - model.codes.longest
        self._most_rows = min(_MOST_ROWS, _CACHE_BYTES / (8 * shape.layers * shape.context * shape.width))
        self.waiting: collections.deque[Request] = collections.deque()
        self._starts: dict[Request, int] = {}  # Those in the cache, in its order, with where their windows start.
        self._seeds: dict[Request, int] = {}
        self._cache: list[Memory] = []

    def __bool__(self) -> bool:
        return bool(self.waiting or self._starts)

    def _start(self, request: Request) -> int:
        return int(window_start(len(request.ids), self._room))

    def _windows(self, request: Request) -> list[list[int]]:
        return [self._model.codes.window(name, request.ids[self._start(request) :]) for name in request.mixture]

    def _refill(self) -> None:
        """Drop the rows of finished requests, and fill the cache anew for those that join or slide their window."""
        live = [request for request in self._starts if not request.finish_reason]
        staying = [request for request in live if self._start(request) == self._starts[request]]
        joining = [request for request in live if request not in staying]
        rows = sum(len(request.mixture) for request in live)
        while self.waiting and (not rows or rows + len(self.waiting[0].mixture) <= self._most_rows):
            if not (request := self.waiting.popleft()).finish_reason:
                joining.append(request)
                rows += len(request.mixture)
        if not joining and len(staying) == len(self._starts):
            return

        owners = [request for request in self._starts for _ in request.mixture]
        kept = [row for row, request in enumerate(owners) if request in staying]
        parts = [tf.nest.map_structure(lambda held: tf.gather(held, kept), self._cache)] if kept else []
        windows = [window[:-1] for request in joining for window in self._windows(request)]
        size = max(1, _PREFILL_TOKENS // max([1, *map(len, windows)]))
        for group in (windows[at : at + size] for at in range(0, len(windows), size)):
            parts.append(self._decoder.prefill(padded(group), lengths(group)))
        if len(parts) > 1:
            capacity = max(part[0].keys.shape[2] for part in parts)
            parts = [part if part[0].keys.shape[2] == capacity else resized(part, capacity) for part in parts]
            parts = [tf.nest.map_structure(lambda *held: tf.concat(held, 0), *parts)]
        self._cache = parts[0] if parts else []
        self._starts = {request: self._start(request) for request in (*staying, *joining)}

        self._seeds = {request: self._seeds[request] for request in live}
        if new := [request for request in joining if request not in self._seeds]:
            self._seeds |= zip(new, _seeds(new), strict=True)

    def step(self) -> list[Request]:
        """Run one burst, and return the requests that it added to."""
        self._refill()
        active = list(self._starts)
        if not active:
            return []
        texts = [request.ids[start:] for request, start in self._starts.items()]
        until_slide = self._room + 1 - max(map(len, texts))
        steps = min(self._burst, until_slide, *(r.settings.max_tokens - len(r.token_ids) for r in active))
        rows = [
            (window[-1], len(window) - 1, index, weight)
            for index, request in enumerate(active)
            for window, weight in zip(self._windows(request), request.mixture.values(), strict=True)
        ]
        knobs = [
            (r.settings.temperature, r.settings.top_k, r.settings.top_p, r.settings.penalty, self._seeds[r])
            for r in active
        ]
        tokens, likeliest, self._cache = self._decoder.advance(
            self._cache,
            Rows(*_columns(rows, np.int32, np.int32, np.int32, np.float32)),
            sampling.Knobs(*_columns(knobs, np.float32, np.int32, np.float32, np.float32, np.uint32)),
            padded(texts, fill=-1),
            lengths([request.token_ids for request in active]),
            steps,
            min(max(request.shown for request in active), self._model.architecture.vocabulary),
        )
        for request, new, top in zip(active, tokens.numpy().tolist(), likeliest.numpy().tolist(), strict=True):
            if not request.finish_reason:  # Another thread may have cancelled it.
                request.likeliest += top if request.shown else []
                request.extend(new, self._model.tokenizer)
        return active
