"""A model loaded on a device, ready to write and to score."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ctrl_ft.control.codes import Asked
from ctrl_ft.inference import sizes
from ctrl_ft.inference.decoder import MAX_DECODE_STEPS, Decoder
from ctrl_ft.inference.requests import Logprob, Request
from ctrl_ft.inference.scheduler import Scheduler
from ctrl_ft.inference.scoring import Scorer
from ctrl_ft.model.setup import Setup
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.settings.quantization import Quantization
from ctrl_ft.weights.pretrained import Pretrained


class Engine:
    def __init__(
        self,
        source: Pretrained,
        precision: str = "float32",
        quantization: Quantization = Quantization.NONE,
        device: str | None = None,
        compiles: bool = False,
    ) -> None:
        self.source = source = source.with_stored_softmax()
        self._device = device
        self._sizes = sizes.COMPILED if compiles else sizes.PLAIN
        self.model = Transformer(source.architecture, Setup(precision=precision, quantization=quantization))
        self.model.trainable = False
        with self.on_device():
            self.model.load(source.weights, compact=quantization is not Quantization.NONE)
        self.decoder, self.scorer = Decoder(self.model, source.tokenizer), Scorer(source, self.model)

    def on_device(self) -> Any:
        return tf.device(self._device)

    def scheduler(self, decode_steps: int) -> Scheduler:
        return Scheduler(self.source, self.decoder, self.scorer, self._sizes, decode_steps)

    def write(self, requests: Sequence[Request], decode_steps: int = MAX_DECODE_STEPS) -> Iterator[Request]:
        """Yield each request whenever it has grown, by up to `decode_steps` tokens."""
        scheduler = self.scheduler(decode_steps)
        scheduler.waiting.extend(requests)
        while scheduler:
            with self.on_device():
                grown = scheduler.step()
            yield from grown

    def finish(self, requests: Sequence[Request]) -> None:
        for _ in self.write(requests):
            pass

    def prompt_logprobs(self, request: Request) -> list[Logprob]:
        with self.on_device():
            return self.scorer.of_prompt(request)

    def score(self, asked: Sequence[tuple[Asked, Sequence[int] | np.ndarray]]) -> np.ndarray:
        with self.on_device():
            return self.scorer.score(asked)
