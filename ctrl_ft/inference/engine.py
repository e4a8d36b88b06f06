"""A model loaded on a device, ready to write and to score."""

import contextlib
import gc
import threading
from collections.abc import Iterator, Sequence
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
from ctrl_ft.inference.slots import numbers_kept
from ctrl_ft.messages import console
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.cache import KVCache
from ctrl_ft.model.setup import Setup
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.settings.quantization import Quantization
from ctrl_ft.weights.pretrained import Pretrained

_RUNTIME_BYTES = 10**9
_POOL_SHARE = 0.5  # Of the memory that the weights leave. Prompts, logits and a pool that is growing need the rest.


def pool_tokens(architecture: Architecture, precision: str, free_bytes: float) -> int:
    """How many tokens the pool may hold, over all its rows."""
    numbers, _ = numbers_kept(architecture)
    return int(_POOL_SHARE * (free_bytes - _RUNTIME_BYTES) / numbers / tf.as_dtype(precision).size)


class Engine:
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
        """`memory` is what the device has for it. `in_litert` runs the blocks and the softmax there, in 8 bits."""
        self.source = source = source.with_stored_softmax()
        self._device, self._sizes = device, sizes.COMPILED if compiles else sizes.PLAIN
        self.is_exact = precision == "float32" and quantization is Quantization.NONE and not in_litert
        with self.on_device():
            if in_litert:
                from ctrl_ft.model.litert import conversion, runner

                file = conversion.converted(source.architecture, source.weights)
                gc.collect()  # What the file was made from is in reference cycles, and LiteRT needs its memory.
                lite = runner.LiteModel(source.architecture, file)
                self.model: LanguageModel = lite
                pool: Pool = lite.pool
            else:
                setup = Setup(precision=precision, quantization=quantization, pads_vocabulary=compiles)
                self.model = self.keras = Transformer(source.architecture, setup)
                self.keras.trainable = False
                self.keras.load(source.weights, compact=quantization is not Quantization.NONE)
                pool = DevicePool(KVCache.spec(source.architecture, precision))
        self.decoder = Decoder(self.model, source.tokenizer, pool, answers_prompts=source.taught.form != "text")
        self.scorer = Scorer(source, self.model)
        self._pool_tokens = pool_tokens(source.architecture, precision, memory - self.model.bytes_held)
        self._shared, self._lock = self.scheduler(), threading.Lock()

    def on_device(self) -> Any:
        return tf.device(self._device)

    def scheduler(self) -> Scheduler:
        """There is one pool, so only the latest scheduler may be used."""
        return Scheduler(self.source, self.decoder, self.scorer, self._sizes, self._pool_tokens)

    def write(self, requests: Sequence[Request], decode_steps: int = MAX_DECODE_STEPS) -> Iterator[Request]:
        """Yield each request whenever it has grown, by about `decode_steps` tokens. Calls may overlap."""
        told = {request: 0 for request in requests if not request.finish_reason}
        self._shared.waiting.extend(told)
        try:
            while told:
                with self._lock, self.on_device():
                    self._shared.step(decode_steps)
                for request in [each for each in told if each.finish_reason or len(each.drawn) > told[each]]:
                    told[request] = len(request.drawn)
                    if request.finish_reason:
                        del told[request]
                    yield request
            with self._lock, self.on_device():
                self._shared.release_if_idle()
        finally:
            for request in told:
                request.finish_reason = request.finish_reason or "cancelled"

    def finish(self, requests: Sequence[Request], title: str | None = None) -> None:
        """With a `title`, its progress is shown."""
        finished = (request for request in self.write(requests) if request.finish_reason)
        with console.progress(title, len(requests)) if title else contextlib.nullcontext(lambda *_: None) as show:
            for done, _ in enumerate(finished, 1):
                show(done, f"{done} of {len(requests)} samples")

    def prompt_logprobs(self, request: Request) -> list[Logprob]:
        with self._lock, self.on_device():
            return self.scorer.of_prompt(request)

    def score(self, asked: Sequence[tuple[Asked, Sequence[int] | np.ndarray]]) -> np.ndarray:
        with self._lock, self.on_device():
            return self.scorer.score(asked)
