"""Write many texts at once (continuous batching). Requests join and leave between calls of the decoder.

A request is admitted by the length that it has now. If the pool then fills, the newest is paused: it keeps its tokens,
gives up its rows, and is read in again when there is room.
"""

import collections
import itertools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ctrl_ft.inference.decoder import COMPILED_STEPS, Decoded, Decoder, Offsets, Rows, Samples, window_start
from ctrl_ft.inference.padding import padded
from ctrl_ft.inference.requests import Request
from ctrl_ft.inference.sampling import SamplingParams
from ctrl_ft.inference.scoring import Scorer
from ctrl_ft.inference.sizes import Sizes
from ctrl_ft.inference.slots import Slots
from ctrl_ft.weights.pretrained import Pretrained

_COMPILED_OFFSETS = 2**13  # Padded to a multiple of this, they seldom make a new program.


def _column(values: Sequence[float], dtype: type, size: int, fill: float = 0) -> np.ndarray:
    return np.array([*values, *[fill] * (size - len(values))], dtype)


def _offsets(active: Sequence[Request], is_compiled: bool) -> Offsets:
    entries = [(index, *entry) for index, request in enumerate(active) for entry in request.offsets()]
    table = np.array(entries).reshape(-1, 4)
    table = np.pad(table, [(0, (_COMPILED_OFFSETS - len(table) % _COMPILED_OFFSETS) * is_compiled), (0, 0)])
    return Offsets(table[:, :2].astype(np.int32), *table[:, 2:].T.astype(np.float32))


def _forbidden(active: Sequence[Request], size: int) -> np.ndarray:
    masks = {index: request.constraint.allowed for index, request in enumerate(active) if request.constraint}
    forbidden = np.zeros((size, max(map(len, masks.values()), default=0)), bool)
    for index, allowed in masks.items():
        forbidden[index] = ~allowed
    return forbidden


class Scheduler:
    def __init__(self, model: Pretrained, decoder: Decoder, scorer: Scorer, sizes: Sizes, pool_tokens: int) -> None:
        self._model, self._decoder, self._scorer, self._sizes = model, decoder, scorer, sizes
        self._room = model.architecture.context - model.codes.longest
        self._slots = Slots(decoder, sizes, model.architecture, pool_tokens)
        self._seeds: dict[Request, int] = {}  # Of those under way, from the oldest on.
        self.waiting: collections.deque[Request] = collections.deque()

    def __bool__(self) -> bool:
        return bool(self.waiting or self._seeds)

    def release_if_idle(self) -> None:
        """Give the pool's memory back."""
        if not self.waiting and all(request.finish_reason for request in self._seeds):
            self._slots.release()

    def _fit(self, requests: Sequence[Request], steps: int) -> bool:
        longest = max(request.length - window_start(request.length, self._room) for request in requests)
        rows = sum(len(request.mixture) for request in requests)
        return len(requests) == 1 or self._slots.fits(rows, self._model.codes.longest + longest + steps)

    def admit(self, steps: int) -> list[Request]:
        """The requests of the next call: those under way, and as many of the waiting as there is room for."""
        active = [request for request in self._seeds if not request.finish_reason]
        while active and not self._fit(active, steps):
            self.waiting.appendleft(active.pop())
        self._seeds = {request: self._seeds[request] for request in active}
        while self.waiting and (self.waiting[0].finish_reason or self._fit([*active, self.waiting[0]], steps)):
            if not (request := self.waiting.popleft()).finish_reason:
                active.append(request)
        # Samples of one prompt share its list, which can be very long.
        for _, group in itertools.groupby(active[len(self._seeds) :], lambda request: id(request.prompt_ids)):
            new = list(group)
            seeds, repeats = np.array([(request.seed, request.repeat) for request in new], np.int32).T
            prompt = padded([new[0].prompt_ids], fill=-1)
            self._seeds |= zip(new, self._decoder.seeds(seeds, prompt, repeats).numpy().tolist(), strict=True)
        return active

    def _rows(self, active: Sequence[Request], windows: Mapping[Hashable, Sequence[int]]) -> Rows:
        """In the order of the slots. A compiled call takes them all, and those that are free have no weight."""
        keys, size = self._slots.keys, self._slots.rows if self._sizes.compiled else len(windows)
        owners = ((index, weights) for index, request in enumerate(active) for weights in request.mixture.values())
        owner_of = dict(zip(windows, owners, strict=True))
        return Rows(
            token=_column([windows[key][-1] for key in keys], np.int32, size),
            position=_column([len(windows[key]) - 1 for key in keys], np.int32, size),
            sample=_column([owner_of[key][0] for key in keys], np.int32, size),
            weight=_column([owner_of[key][1].guided for key in keys], np.float32, size),
            plain_weight=_column([owner_of[key][1].plain for key in keys], np.float32, size),
        )

    def _seed(self, request: Request) -> int:
        """A token that is drawn again needs a new random number, or its neighbour in rank would always replace it."""
        return (self._seeds[request] + (request.constraint.redraws if request.constraint else 0)) % 2**32

    def _samples(self, active: Sequence[Request], texts: list[list[int]], steps: Sequence[int]) -> Samples:
        """A compiled call has as many as it has rows. Those that only pad it are greedy, and have no steps."""
        size = self._slots.rows if self._sizes.compiled else len(active)
        params = SamplingParams(
            temperature=_column([r.settings.temperature for r in active], np.float32, size),
            top_k=_column([r.settings.top_k for r in active], np.int32, size),
            top_p=_column([r.settings.top_p for r in active], np.float32, size),
            min_p=_column([r.min_p for r in active], np.float32, size),
            penalty=_column([r.settings.penalty for r in active], np.float32, size, fill=1),
            seed=_column([self._seed(r) for r in active], np.uint32, size),
        )
        return Samples(
            params,
            plausibility=_column([r.plausibility for r in active], np.float32, size),
            frequency_penalty=_column([r.bias.frequency_penalty for r in active], np.float32, size),
            presence_penalty=_column([r.bias.presence_penalty for r in active], np.float32, size),
            seen=padded(texts + [[]] * (size - len(active)), fill=-1, width=self._slots.capacity),
            written=_column([len(r.token_ids) for r in active], np.int32, size),
            min_tokens=_column([r.settings.min_tokens for r in active], np.int32, size),
            is_healed=_column([r.is_healed for r in active], bool, size),
            forbidden=_forbidden(active, size),
            steps=_column(steps, np.int32, size),
        )

    def _steps(self, active: Sequence[Request], texts: Sequence[Sequence[int]], most: int) -> list[int]:
        """A sample pauses at its length, where its window slides, and for the next mask of its constraint.

        A compiled call runs on for the others. Any other costs little, and ends there.
        """
        steps = [
            min(
                r.constraint.steps(most) if r.constraint else most,
                self._room + 1 - len(text),
                r.settings.max_tokens - len(r.token_ids),
            )
            for r, text in zip(active, texts, strict=True)
        ]
        return steps if self._sizes.compiled else [min(steps)] * len(steps)

    def step(self, most_steps: int) -> list[Request]:
        """Call the decoder once, and return the requests that it added to."""
        most_steps = COMPILED_STEPS if self._sizes.compiled else most_steps
        if not (active := self.admit(most_steps)):
            self.release_if_idle()
            return []
        starts = [window_start(request.length, self._room) for request in active]
        texts = [request.ids_from(start) for request, start in zip(active, starts, strict=True)]
        # A running state cannot forget a token that was taken back, so its row gets a new key, and is read in again.
        has_state = self._model.architecture.has_running_state
        windows: dict[Hashable, list[int]] = {
            (request, start, condition, has_state and request.taken_back): request.codes.window(condition, text)
            for request, start, text in zip(active, starts, texts, strict=True)
            for condition in request.mixture
        }
        steps = self._steps(active, texts, most_steps)
        self._slots.arrange(windows, max(steps))
        decode = self._decoder.compiled_decode if self._sizes.compiled else self._decoder.decode
        samples, offsets = self._samples(active, texts, steps), _offsets(active, self._sizes.compiled)
        self._hand_out(decode(self._rows(active, windows), samples, offsets), active, steps)
        return active

    def _hand_out(self, decoded: Decoded, active: Sequence[Request], steps: Sequence[int]) -> None:
        for index, (request, tokens) in enumerate(zip(active, decoded.tokens.numpy().tolist(), strict=False)):
            if request.finish_reason:  # Another thread has cancelled it.
                continue
            new = [token for token in tokens[: steps[index]] if token >= 0]
            if request.top_logprobs is not None:
                request.logprobs += self._scorer.after(decoded.hidden[index, : len(new)], new, request.top_logprobs)
            request.extend(new, self._model.tokenizer)
