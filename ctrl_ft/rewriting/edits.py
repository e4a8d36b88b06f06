"""Sentences, and what a rewrite has kept of one."""

import difflib

import regex

from ctrl_ft.text import words

_ABBREVIATION = r"\b(?:\p{L}|\p{Lu}\p{Ll}|Mrs|Prof|vs)\."
_AFTER_A_STOP = rf"(?<=[.!?\u061f\u0964][\"')\u201d]*)(?<!{_ABBREVIATION}|\.\.)\s+|(?<=[\u3002\uff01\uff1f]\u300d?+)\s*"
_BETWEEN = regex.compile(rf"(^\s+|\s+$|{_AFTER_A_STOP}|(?<!\s)[^\S\n]*\n(?![^\S\n]*\p{{Ll}})\s*)")
_NUMBER = regex.compile(r"\d+(?:[.,:]\d+)*")
_CAPITALIZED = regex.compile(r"\p{Lu}\p{Ll}.*")
_PIECE = regex.compile(rf"\s*(?:{words.WORD.pattern}|\S)|\s+", regex.VERSION1)
_FEW_WORDS = 4


def sentences(text: str) -> list[str]:
    """In turns, a sentence and the white space after it. A line that goes on in small letters is only wrapped."""
    return _BETWEEN.split(text)


def names_and_numbers(sentence: str) -> set[str]:
    """A name is a capitalized word after the first, unless most words are, as in a heading."""
    later = words.split(sentence)[1:]
    names = list(filter(_CAPITALIZED.fullmatch, later))
    return {*_NUMBER.findall(sentence), *(names if 3 * len(names) <= 2 * len(later) else ())}


def _matched(before: str, after: str) -> tuple[int, int, int]:
    """The counts of the words and marks that both have in the same order, and of those of each."""
    old, new = (words.tokens(words.folded(text)) for text in (before, after))
    return (
        sum(block.size for block in difflib.SequenceMatcher(None, old, new, False).get_matching_blocks()),
        len(old),
        len(new),
    )


def share_kept(before: str, after: str) -> float:
    matched, old, new = _matched(before, after)
    return 2 * matched / (old + new) if old + new else 1.0


def changes(before: str, after: str) -> list[tuple[str, str]]:
    """Both texts in pieces, word by word. Each piece is "kept", "removed" or "added"."""
    old, new = _PIECE.findall(before), _PIECE.findall(after)
    pieces = []
    for kind, *bounds in difflib.SequenceMatcher(None, old, new, False).get_opcodes():
        was, now = "".join(old[slice(*bounds[:2])]), "".join(new[slice(*bounds[2:])])
        pieces += [("kept", now)] if kind == "equal" else [("removed", was), ("added", now)]
    return [piece for piece in pieces if piece[1]]


def lost(before: str, after: str) -> str | None:
    """How a rewrite fails to keep the content of a sentence, if it does."""
    if missing := names_and_numbers(before) - {*_NUMBER.findall(after), *words.split(after)}:
        return f"it drops {', '.join(sorted(missing))}"
    if added := {*_NUMBER.findall(after)} - {*_NUMBER.findall(before)}:
        return f"it adds the number {min(added)}"
    matched, old, new = _matched(before, after)
    is_another = max(old, new) - matched > max(_FEW_WORDS, old / 2) or not words.letters(after)
    return "it keeps too little of the text" if is_another else None
