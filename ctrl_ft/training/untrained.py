"""Give a start of their own to the tokens that a text uses and its base model never learned, such as GPT-2's tab.

Tokens that pretraining never saw end up with all but the same vector. Teaching one of them would teach them all, and
the model would write " RandomRedditor" for a tab.
"""

import numpy as np

from ctrl_ft.tokenizers.byte_level import BYTE_SPELLING
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.pretrained import Pretrained

_NEVER_IN_TEXT = BYTE_SPELLING[0xFF], "<0xFF>"  # UTF-8 has no such byte, so its token shows where the unseen ones lie.
_NEAR = 0.25  # Of the usual distance. In GPT-2 they lie within 0.12 of it, and tokens that were learned past 0.55.
_SAMPLE, _SPREAD = 1024, 0.7


def fresh_rows(base: Pretrained, used: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """New rows for those of the `used` ids that need them, in the form that `checkpoint.with_rows` takes."""
    tokenizer = base.tokenizer
    unseen = [tokenizer.vocabulary[piece] for piece in _NEVER_IN_TEXT if piece in tokenizer.vocabulary]
    if tokenizer.kind == "ctrl" or not unseen:
        return {}
    replacements: dict[str, np.ndarray] = {}
    random = np.random.default_rng([seed, 3])
    others = random.integers(len(tokenizer), size=_SAMPLE)
    for name in ["embedding"] if base.architecture.tied else ["embedding", "softmax"]:
        table = base.weights[name]
        distances, usual = (np.linalg.norm(table[ids] - table[unseen[-1]], axis=1) for ids in (used, others))
        if not len(ids := used[distances < _NEAR * np.median(usual)]):
            continue
        # White space starts near the space, and the rest near the mean. Each differs from it as real tokens differ.
        mean = table[others].mean(axis=0)
        space = table[tokenizer.encode(" ", continues=True)[0]]
        centres = np.array([space if tokenizer.decode([index], after="a").isspace() else mean for index in ids])
        offsets = random.normal(0, _SPREAD / np.sqrt(_SAMPLE), (len(ids), _SAMPLE)) @ (table[others] - mean)
        replacements |= dict(zip(checkpoint.row_keys(name), (ids, (centres + offsets).astype(np.float32)), strict=True))
    return replacements
