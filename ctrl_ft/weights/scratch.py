"""A model with random weights and a tokenizer of bytes, which needs no download."""

import zlib

import numpy as np

from ctrl_ft.families import FAMILIES
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import ScratchSpec
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.weights.pretrained import Pretrained

_STANDARD_DEVIATION = 0.02  # As in GPT-2.


def random_weight(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """A weight's initial value: ones for a norm's scale, zeros for any other vector, and normal noise for a matrix.

    The noise depends only on the seed and the name, so weights can be made in any order.
    """
    if len(shape) == 1:
        return np.ones(shape, np.float32) if name.endswith(".scale") else np.zeros(shape, np.float32)
    generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
    weight = generator.standard_normal(shape, np.float32)
    weight *= _STANDARD_DEVIATION
    return weight


def build(settings: ScratchSpec) -> Pretrained:
    """An untrained model of the given family and sizes, whose tokens are bytes."""
    tokenizer = HuggingFaceTokenizer.of_bytes()
    family = FAMILIES[settings.family]
    architecture = family.sized(len(tokenizer), settings.context, settings.layers, settings.width, settings.heads)
    shapes = architecture.shapes()

    def read(name: str) -> np.ndarray:
        return random_weight(name, shapes[name], settings.seed)

    return Pretrained(config.SCRATCH, architecture, lambda: tokenizer, lambda: read)
