"""Control codes as other tools see them: special tokens, and for each code the text that spells them."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from ctrl_ft.control.conditions import JOIN, Condition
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


def text_of(model: Pretrained, condition: Condition) -> str:
    """Without what the tokenizer itself puts before every text. CTRL's codes are words, so a space follows them."""
    tokenizer = model.tokenizer
    return spell(model, model.codes.for_writing.window(condition)[len(tokenizer.beginning) :]) + " " * (
        tokenizer.kind == "ctrl"
    )


def in_a_chat(model: Pretrained) -> Pretrained:
    """The model with the codes that its chat template writes under. Rewriting is learned under the plain ones."""
    plain = dataclasses.replace(model.codes, distilled={})
    return dataclasses.replace(model, stored_codes=plain) if model.taught.rewrites else model


def texts(model: Pretrained) -> dict[str, str]:
    """What to put before a prompt, for each code, and for each combination of the columns if those are few."""
    codes = model.codes
    choices = [column.codes for column in codes.columns.values() if column.codes]
    combined = itertools.product(*choices) if choices and math.prod(map(len, choices)) <= _MOST_COMBINATIONS else []
    conditions = {JOIN.join(c): c for c in combined} | {name: (name,) for name in codes.prefixes}
    return {name: text_of(model, condition) for name, condition in conditions.items()}
