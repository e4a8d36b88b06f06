"""Write many texts at once (continuous batching). Requests join and leave between calls of the decoder."""

import collections
import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from ctrl_ft.inference.decoder import Decoded, Decoder, Offsets, Rows, Samples, window_start
from ctrl_ft.inference.padding import padded
from ctrl_ft.inference.requests import Request
from ctrl_ft.inference.sampling import SamplingParams
from ctrl_ft.inference.scoring import Scorer
from ctrl_ft.inference.sizes import Sizes
from ctrl_ft.inference.slots import Slots
from ctrl_ft.weights.pretrained import Pretrained

_CACHE_BYTES = 2.5e9  # At 4 bytes a number. In half precision, that allows for the copy that decoding makes.
_MOST_ROWS = 64


def _column(values: Sequence[float], dtype: type, size: int, fill: float = 0) -> np.ndarray:
    return np.array([*values, *[fill] * (size - len(values))], dtype)


def _offsets(active: Sequence[Request]) -> Offsets:
    added = [(index, *pair) for index, r in enumerate(active) for pair in r.offsets()]
    table = np.array(added).reshape(-1, 3)
    return Offsets(table[:, :2].astype(np.int32), table[:, 2].astype(np.float32))


def _forbidden(active: Sequence[Request], size: int) -> np.ndarray:
    masks = {index: request.constraint.allowed for index, request in enumerate(active) if request.constraint}
    forbidden = np.zeros((size, max(map(len, masks.values()), default=0)), bool)
    for index, allowed in masks.items():
        forbidden[index] = ~allowed
    return forbidden


class Scheduler:
    def __init__(self, model: Pretrained, decoder: Decoder, scorer: Scorer, sizes: Sizes, decode_steps: int) -> None:
        self._model, self._decoder, self._sizes, self._decode_steps = model, decoder, sizes, decode_steps
        self._scorer = scorer
        self._context = model.architecture.context
        self._room = self._context - model.codes.longest
        self._slots = Slots(decoder, sizes, self._context)
        self._seeds: dict[Request, int] = {}  # Of those under way.
        self.waiting: collections.deque[Request] = collections.deque()

    def __bool__(self) -> bool:
        return bool(self.waiting or self._seeds)

    def _has_room(self, requests: Sequence[Request]) -> bool:
        """Whether these could all be written to their ends together."""
        architecture, rows = self._model.architecture, sum(len(request.mixture) for request in requests)
        longest = self._model.codes.longest + max(len(r.prompt_ids) + r.settings.max_tokens for r in requests)
        slots = self._sizes.rows(rows) * self._sizes.capacity(longest, self._context)
        numbers = 2 * architecture.layers * architecture.kv_heads * architecture.head_width
        return rows <= _MOST_ROWS and 4 * numbers * slots <= _CACHE_BYTES

    def _admit(self) -> list[Request]:
        """The requests of the next call: those under way, and as many of the waiting as there is room for."""
        self._seeds = {request: seed for request, seed in self._seeds.items() if not request.finish_reason}
        active = list(self._seeds)
        while self.waiting and (not active or self._has_room([*active, self.waiting[0]])):
            if not (request := self.waiting.popleft()).finish_reason:
                active.append(request)
        # Samples of one prompt share its list, which can be very long.
        for _, group in itertools.groupby(active[len(self._seeds) :], lambda request: id(request.prompt_ids)):
            new = list(group)
            seeds, repeats = np.array([(request.seed, request.repeat) for request in new], np.int32).T
            prompt = padded([new[0].prompt_ids], fill=-1)
            self._seeds |= zip(new, self._decoder.seeds(seeds, prompt, repeats).numpy().tolist(), strict=True)
        return active

    def _rows(self, active: Sequence[Request], windows: Sequence[Sequence[int]]) -> Rows:
        """Those that only pad the cache have no weight."""
        size = self._slots.rows
        return Rows(
            token=_column([window[-1] for window in windows], np.int32, size),
            position=_column([len(window) - 1 for window in windows], np.int32, size),
            sample=_column([index for index, r in enumerate(active) for _ in r.mixture], np.int32, size),
            weight=_column([weights.guided for r in active for weights in r.mixture.values()], np.float32, size),
            plain_weight=_column([weights.plain for r in active for weights in r.mixture.values()], np.float32, size),
        )

    def _samples(self, active: Sequence[Request], texts: list[list[int]], steps: int) -> Samples:
        """A compiled call has as many as it has rows. Those that only pad it are greedy, and have no steps."""
        size = self._slots.rows if self._sizes.compiled else len(active)
        params = SamplingParams(
            temperature=_column([r.settings.temperature for r in active], np.float32, size),
            top_k=_column([r.settings.top_k for r in active], np.int32, size),
            top_p=_column([r.settings.top_p for r in active], np.float32, size),
            penalty=_column([r.settings.penalty for r in active], np.float32, size, fill=1),
            seed=_column([self._seeds[r] for r in active], np.uint32, size),
        )
        return Samples(
            params,
            plausibility=_column([r.plausibility for r in active], np.float32, size),
            seen=padded(texts + [[]] * (size - len(active)), fill=-1, width=self._slots.capacity),
            written=_column([len(r.token_ids) for r in active], np.int32, size),
            min_tokens=_column([r.settings.min_tokens for r in active], np.int32, size),
            is_healed=_column([r.is_healed for r in active], bool, size),
            forbidden=_forbidden(active, size),
            steps=_column([steps] * len(active), np.int32, size),
        )

    def step(self) -> list[Request]:
        """Call the decoder once, and return the requests that it added to."""
        if not (active := self._admit()):
            self._slots = Slots(self._decoder, self._sizes, self._context)
            return []
        starts = [window_start(request.length, self._room) for request in active]
        texts = [request.ids_from(start) for request, start in zip(active, starts, strict=True)]
        windows: dict[Hashable, list[int]] = {
            (request, start, condition): request.codes.window(condition, text)
            for request, start, text in zip(active, starts, texts, strict=True)
            for condition in request.mixture
        }
        until_slide = self._room + 1 - max(map(len, texts))
        left = min(request.settings.max_tokens - len(request.token_ids) for request in active)
        steps = 1 if any(request.goes_singly for request in active) else min(self._decode_steps, until_slide, left)

        self._slots.arrange(windows, steps)
        inputs = self._slots.cache, self._rows(active, list(windows.values())), self._samples(active, texts, steps)
        if self._sizes.compiled and not any(request.bias or request.constraint for request in active):
            decoded = self._decoder.compiled_decode(*inputs)
        else:
            decoded = self._decoder.decode(*inputs, _offsets(active))
        self._slots.cache = decoded.cache
        self._hand_out(decoded, active)
        return active

    def _hand_out(self, decoded: Decoded, active: Sequence[Request]) -> None:
        for index, (request, new) in enumerate(zip(active, decoded.tokens.numpy().tolist(), strict=False)):
            if request.finish_reason:  # Another thread has cancelled it.
                continue
            if request.top_logprobs is not None:
                request.logprobs += self._scorer.after(decoded.hidden[index : index + 1], new[:1], request.top_logprobs)
            request.extend([token for token in new if token >= 0], self._model.tokenizer)
