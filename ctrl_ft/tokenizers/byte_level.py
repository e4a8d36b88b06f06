"""GPT-2's byte-level BPE, which many later models share."""

from typing import Any

from ctrl_ft.tokenizers.base import Merges

END_OF_TEXT = "<|endoftext|>"

# The vocabulary spells each byte as a visible character: itself where it is one, else one from U+0100 on.
_INVISIBLE = [*range(33), *range(127, 161), 173]
BYTE_SPELLING = [chr(256 + _INVISIBLE.index(byte) if byte in _INVISIBLE else byte) for byte in range(256)]
_UNSPELL = {ord(character): byte for byte, character in enumerate(BYTE_SPELLING)}


def piece_bytes(piece: str) -> bytes:
    """The bytes that a token of a byte-level vocabulary stands for."""
    return piece.translate(_UNSPELL).encode("latin-1", errors="replace")


def describe(vocabulary: dict[str, int], merges: Merges) -> dict[str, Any]:
    """Build the content of a tokenizer.json from GPT-2's bare vocab.json and merges.txt."""
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [],
        "truncation": None,
        "padding": None,
        "normalizer": None,
        "post_processor": None,
        "pre_tokenizer": step,
        "decoder": step,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [list(pair) for pair in merges]},
    }
