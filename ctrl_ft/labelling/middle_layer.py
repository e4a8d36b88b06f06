"""The language model's middle layer as a view of a text. It knows tone and style."""

import dataclasses
import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.inference.loading import Use, load_engine
from ctrl_ft.model.architecture import LAYER_EMBEDDING
from ctrl_ft.settings import config
from ctrl_ft.storage import bands
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

_MOST_TOKENS = 512  # Of a text.
_MOST_CHARACTERS = 16 * _MOST_TOKENS  # More than those tokens hold, so the rest need not be tokenized.


def first_half(model: Pretrained) -> Pretrained:
    """The model with only the first half of its blocks, and with no codes and no softmax of its own."""
    whole = model.architecture
    architecture = dataclasses.replace(
        whole, blocks=whole.blocks[: math.ceil(whole.layers / 2)], tied=True, code_rows=0
    )

    def read(name: str) -> np.ndarray:
        weight = model.weights[name]
        rows, *others = architecture.shapes()[name]
        if name == LAYER_EMBEDDING:  # It has columns for each block, and the projection beside it has rows.
            (columns,) = others
            return bands.lazy((rows, columns), np.float32, lambda start, stop: weight[start:stop][:, :columns])
        return weight[:rows]

    return Pretrained(model.name, architecture, lambda: model.tokenizer, lambda: read, stored_codes=Codes())


class MiddleLayer:
    """The view of a text that a language model gives: the mean of its normalized states after half of its blocks.

    Those blocks are loaded, and TensorFlow is imported, only when a text is first read.
    """

    kind: ClassVar[str] = "middle_layer"
    is_standardized: ClassVar[bool] = True  # A few of its features are far larger than the rest.
    novelty_slack: ClassVar[float] = 1.25  # Capitals and punctuation alone move a text far in this view.

    def __init__(self, model: Pretrained, hardware: config.Hardware) -> None:
        self._model = model
        # Every command reads in the same precision, so that a text gets the same probabilities from all of them.
        self._hardware = dataclasses.replace(config.Hardware(**hardware.only(config.Hardware)), precision="auto")
        self._engine: Engine | None = None
        self._loading = threading.Lock()

    def load(self) -> "Engine":
        """Load the first half of the model, unless that is done."""
        with self._loading:
            if self._engine is None:
                self._engine = load_engine(first_half(self._model), self._hardware, Use.READING)
            return self._engine

    def ids(self, text: str) -> list[int]:
        """The tokens of a text that this view reads."""
        return list(self._model.tokenizer.encode(text[:_MOST_CHARACTERS])[:_MOST_TOKENS].tolist())

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        """Return the `[texts, width]` mean states."""
        return self.load().mean_states(list(map(self.ids, texts)))
