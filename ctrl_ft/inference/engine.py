"""A model loaded on a device, ready to write and to score."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ctrl_ft.control.codes import Asked
from ctrl_ft.inference import sizes
from ctrl_ft.inference.decoder import LONGEST_BURST, Decoder
from ctrl_ft.inference.logprobs import Prefix
from ctrl_ft.inference.requests import Logprob, Request
from ctrl_ft.inference.scheduler import Scheduler
from ctrl_ft.inference.scoring import Scorer
from ctrl_ft.model import adapters
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.weights.pretrained import Pretrained


class Engine:
    def __init__(
        self,
        source: Pretrained,
        precision: str = "float32",
        int8: bool = False,
        device: str | None = None,
        compiles: bool = False,
    ) -> None:
        self.source = source = source.with_stored_softmax()
        self._device = device
        self._sizes = sizes.COMPILED if compiles else sizes.PLAIN
        self.model = Transformer(source.architecture, precision)
        self.model.trainable = False
        if int8:
            adapters.quantize(self.model)
        with self.on_device():
            self.model.load(source.weights, compact=int8)
        self.decoder, self.scorer = Decoder(self.model, source.tokenizer), Scorer(source, self.model)

    def on_device(self) -> Any:
        return tf.device(self._device)

    def scheduler(self, burst: int) -> Scheduler:
        return Scheduler(self.source, self.decoder, self._sizes, burst)

    def write(self, requests: Sequence[Request], burst: int = LONGEST_BURST) -> Iterator[Request]:
        """Yield each request whenever it has grown, by up to `burst` tokens."""
        scheduler = self.scheduler(burst)
        scheduler.waiting.extend(requests)
        while scheduler:
            with self.on_device():
                grown = scheduler.step()
            yield from grown

    def finish(self, requests: Sequence[Request]) -> None:
        for _ in self.write(requests):
            pass

    def prompt_logprobs(self, request: Request) -> list[Logprob]:
        prefixes = [Prefix(self.source.codes.window(own), weights.plain) for own, weights in request.mixture.items()]
        with self.on_device():
            counted = [prefix for prefix in prefixes if prefix.weight]
            return self.decoder.logprobs.of_prompt(counted, request.prompt_ids, request.rivals or 0)

    def score(self, asked: Sequence[tuple[Asked, Sequence[int] | np.ndarray]]) -> np.ndarray:
        with self.on_device():
            return self.scorer.score(asked)
