"""Control codes as other tools see them: special tokens, and for each code the text that spells them."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from ctrl_ft.control.conditions import JOIN, Condition
from ctrl_ft.tokenizers.loading import CODE_TOKEN
from ctrl_ft.weights.pretrained import Pretrained

_MOST_COMBINATIONS = 256  # With more than this, an export lists only the single codes.


def added_tokens(model: Pretrained) -> dict[int, str]:
    """The special tokens that an export adds to the tokenizer, by id: one for each row past the tokenizer's own.

    Those are the codes' rows, and any that pad the vocabulary. Without names for the padding, a tokenizer would give
    its ids to the codes.
    """
    end = model.architecture.vocabulary + model.architecture.code_rows
    return {index: CODE_TOKEN.format(index) for index in range(len(model.tokenizer), end)}


def spell(model: Pretrained, ids: Sequence[int]) -> str:
    """The text of token ids in an export's tokenizer, where each of the codes' ids is a special token."""
    pieces = model.tokenizer.pieces
    return "".join(pieces[index] if index < len(pieces) else CODE_TOKEN.format(index) for index in ids)


def text_of(model: Pretrained, condition: Condition) -> str:
    """The text to put before a prompt to generate under these codes, less any start token that the tokenizer adds."""
    tokenizer = model.tokenizer
    ids = model.codes.for_generation.window(condition)
    text = spell(model, ids[len(tokenizer.beginning) :])
    if tokenizer.kind == "ctrl":  # CTRL's codes are words, so a space follows them.
        return text + " "
    return text


def in_a_chat(model: Pretrained) -> Pretrained:
    """The model with the codes that its chat template should use.

    A model that rewrites loses its distilled codes, since rewriting is trained under the plain ones.
    """
    if not model.taught.rewrites:
        return model
    plain = dataclasses.replace(model.codes, distilled={})
    return dataclasses.replace(model, stored_codes=plain)


def texts(model: Pretrained) -> dict[str, str]:
    """The text to put before a prompt for each code, and for each combination of the columns' codes if they are few."""
    conditions: dict[str, Condition] = {}
    choices = [column.codes for column in model.codes.columns.values() if column.codes]
    if choices and math.prod(map(len, choices)) <= _MOST_COMBINATIONS:
        conditions = {JOIN.join(combination): combination for combination in itertools.product(*choices)}
    conditions |= {name: (name,) for name in model.codes.prefixes}
    return {name: text_of(model, condition) for name, condition in conditions.items()}
