"""Generate many texts at once (continuous batching). Requests join and leave between calls of the decoder.

A request is admitted by the length that it has now. If the pool then fills, the newest is paused: it keeps its tokens,
gives up its rows, and is prefilled again when there is room.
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

_COMPILED_OFFSETS = 2**13  # Padded to a multiple of this, offsets seldom need a new XLA program.


def _column(values: Sequence[float], dtype: type, size: int, fill: float = 0) -> np.ndarray:
    """Return `values` as an array, padded with `fill` to the length `size`."""
    padding = [fill] * (size - len(values))
    return np.array([*values, *padding], dtype)


def _offsets(active: Sequence[Request], is_compiled: bool) -> Offsets:
    """Gather the logit biases and penalty counts of all the requests."""
    entries = [(index, *entry) for index, request in enumerate(active) for entry in request.offsets()]
    table = np.array(entries).reshape(-1, 4)  # Sample, token, bias and count.
    if is_compiled:
        padding = _COMPILED_OFFSETS - len(table) % _COMPILED_OFFSETS
        table = np.pad(table, [(0, padding), (0, 0)])
    return Offsets(
        places=table[:, :2].astype(np.int32),
        values=table[:, 2].astype(np.float32),
        counts=table[:, 3].astype(np.float32),
    )


def _forbidden(active: Sequence[Request], size: int) -> np.ndarray:
    """Return the `[size, vocabulary]` mask of the tokens that constraints rule out, or `[size, 0]` without any."""
    masks = {index: request.constraint.allowed for index, request in enumerate(active) if request.constraint}
    vocabulary = max(map(len, masks.values()), default=0)
    forbidden = np.zeros((size, vocabulary), bool)
    for index, allowed in masks.items():
        forbidden[index] = ~allowed
    return forbidden


class Scheduler:
    """Batches requests for the decoder. Add them to `waiting`, and call `step` until they have finished."""

    def __init__(self, model: Pretrained, decoder: Decoder, scorer: Scorer, sizes: Sizes, pool_tokens: int) -> None:
        self._model = model
        self._decoder = decoder
        self._scorer = scorer
        self._sizes = sizes
        self._room = model.architecture.context - model.codes.longest  # Tokens of text in a window.
        self._slots = Slots(decoder, sizes, model.architecture, pool_tokens)
        self._running: dict[Request, int] = {}  # The requests under way, oldest first, each with its seed.
        self.waiting: collections.deque[Request] = collections.deque()

    def __bool__(self) -> bool:
        """Whether any request is waiting or under way."""
        return bool(self.waiting or self._running)

    def release_if_idle(self) -> None:
        """Free the KV cache's memory, if no request is waiting or unfinished."""
        if not self.waiting and all(request.finish_reason for request in self._running):
            self._slots.release()

    def _fit(self, requests: Sequence[Request], steps: int) -> bool:
        """Whether the pool can hold these requests after `steps` more tokens. A request alone is always let in."""
        if len(requests) == 1:
            return True
        longest = max(request.length - window_start(request.length, self._room) for request in requests)
        rows = sum(len(request.mixture) for request in requests)
        return self._slots.fits(rows, self._model.codes.longest + longest + steps)

    def admit(self, steps: int) -> list[Request]:
        """Return the requests of the next call: those under way, and as many of the waiting as there is room for."""
        active = [request for request in self._running if not request.finish_reason]
        while active and not self._fit(active, steps):
            self.waiting.appendleft(active.pop())
        self._running = {request: self._running[request] for request in active}

        while self.waiting:
            request = self.waiting[0]
            if request.finish_reason:
                self.waiting.popleft()
            elif self._fit([*active, request], steps):
                active.append(self.waiting.popleft())
            else:
                break
        self._start(active[len(self._running) :])
        return active

    def _start(self, requests: Sequence[Request]) -> None:
        """Compute the seeds of newly admitted requests, and record them as under way."""
        # Samples of one prompt share its list of ids, which can be very long, so it is hashed once for them all.
        for _, grouped in itertools.groupby(requests, lambda request: id(request.prompt_ids)):
            group = list(grouped)
            base_seeds = np.array([request.seed for request in group], np.int32)
            repeats = np.array([request.repeat for request in group], np.int32)
            prompt = padded([group[0].prompt_ids], fill=-1)
            seeds = self._decoder.seeds(base_seeds, prompt, repeats).numpy().tolist()
            self._running.update(zip(group, seeds, strict=True))

    def _rows(self, active: Sequence[Request], windows: Mapping[Hashable, Sequence[int]]) -> Rows:
        """Build the decoder's inputs for each row, in the order of the pool's rows.

        A compiled call takes all the rows of the pool, and those that are free have no weight.
        """
        keys = self._slots.keys
        size = self._slots.rows if self._sizes.compiled else len(windows)
        samples = [index for index, request in enumerate(active) for _ in request.mixture]
        weights = [each for request in active for each in request.mixture.values()]
        sample_of = dict(zip(windows, samples, strict=True))
        weights_of = dict(zip(windows, weights, strict=True))
        return Rows(
            token=_column([windows[key][-1] for key in keys], np.int32, size),
            position=_column([len(windows[key]) - 1 for key in keys], np.int32, size),
            sample=_column([sample_of[key] for key in keys], np.int32, size),
            weight=_column([weights_of[key].guided for key in keys], np.float32, size),
            plain_weight=_column([weights_of[key].plain for key in keys], np.float32, size),
        )

    def _seed(self, request: Request) -> int:
        """Return the seed for a request's next token, which changes each time that a constraint rejects the token.

        A resampled token needs a new random number, or its neighbour in rank would always replace it.
        """
        rejections = request.constraint.rejections if request.constraint else 0
        return (self._running[request] + rejections) % 2**32

    def _samples(self, active: Sequence[Request], texts: list[list[int]], steps: Sequence[int]) -> Samples:
        """Build the decoder's inputs for each sample.

        A compiled call has as many samples as rows. Those that only pad it are greedy, and have no steps.
        """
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
            min_tokens=_column([max(r.settings.min_tokens, r.least_tokens) for r in active], np.int32, size),
            is_healed=_column([r.is_healed for r in active], bool, size),
            forbidden=_forbidden(active, size),
            steps=_column(steps, np.int32, size),
        )

    def _steps(self, active: Sequence[Request], texts: Sequence[Sequence[int]], most: int) -> list[int]:
        """Return how many tokens each request may generate in the next call, up to `most`.

        A sample pauses at its length, where its window slides, and for the next mask of its constraint. A compiled
        call runs on for the other samples. An uncompiled one costs little, and ends at the first pause.
        """
        steps = []
        for request, text in zip(active, texts, strict=True):
            until_a_new_mask = request.constraint.steps(most) if request.constraint else most
            until_it_slides = self._room + 1 - len(text)
            until_its_length = request.settings.max_tokens - len(request.token_ids)
            steps.append(min(until_a_new_mask, until_it_slides, until_its_length))
        return steps if self._sizes.compiled else [min(steps)] * len(steps)

    def _windows(
        self, active: Sequence[Request], starts: Sequence[int], texts: Sequence[list[int]]
    ) -> dict[Hashable, list[int]]:
        """Return each row's codes and text as ids, under a key that changes when the row must be prefilled again."""
        has_running_state = self._model.architecture.has_running_state
        windows: dict[Hashable, list[int]] = {}
        for request, start, text in zip(active, starts, texts, strict=True):
            # A running state cannot forget a token that was taken back.
            taken_back = request.taken_back if has_running_state else 0
            for condition in request.mixture:
                windows[request, start, condition, taken_back] = request.codes.window(condition, text)
        return windows

    def step(self, most_steps: int) -> list[Request]:
        """Call the decoder once, and return the requests that it added to."""
        is_compiled = self._sizes.compiled
        if is_compiled:
            most_steps = COMPILED_STEPS
        active = self.admit(most_steps)
        if not active:
            self.release_if_idle()
            return []

        starts = [window_start(request.length, self._room) for request in active]
        texts = [request.ids_from(start) for request, start in zip(active, starts, strict=True)]
        windows = self._windows(active, starts, texts)
        steps = self._steps(active, texts, most_steps)
        self._slots.arrange(windows, max(steps))

        decode = self._decoder.compiled_decode if is_compiled else self._decoder.decode
        decoded = decode(
            self._rows(active, windows), self._samples(active, texts, steps), _offsets(active, is_compiled)
        )
        self._hand_out(decoded, active, steps)
        return active

    def _hand_out(self, decoded: Decoded, active: Sequence[Request], steps: Sequence[int]) -> None:
        """Give each request its new tokens, and their log-probabilities if it keeps those."""
        tokens = decoded.tokens.numpy().tolist()
        new = {
            index: [token for token in tokens[index][: steps[index]] if token >= 0]
            for index, request in enumerate(active)
            if not request.finish_reason  # Another thread may have cancelled it.
        }
        self._add_logprobs(decoded, active, new)
        for index, sampled in new.items():
            active[index].extend(sampled, self._model.tokenizer)

    def _add_logprobs(self, decoded: Decoded, active: Sequence[Request], new: Mapping[int, list[int]]) -> None:
        """Score the new tokens of the requests that keep log-probabilities. Those that ask alike share one product."""
        for count in {active[index].top_logprobs for index in new}:
            if count is None:
                continue
            asking = [index for index in new if active[index].top_logprobs == count]
            states = decoded.hidden.numpy()
            hidden = np.concatenate([states[index, : len(new[index])] for index in asking])
            found = iter(
                self._scorer.token_logprobs(hidden, [token for index in asking for token in new[index]], count)
            )
            for index in asking:
                active[index].logprobs += itertools.islice(found, len(new[index]))
