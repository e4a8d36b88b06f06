"""A model loaded on a device, ready to generate and to score."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ctrl_ft.control.codes import Asked
from ctrl_ft.inference import sizes
from ctrl_ft.inference.decoder import MAX_DECODE_STEPS, Decoder
from ctrl_ft.inference.language_model import LanguageModel
from ctrl_ft.inference.pool import DevicePool, Pool
from ctrl_ft.inference.requests import Logprob, Request
from ctrl_ft.inference.scheduler import Scheduler
from ctrl_ft.inference.scoring import Scorer
from ctrl_ft.inference.slots import cache_elements
from ctrl_ft.messages import console
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.cache import KVCache
from ctrl_ft.model.setup import Setup
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.settings.quantization import Quantization
from ctrl_ft.weights.pretrained import Pretrained

_RUNTIME_BYTES = 10**9  # Set aside for TensorFlow itself.
_BATCHED_DECODE_STEPS = 8  # A sample that has ended takes up its row until the call of the decoder returns.
_POOL_SHARE = 0.5  # Of the memory that the weights leave. Prompts, logits and a pool that is growing need the rest.


def pool_tokens(architecture: Architecture, precision: str, free_bytes: float) -> int:
    """Return how many tokens the KV cache may hold over all its rows, given the memory that the weights leave."""
    per_token, _ = cache_elements(architecture)
    pool_bytes = _POOL_SHARE * (free_bytes - _RUNTIME_BYTES)
    return int(pool_bytes / per_token / tf.as_dtype(precision).size)


class Engine:
    """A model's weights on one device, with the decoder, the scorer and the scheduler that use them."""

    def __init__(
        self,
        source: Pretrained,
        precision: str = "float32",
        quantization: Quantization = Quantization.NONE,
        device: str | None = None,
        compiles: bool = False,
        memory: int = 8 * 10**9,
        in_litert: bool = False,
    ) -> None:
        """Load the weights, within `memory` bytes of the device.

        `compiles` decodes with XLA. `in_litert` runs the blocks and the softmax in LiteRT, in int8.
        """
        source = source.with_stored_softmax()
        self.source = source
        self._device = device
        self.is_exact = precision == "float32" and quantization is Quantization.NONE and not in_litert
        with self.on_device():
            if in_litert:
                from ctrl_ft.model.litert import runner, stages

                file = stages.converted(source.architecture, source.weights)
                gc.collect()  # What the file was made from is in reference cycles, and LiteRT needs its memory.
                lite = runner.LiteModel(source.architecture, file)
                self.model: LanguageModel = lite
                pool: Pool = lite.pool
                self._sizes = sizes.IN_LITERT
            else:
                setup = Setup(precision=precision, quantization=quantization, pads_vocabulary=compiles)
                self.keras = Transformer(source.architecture, setup)
                self.keras.trainable = False
                self.keras.load(source.weights, compact=quantization is not Quantization.NONE)
                self.model = self.keras
                pool = DevicePool(KVCache.spec(source.architecture, precision))
                self._sizes = sizes.COMPILED if compiles else sizes.PLAIN
        self.decoder = Decoder(self.model, source.tokenizer, pool, answers_prompts=source.taught.form != "text")
        self.scorer = Scorer(source, self.model)
        self._pool_tokens = pool_tokens(source.architecture, precision, memory - self.model.bytes_held)
        self._scheduler = self.scheduler()
        self._lock = threading.Lock()

    def on_device(self) -> Any:
        """Return a context manager that places operations on the engine's device."""
        return tf.device(self._device)

    def scheduler(self) -> Scheduler:
        """Return a new, empty scheduler. All of them share the one KV cache, so only the latest may be used."""
        return Scheduler(self.source, self.decoder, self.scorer, self._sizes, self._pool_tokens)

    def generate(self, requests: Sequence[Request], decode_steps: int = MAX_DECODE_STEPS) -> Iterator[Request]:
        """Generate the requests, and yield each one whenever it has finished or grown, by about `decode_steps` tokens.

        Calls may overlap, and then share their batches. Closing the iterator cancels what is unfinished.
        """
        # For each unfinished request, how many tokens it had when it was last yielded.
        reported = {request: 0 for request in requests if not request.finish_reason}
        self._scheduler.waiting.extend(reported)
        try:
            while reported:
                with self._lock, self.on_device():
                    self._scheduler.step(decode_steps)
                changed = [
                    each for each, count in reported.items() if each.finish_reason or len(each.sampled_ids) > count
                ]
                for request in changed:
                    reported[request] = len(request.sampled_ids)
                    if request.finish_reason:
                        del reported[request]
                    yield request
            with self._lock, self.on_device():
                self._scheduler.release_if_idle()
        finally:
            for request in reported:
                request.cancel()

    def finish(
        self,
        requests: Sequence[Request],
        title: str | None = None,
        gives_up: Callable[[Request], bool] = lambda request: False,
    ) -> None:
        """Generate every request in place, to its end or until `gives_up` says so. With a `title`, show progress."""
        steps = MAX_DECODE_STEPS if len(requests) == 1 else _BATCHED_DECODE_STEPS
        progress = console.progress(title, len(requests)) if title else contextlib.nullcontext(lambda *_: None)
        done = 0
        with progress as show:
            for request in self.generate(requests, steps):
                if request.finish_reason:
                    done += 1
                    show(done, f"{done} of {len(requests)} samples")
                elif gives_up(request):
                    request.cancel()

    def prompt_logprobs(self, request: Request) -> list[Logprob]:
        """Return the log-probability of each token of the request's prompt but the first."""
        with self._lock, self.on_device():
            return self.scorer.of_prompt(request)

    def mean_states(self, texts: Sequence[Sequence[int]]) -> np.ndarray:
        """Return the `[texts, width]` means of the final states of some tokenized texts, each read under no code."""
        with self._lock, self.on_device():
            return self.scorer.mean_states(texts)

    def score(self, asked: Sequence[tuple[Asked, Sequence[int] | np.ndarray]]) -> np.ndarray:
        """Return, for each (code, tokens) pair, the total log-probability of the tokens under the code."""
        with self._lock, self.on_device():
            return self.scorer.score(asked)
