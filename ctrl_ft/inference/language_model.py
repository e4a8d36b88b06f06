"""What the decoder and the scorer need of a model. A `Transformer` has it, and so has one that LiteRT runs."""

from typing import Protocol

import tensorflow as tf

from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.cache import KVCache


class Softmax(Protocol):
    def logits(self, hidden: tf.Tensor) -> tf.Tensor:
        """Map `[tokens, width]` hidden states to `[tokens, vocabulary]` logits."""


class LanguageModel(Protocol):
    architecture: Architecture
    precision: str

    @property
    def softmax(self) -> Softmax: ...

    @property
    def bytes_held(self) -> int:
        """The memory that the loaded weights take."""

    def hidden(self, ids: tf.Tensor, positions: tf.Tensor | None = None, *, cache: KVCache | None = None) -> tf.Tensor:
        """Map `[batch, length]` ids to final `[batch, length, width]` hidden states, updating any `cache`."""
