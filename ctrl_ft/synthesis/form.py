"""Faults that show in the form of a sample alone. What is usual in the real rows of its codes is no fault."""

import collections
import unicodedata
from collections.abc import Sequence

import regex

from ctrl_ft.control.conditions import Condition, Labelled
from ctrl_ft.inference.requests import Request
from ctrl_ft.text import words

_RARE_SHARE = 0.02  # A trait that at most this share of the real rows have is a fault in a sample.
_UNPRINTABLE = regex.compile("[\x00-\x08\x0b-\x1f\ufffd]")
_RUN_TOGETHER = regex.compile(r"\p{Ll}{2}[.!?]?[\p{Lu}¿¡]")  # As in "AllThe", where a model has begun its text again.

_RUNS_TOGETHER = "runs together"
_HAS_LINES = "has several lines"
_HAS_AN_OPEN_QUOTE = "has an open quote"
_GARBLED = frozenset({_RUNS_TOGETHER, _HAS_LINES, _HAS_AN_OPEN_QUOTE})


def _opening(text: str) -> str:
    """Return the Unicode category of a text's first character, such as that of capitals."""
    return unicodedata.category(text.lstrip()[0])


def _traits(text: str) -> set[str]:
    """The ways in which a text looks garbled."""
    found = {
        _RUNS_TOGETHER: _RUN_TOGETHER.search(text) is not None,
        _HAS_LINES: "\n" in text.strip(),
        _HAS_AN_OPEN_QUOTE: text.count('"') % 2 == 1,
    }
    return {trait for trait, is_there in found.items() if is_there}


def _usual(texts: Sequence[str]) -> set[str]:
    """The traits and the openings that are not rare among these texts."""
    counts = collections.Counter(each for text in texts for each in (*_traits(text), _opening(text)))
    return {each for each, count in counts.items() if count > _RARE_SHARE * len(texts)}


class Form:
    """What the real rows look like, over all and for each code."""

    def __init__(self, real: Sequence[Labelled]) -> None:
        texts_by_code = collections.defaultdict[str, list[str]](list)
        for row in real:
            for code in row.codes:
                texts_by_code[code].append(row.text)
        self._usual = _usual([row.text for row in real])
        self._usual_by_code = {code: _usual(texts) for code, texts in texts_by_code.items()}
        self._mixed_case_words = {word for row in real for word in words.split(row.text) if _RUN_TOGETHER.search(word)}

    def _without_known_words(self, request: Request) -> str:
        """A sample's text without the phrases that it must include, and without real rows' words such as PayPal."""
        text = request.text
        for phrase in request.settings.must_include:
            text = text.replace(phrase, " ")
        return words.WORD.sub(lambda word: " " if word[0] in self._mixed_case_words else word[0], text)

    def fault(self, condition: Condition, request: Request) -> str | None:
        """Return the reason to reject a sample for its form, or None."""
        settings = request.settings
        if not words.letters(request.text):
            return "empty"
        if request.finish_reason != "stop" or not request.is_valid:
            return "cut off"
        if _UNPRINTABLE.search(request.text):
            return "garbled"
        if settings.json_schema or settings.regex:  # The user has said what form a row has.
            return None

        usual = self._usual.union(*(self._usual_by_code.get(code, ()) for code in condition))
        has_real_rows = bool(self._usual)
        faults = _GARBLED if has_real_rows and not settings.stop else {_RUNS_TOGETHER}
        if (_traits(self._without_known_words(request)) & faults) - usual:
            return "garbled"
        begins_as_asked = request.text.lstrip().startswith(settings.must_include)
        if has_real_rows and _opening(request.text) not in usual and not begins_as_asked:
            return "with an unusual first character"
        return None
