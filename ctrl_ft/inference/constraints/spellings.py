"""The bytes that each token of a vocabulary adds to a text."""

import functools

from ctrl_ft.tokenizers.base import Tokenizer


@functools.lru_cache(2)
def spellings(tokenizer: Tokenizer) -> list[bytes]:
    """Return the bytes of each token, by id. They may be only part of a character.

    End tokens, and tokens that are never generated, have none.
    """
    silent = {*tokenizer.banned, *tokenizer.ends}
    return [b"" if index in silent else tokenizer.spelling(index) for index in range(len(tokenizer))]
