"""Keep the tokens that ctrl-ft never generates out of an export's softmax.

Few runtimes can be told to suppress tokens, so the weights themselves have to.
"""

from pathlib import Path

import numpy as np

from ctrl_ft.weights.huggingface import ORIGINAL_ROWS
from ctrl_ft.weights.pretrained import Pretrained

_NEVER = -1e4  # A softmax bias that bans a token, and that float16 can hold.


def ids(model: Pretrained) -> list[int]:
    """The ids that an export must never generate: banned special tokens, the vocabulary's padding, and the codes."""
    end = model.architecture.vocabulary + model.architecture.code_rows
    return [*model.tokenizer.banned, *range(len(model.tokenizer), end)]


def bias(model: Pretrained) -> np.ndarray:
    """A softmax bias, `[vocabulary + code rows]`, that bans the suppressed tokens. It is for formats that have one."""
    architecture = model.architecture
    if "softmax" in architecture.biases:
        own = model.weights["softmax_bias"]
    else:
        own = np.zeros(architecture.vocabulary, np.float32)
    padded = np.pad(own, (0, architecture.code_rows))
    padded[ids(model)] = _NEVER
    return padded


def softmax(model: Pretrained) -> np.ndarray:
    """A softmax matrix, `[vocabulary + code rows, width]`, in which each suppressed token has the others' mean row.

    It is for formats with no bias. No row has a low logit for every hidden state, since it is then high for the
    opposite state. But the mean's logit is never the highest.
    """
    own = model.weights["embedding" if model.architecture.tied else "softmax"]
    padded = np.pad(own, [(0, model.architecture.code_rows), (0, 0)])
    suppressed = ids(model)
    padded[suppressed] = 0  # So that the sum leaves them out.
    padded[suppressed] = padded.sum(axis=0, dtype=np.float64) / (len(padded) - len(suppressed))
    return padded


def save_originals(model: Pretrained, folder: Path, precision: str) -> None:
    """Save the original softmax rows and biases of the suppressed tokens, so that ctrl-ft can restore them.

    They get a file of their own, since runtimes would refuse them among the weights.
    """
    replaced = [index for index in ids(model) if index < model.architecture.vocabulary]
    names = [name for name in ("softmax", "softmax_bias") if name in model.architecture.shapes()]
    if replaced and names:
        # Rounded as the export's other rows are.
        rows = {name: model.weights[name][replaced].astype(precision).astype(np.float32) for name in names}
        np.savez(folder / ORIGINAL_ROWS, allow_pickle=False, ids=replaced, **rows)
