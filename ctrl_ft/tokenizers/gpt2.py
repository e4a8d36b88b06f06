"""GPT-2's byte-level BPE, on tiktoken. Without merges it is the byte tokenizer of models built from scratch."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import tiktoken

from ctrl_ft.tokenizers.base import Ids, Tokenizer

END_OF_TEXT = "<|endoftext|>"
_WORD = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

# The vocabulary spells each byte as a visible character: itself where it is one, else one from U+0100 on.
_INVISIBLE = [*range(33), *range(127, 161), 173]
BYTE_SPELLING = [chr(256 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte) for byte in range(256)]
_UNSPELL = {ord(character): byte for byte, character in enumerate(BYTE_SPELLING)}


def piece_bytes(piece: str) -> bytes:
    return piece.translate(_UNSPELL).encode("latin-1", errors="replace")


class Gpt2Tokenizer(Tokenizer):
    kind = "gpt2"

    def __init__(self, vocabulary: dict[str, int], merges: Sequence[tuple[str, str]]) -> None:
        super().__init__(vocabulary, merges)
        self.end_of_text = vocabulary.get(END_OF_TEXT)
        # tiktoken merges in the order of its own ids, so number the pieces by merge and translate back.
        ranked = list(dict.fromkeys([*BYTE_SPELLING, *(left + right for left, right in merges)]))
        self._ids = np.array([vocabulary[piece] for piece in ranked], np.int32)
        ranks = {piece_bytes(piece): rank for rank, piece in enumerate(ranked)}
        self._encoding = tiktoken.Encoding("model", pat_str=_WORD, mergeable_ranks=ranks, special_tokens={})

    @classmethod
    def of_bytes(cls) -> Self:
        return cls({piece: index for index, piece in enumerate([*BYTE_SPELLING, END_OF_TEXT])}, [])

    def encode(self, text: str) -> Ids:
        return self._ids[self._encoding.encode_ordinary(text)]

    def decode(self, ids: Sequence[int] | Ids, after: str = "") -> str:
        spelled = "".join(self.pieces[index] for index in ids if index != self.end_of_text)
        return piece_bytes(spelled).decode(errors="replace")
