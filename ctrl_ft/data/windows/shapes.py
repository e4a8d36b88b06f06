"""Sort a vocabulary into shape classes, such as "starts a word with a Latin capital".

A withheld token is trained only on its class, so a model learns that a name goes there, and never which.
"""

import unicodedata
from collections.abc import Container

import numpy as np
import regex

from ctrl_ft.text import words
from ctrl_ft.tokenizers.base import Tokenizer

# A token's leading marks and spaces, and its first letter, digit or stray byte.
_PARTS = regex.compile(r"(?P<before>[^\p{L}\p{M}\p{N}\p{Surrogate}]*)(?P<first>.?)", regex.DOTALL)
_FIRST_LEAD_BYTE = "\udcc0"  # As "surrogateescape" decodes it. The bytes below it continue a character.


def _kind_of(character: str) -> str:
    """The script and case of a character. A byte that only begins one tells its script, and is a kind of its own."""
    category = unicodedata.category(character)
    if category == "Cs":
        return "continuation" if character < _FIRST_LEAD_BYTE else character
    script = unicodedata.name(character, "").partition(" ")[0]
    return f"{script} {category}"


def _shape_of(spelling: str, common: Container[str]) -> tuple[object, ...]:
    """A key that is equal for the tokens of one shape class. `common` holds the words that are never withheld."""
    parts = _PARTS.match(spelling)
    assert parts
    # Punctuation names nobody. Unless it is kept exact, a model learns to put any mark for the @ of a handle.
    opening = parts["before"]
    if not parts["first"]:
        return (opening,)
    ends_a_word = spelling.endswith(" ")  # CTRL's tokens have their space after them.
    # Were common words in a name's class, the model would satisfy the loss with them, and generate no other words.
    is_whole = opening == " " or ends_a_word or spelling.istitle()
    is_common = is_whole and len(spelling) > 1 and words.folded(spelling.strip()) in common
    return opening, _kind_of(parts["first"]), ends_a_word, is_common


def shape_classes(tokenizer: Tokenizer, common: Container[str], size: int) -> np.ndarray:
    """The class of each of a model's `size` token ids. Special tokens, and ids that spell nothing, are in class 0."""
    numbers: dict[tuple[object, ...], int] = {}
    classes = np.zeros(size, np.int32)
    for token in range(min(size, len(tokenizer))):
        if token not in tokenizer.special and token not in tokenizer.ends:
            shape = _shape_of(tokenizer.spelling(token).decode(errors="surrogateescape"), common)
            classes[token] = numbers.setdefault(shape, len(numbers) + 1)
    return classes
