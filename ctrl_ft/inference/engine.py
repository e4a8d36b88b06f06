"""A model loaded on a device, ready to write and to score."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ctrl_ft.inference.batch import Batch
from ctrl_ft.inference.decoder import Decoder
from ctrl_ft.inference.requests import Request
from ctrl_ft.inference.scoring import Scorer
from ctrl_ft.model.layers import Setup
from ctrl_ft.model.transformer import Transformer
from ctrl_ft.weights.pretrained import Pretrained


class Engine:
    def __init__(
        self, source: Pretrained, precision: str = "float32", int8: bool = False, device: str | None = None
    ) -> None:
        self.source, self._device = source, device
        with self.on_device():
            self.model = Transformer(source.architecture, Setup(source.weights, precision, int8=int8))
        self.decoder, self.scorer = Decoder(self.model, source.tokenizer), Scorer(source, self.model)

    def on_device(self) -> Any:
        return tf.device(self._device)

    def batch(self, burst: int) -> Batch:
        return Batch(self.source, self.decoder, burst)

    def write(self, requests: Sequence[Request], burst: int = 32) -> Iterator[Request]:
        """Yield each request whenever it has grown, by up to `burst` tokens."""
        batch = self.batch(burst)
        batch.waiting.extend(requests)
        while batch:
            with self.on_device():
                grown = batch.step()
            yield from grown

    def score(self, asked: Sequence[tuple[str | None, Sequence[int] | np.ndarray]]) -> np.ndarray:
        with self.on_device():
            return self.scorer.score(asked)
