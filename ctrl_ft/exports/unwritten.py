"""Keep the tokens that we never write out of an export's softmax, since few runtimes can be told to suppress them."""

from pathlib import Path

import numpy as np

from ctrl_ft.weights.huggingface import ORIGINAL_ROWS
from ctrl_ft.weights.pretrained import Pretrained

_NEVER = -1e4  # A softmax bias that bans a token, and that float16 can hold.


def ids(model: Pretrained) -> list[int]:
    """The banned special tokens, the rows that pad the vocabulary, and the codes."""
    end = model.architecture.vocabulary + model.architecture.code_rows
    return [*model.tokenizer.banned, *range(len(model.tokenizer), end)]


def bias(model: Pretrained) -> np.ndarray:
    """The softmax's bias over the vocabulary and the codes, for a format that has one."""
    architecture = model.architecture
    own = model.weights["softmax_bias"] if "softmax" in architecture.biases else np.zeros(architecture.vocabulary, "f")
    whole = np.pad(own, (0, architecture.code_rows))
    whole[ids(model)] = _NEVER
    return whole


def softmax(model: Pretrained) -> np.ndarray:
    """The softmax over the vocabulary and the codes, for a format with no bias. Their rows are the mean of the rest.

    No row has a low logit for every state, since it is high for the opposite one. The mean is never the highest.
    """
    own = model.weights["embedding" if model.architecture.tied else "softmax"]
    whole, unwritten = np.pad(own, [(0, model.architecture.code_rows), (0, 0)]), ids(model)
    whole[unwritten] = 0
    whole[unwritten] = whole.sum(axis=0, dtype=np.float64) / (len(whole) - len(unwritten))
    return whole


def save_originals(model: Pretrained, folder: Path, precision: str) -> None:
    """What ctrl-ft needs to undo those. Runtimes would refuse it among the weights."""
    replaced = [index for index in ids(model) if index < model.architecture.vocabulary]
    names = [name for name in ("softmax", "softmax_bias") if name in model.architecture.shapes()]
    if replaced and names:
        rows = {name: model.weights[name][replaced].astype(precision).astype(np.float32) for name in names}
        np.savez(folder / ORIGINAL_ROWS, allow_pickle=False, ids=replaced, **rows)
