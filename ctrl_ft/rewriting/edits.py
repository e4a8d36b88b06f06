"""Sentences, and what a rewrite has kept of one."""

import difflib

import regex

from ctrl_ft.text import words

_ABBREVIATION = r"\b(?:\p{L}|\p{Lu}\p{Ll}|Mrs|Prof|vs)\."
_AFTER_A_STOP = rf"(?<=[.!?\u061f\u0964][\"')\u201d]*)(?<!{_ABBREVIATION}|\.\.)\s+"
_AFTER_A_WIDE_STOP = r"(?<=[\u3002\uff01\uff1f]\u300d?+)\s*"  # Chinese and Japanese put no space after it.
_LINE_BREAK = r"(?<!\s)[^\S\n]*\n(?![^\S\n]*\p{Ll})\s*"  # Unless the next line goes on in small letters.
_BETWEEN = regex.compile(rf"(^\s+|\s+$|{_AFTER_A_STOP}|{_AFTER_A_WIDE_STOP}|{_LINE_BREAK})")
_NUMBER = regex.compile(r"\d+(?:[.,:]\d+)*")
_CAPITALIZED = regex.compile(r"\p{Lu}\p{Ll}.*")
_PIECE = regex.compile(rf"\s*(?:{words.WORD.pattern}|\S)|\s+", regex.VERSION1)
_FEW_WORDS = 4  # A rewrite may always change this many, however short the sentence.


def sentences(text: str) -> list[str]:
    """Split a text into sentences, at the even indices, and the white space between them, at the odd ones.

    A line break ends a sentence, unless the next line goes on in small letters.
    """
    return _BETWEEN.split(text)


def names_and_numbers(sentence: str) -> set[str]:
    """A sentence's numbers, and its capitalized words after the first, unless most are so, as in a heading."""
    numbers = set(_NUMBER.findall(sentence))
    later = words.split(sentence)[1:]
    names = list(filter(_CAPITALIZED.fullmatch, later))
    is_heading = 3 * len(names) > 2 * len(later)
    return numbers if is_heading else numbers.union(names)


def _matched(before: str, after: str) -> tuple[int, int, int]:
    """Three counts of words and marks: those that both texts have in the same order, those before, and those after."""
    old = words.tokens(words.folded(before))
    new = words.tokens(words.folded(after))
    blocks = difflib.SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks), len(old), len(new)


def share_kept(before: str, after: str) -> float:
    """The share of the two texts' words and marks that they have in common, in order, from 0 to 1."""
    matched, old, new = _matched(before, after)
    return 2 * matched / (old + new) if old + new else 1.0


def changes(before: str, after: str) -> list[tuple[str, str]]:
    """A word-level diff of two texts, as pairs of "kept", "removed" or "added" and a piece of text."""
    old = _PIECE.findall(before)
    new = _PIECE.findall(after)
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    pieces = []
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        was = "".join(old[old_start:old_end])
        now = "".join(new[new_start:new_end])
        pieces += [("kept", now)] if kind == "equal" else [("removed", was), ("added", now)]
    return [(kind, text) for kind, text in pieces if text]


def lost(before: str, after: str) -> str | None:
    """A phrase that says how a rewrite fails to keep the content of a sentence, or None if it keeps it."""
    numbers = set(_NUMBER.findall(after))
    if missing := names_and_numbers(before).difference(numbers, words.split(after)):
        return f"it drops {', '.join(sorted(missing))}"
    if added := numbers.difference(_NUMBER.findall(before)):
        return f"it adds the number {min(added)}"
    matched, old, new = _matched(before, after)
    changed = max(old, new) - matched
    if changed > max(_FEW_WORDS, old / 2) or not words.letters(after):
        return "it keeps too little of the text"
    return None
