"""Split a text into the sentences to rewrite and the gaps between them, in time that is linear in its length."""

import regex

from ctrl_ft.text import words

_BLOCK_TAG = r"</?(?:br|hr|p|div|li|[ou]l|t[dhr]|h[1-6])\b[^<>]{0,200}>"
_WIDE_STOP = r"[\u3002\uff01\uff1f]\u300d?+"  # Chinese and Japanese put no space after it.
_GAP = regex.compile(rf"(?P<tags>\s*+(?:{_BLOCK_TAG}\s*+)++)|\s++|(?<={_WIDE_STOP})(?!\u300d)", regex.IGNORECASE)
_MARKER = regex.compile(r"(?:[-*+>\u2022]|#{1,6}|\d{1,3}[.)])[^\S\n]++")  # Of a list, a quotation or a heading.
_ENDS_IN_A_STOP = regex.compile(rf"(?:[.!?\u061f\u0964][\"')\u201d]{{0,3}}|{_WIDE_STOP})\Z")
_ENDS_IN_AN_ABBREVIATION = regex.compile(r"(?:\b(?:\p{L}|\p{Lu}\p{Ll}|Mrs|Prof|vs|approx)\.|\.\.)\Z")
_LOOK_BACK = 8  # Characters before a gap, which tell whether it ends a sentence.
_WRAPPED_LINE = 50  # Characters. A shorter line was ended on purpose.
_FRAGMENT_WORDS = 3


def _ends_a_sentence(text: str, gap: "regex.Match[str]", line_start: int) -> bool:
    before = text[max(0, gap.start() - _LOOK_BACK) : gap.start()]
    goes_on_in_small_letters = text[gap.end() : gap.end() + 1].islower()
    if gap["tags"] or gap.start() == 0 or gap.end() == len(text):
        return True
    if "\n" in gap[0]:
        is_wrapped = gap[0].count("\n") == 1 and gap.start() - line_start >= _WRAPPED_LINE and goes_on_in_small_letters
        if not is_wrapped:
            return True
    if before.endswith("etc."):
        return not goes_on_in_small_letters
    return bool(_ENDS_IN_A_STOP.search(before)) and not _ENDS_IN_AN_ABBREVIATION.search(before)


def _past_a_marker(text: str, line_start: int) -> int:
    marker = _MARKER.match(text, line_start)
    return marker.end() if marker else line_start


def split(text: str) -> list[str]:
    """Split a text into sentences, at the even indices, and the gaps between them, at the odd ones.

    A gap holds white space, the HTML tags of blocks, and the marker of a list's item. A line break ends a sentence,
    unless it only wraps a long line.
    """
    start = _past_a_marker(text, 0)
    parts = ["", text[:start]] if start else []
    line_start = 0
    for gap in _GAP.finditer(text):
        if gap.start() < start:
            continue
        begins_a_line = "\n" in gap[0] or gap.start() == 0
        if _ends_a_sentence(text, gap, line_start):
            end = _past_a_marker(text, gap.end()) if begins_a_line else gap.end()
            parts += [text[start : gap.start()], text[gap.start() : end]]
            start = end
        if begins_a_line:
            line_start = gap.end()
    return [*parts, text[start:]]


def on_one_line(sentence: str) -> str:
    """The sentence with a single space in place of each run of white space."""
    return " ".join(sentence.split())


def sentences(text: str) -> list[str]:
    """The sentences of a text that have a letter or a digit, each on one line."""
    return [on_one_line(part) for part in split(text)[::2] if words.letters(part)]


def is_fragment(sentence: str) -> bool:
    """Whether a sentence is only a few words with no stop, as a greeting, a signature or a heading is."""
    return len(words.split(sentence)) <= _FRAGMENT_WORDS and not _ENDS_IN_A_STOP.search(sentence[-_LOOK_BACK:])


def wrapped_like(source: str, rewrite: str) -> str:
    """The rewrite with the line breaks of its source, each after about the same share of the words."""
    old = regex.split(r"(\s+)", source)
    new = regex.split(r"(\s+)", rewrite)
    breaks = [at for at in range(1, len(old), 2) if "\n" in old[at]]
    spaces = list(range(1, len(new), 2))
    for at in breaks[: len(spaces)]:
        nearest = min(spaces, key=lambda space: abs(space / len(new) - at / len(old)))
        spaces.remove(nearest)
        new[nearest] = old[at]
    return "".join(new)
