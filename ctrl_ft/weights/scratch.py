"""A model with random weights and a tokenizer of bytes, which needs no download."""

import zlib

import numpy as np

from ctrl_ft.families import FAMILIES
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import ScratchSpec
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.weights.pretrained import Pretrained


def random_weight(name: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    if len(shape) == 1:
        return np.full(shape, name.endswith(".scale"), np.float32)
    weight = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
    weight *= 0.02
    return weight


def build(settings: ScratchSpec) -> Pretrained:
    tokenizer = HuggingFaceTokenizer.of_bytes()
    sizes = len(tokenizer), settings.context, settings.layers, settings.width, settings.heads
    architecture = FAMILIES[settings.family].sized(*sizes)
    shapes = architecture.shapes()

    def read(name: str) -> np.ndarray:
        return random_weight(name, shapes[name], settings.seed)

    return Pretrained(config.SCRATCH, architecture, lambda: tokenizer, lambda: read)
