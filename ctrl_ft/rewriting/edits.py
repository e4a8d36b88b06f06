"""Compare a sentence with its rewrite, word by word."""

import difflib

import regex

from ctrl_ft.text import words

_PIECE = regex.compile(rf"\s*+(?:{words.WORD.pattern}|\S)|\s+", regex.VERSION1)

Changes = list[tuple[str, str]]  # Pieces of text, each after "kept", "removed" or "added".


def share_kept(before: str, after: str) -> float:
    """The share of the two texts' words that they have in common, in order, from 0 to 1."""
    old = words.split(words.folded(before))
    new = words.split(words.folded(after))
    return difflib.SequenceMatcher(None, old, new, autojunk=False).ratio()


def changes(before: str, after: str) -> Changes:
    """A word-level diff of two sentences."""
    if before == after:
        return [("kept", before)] if before else []
    old = _PIECE.findall(before)
    new = _PIECE.findall(after)
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    pieces = []
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        was = "".join(old[old_start:old_end])
        now = "".join(new[new_start:new_end])
        pieces += [("kept", now)] if kind == "equal" else [("removed", was), ("added", now)]
    return [(kind, text) for kind, text in pieces if text]
