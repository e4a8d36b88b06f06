"""Control codes as other tools see them: special tokens, and a text for each code that spells its own."""

from pathlib import Path

import numpy as np

from ctrl_ft.storage import files
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.tokenizers.loading import CODE_TOKEN
from ctrl_ft.weights.pretrained import Pretrained


def added_tokens(model: Pretrained) -> dict[int, str]:
    """Rows that only pad the vocabulary need names too, or a tokenizer would give their ids to the codes."""
    end = model.architecture.vocabulary + model.architecture.code_rows
    return {index: CODE_TOKEN.format(index) for index in range(len(model.tokenizer), end)}


def texts(model: Pretrained) -> dict[str, str]:
    """What to put before a prompt, for each code. It leaves out what the tokenizer puts there by itself."""
    tokenizer, added = model.tokenizer, added_tokens(model)
    gap = tokenizer.gap() if isinstance(tokenizer, HuggingFaceTokenizer) else " "
    return {
        name: "".join(added.get(index) or tokenizer.pieces[index] for index in ids[len(tokenizer.beginning) :]) + gap
        for name, ids in model.codes.prefixes.items()
    }


def save_tokenizer(model: Pretrained, folder: Path) -> None:
    tokenizer, added = model.tokenizer, added_tokens(model)
    if isinstance(tokenizer, HuggingFaceTokenizer):
        tokenizer.with_tokens(added).save(folder)
    else:
        tokenizer.save(folder)
        tokens = {index: {"content": text, "special": True, "normalized": False} for index, text in added.items()}
        settings = {"tokenizer_class": "CTRLTokenizer", "added_tokens_decoder": tokens}
        files.write_json(folder / "tokenizer_config.json", settings)
    ends = dict.fromkeys(("eos_token_id", "pad_token_id"), tokenizer.end_of_text)
    files.write_json(
        folder / "generation_config.json", {"suppress_tokens": [*added, *tokenizer.banned] or None, **ends}
    )


def unlikely_rows(softmax: np.ndarray, count: int) -> np.ndarray:
    """Rows of a softmax for tokens that must not be written. The mean row has the mean logit, far under the best."""
    return np.tile(softmax.mean(axis=0, dtype=np.float64).astype(np.float32), (count, 1))
