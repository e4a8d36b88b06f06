"""What each token of a vocabulary writes."""

import functools

from ctrl_ft.tokenizers.base import Tokenizer


@functools.lru_cache(2)
def spellings(tokenizer: Tokenizer) -> list[bytes]:
    """One may be only part of a character. Those of end tokens, and of tokens that are never written, are empty."""
    unwritten = {*tokenizer.banned, *tokenizer.ends}
    return [b"" if index in unwritten else tokenizer.spelling(index) for index in range(len(tokenizer))]
