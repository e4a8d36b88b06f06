"""Control codes as other tools see them: special tokens, and a text for each code that spells its own."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ctrl_ft.control.conditions import JOIN
from ctrl_ft.storage import files
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.tokenizers.loading import CODE_TOKEN
from ctrl_ft.weights.pretrained import Pretrained

_MOST_COMBINATIONS = 256


def added_tokens(model: Pretrained) -> dict[int, str]:
    """Rows that only pad the vocabulary need names too, or a tokenizer would give their ids to the codes."""
    end = model.architecture.vocabulary + model.architecture.code_rows
    return {index: CODE_TOKEN.format(index) for index in range(len(model.tokenizer), end)}


def spell(model: Pretrained, ids: Sequence[int]) -> str:
    pieces = model.tokenizer.pieces
    return "".join(pieces[index] if index < len(pieces) else CODE_TOKEN.format(index) for index in ids)


def texts(model: Pretrained) -> dict[str, str]:
    """What to put before a prompt, for each code, and for each combination of the columns if those are few.

    It leaves out what the tokenizer puts there by itself.
    """
    tokenizer, codes = model.tokenizer, model.codes
    gap = tokenizer.gap() if isinstance(tokenizer, HuggingFaceTokenizer) else " "
    choices = [column.codes for column in codes.columns.values() if column.codes]
    combined = itertools.product(*choices) if choices and math.prod(map(len, choices)) <= _MOST_COMBINATIONS else []
    conditions = {JOIN.join(c): c for c in combined} | {name: (name,) for name in codes.prefixes}
    return {name: spell(model, codes.window(c)[len(tokenizer.beginning) :]) + gap for name, c in conditions.items()}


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
