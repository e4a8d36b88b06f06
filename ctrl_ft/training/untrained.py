"""Give new embeddings to the tokens that a text uses and its base model never learned, such as GPT-2's tab.

Tokens that pretraining never saw end up with nearly the same vector. Training one of them would train them all, and
the model would generate " RandomRedditor" for a tab.
"""

import numpy as np

from ctrl_ft.tokenizers.byte_level import BYTE_SPELLING
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.pretrained import Pretrained

_NEVER_IN_TEXT = BYTE_SPELLING[0xFF], "<0xFF>"  # UTF-8 has no such byte, so its token shows where the unseen ones lie.
_NEAR = 0.25  # Of the usual distance. In GPT-2 they lie within 0.12 of it, and tokens that were learned past 0.55.
_SAMPLE = 1024  # Random tokens, which show the usual distance, the mean and the covariance.
_SPREAD = 0.7  # Of the new rows around their centres, as a share of the spread of real tokens.


def fresh_rows(base: Pretrained, used: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """New embedding and softmax rows for those of the `used` token ids that the base never learned.

    They are in the form that `checkpoint.with_rows` takes.
    """
    tokenizer = base.tokenizer
    unseen = [tokenizer.vocabulary[piece] for piece in _NEVER_IN_TEXT if piece in tokenizer.vocabulary]
    if tokenizer.kind == "ctrl" or not unseen:
        return {}
    replacements: dict[str, np.ndarray] = {}
    random = np.random.default_rng([seed, 3])
    sample = random.integers(len(tokenizer), size=_SAMPLE)
    names = ["embedding"] if base.architecture.tied else ["embedding", "softmax"]
    for name in names:
        table = base.weights[name]
        distances = np.linalg.norm(table[used] - table[unseen[-1]], axis=1)
        usual_distance = np.median(np.linalg.norm(table[sample] - table[unseen[-1]], axis=1))
        ids = used[distances < _NEAR * usual_distance]
        if not len(ids):
            continue
        # White space starts near the space, and the rest near the mean. Each differs from it as real tokens differ.
        mean = table[sample].mean(axis=0)
        space = table[tokenizer.encode(" ", continues=True)[0]]
        centres = np.array([space if tokenizer.decode([index], after="a").isspace() else mean for index in ids])
        mixtures = random.normal(0, _SPREAD / np.sqrt(_SAMPLE), (len(ids), _SAMPLE))
        offsets = mixtures @ (table[sample] - mean)
        ids_key, rows_key = checkpoint.row_keys(name)
        replacements[ids_key] = ids
        replacements[rows_key] = (centres + offsets).astype(np.float32)
    return replacements
