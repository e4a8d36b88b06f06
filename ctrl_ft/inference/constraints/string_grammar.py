"""The strings of a tool call that is not written in JSON, as terminals in llguidance's Lark syntax."""

from collections.abc import Callable

import llguidance

from ctrl_ft.inference.constraints import notation, schemas
from ctrl_ft.inference.constraints.references import Schema
from ctrl_ft.tokenizers.template import literal

_ANYTHING = "(?s:.*)"
_LONGEST_BESIDE_A_NEGATION = 200  # A greater maxLength can exhaust the lexer, and is left to the check at the end.
_DATE = "[0-9]{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12][0-9]|3[01])"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[-+]{_CLOCK})"
_FORMATS = {  # Any other is left to the check at the end.
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def regex(pattern: str) -> str:
    """Write a regex as a terminal."""
    return f"/{llguidance.regex_to_lark(pattern, '')}/"


def all_of(terminals: list[str]) -> str:
    """Write a terminal that matches what all of these match."""
    return f"({' & '.join(terminals)})"


def searching(pattern: str) -> str:
    """Write a schema's `pattern` as a terminal for the whole string. Any string matches if it cannot be enforced."""
    is_anchored_first = pattern.replace("(?:", "(").lstrip("(").startswith("^")
    is_anchored_last = pattern.rstrip(")").endswith("$") and not pattern.rstrip(")").endswith(r"\$")
    before = "" if is_anchored_first else _ANYTHING
    after = "" if is_anchored_last else _ANYTHING
    terminal = regex(f"{before}(?:{schemas.with_ascii_digits(pattern)}){after}")
    error = llguidance.LLMatcher.validate_grammar(f"start: {terminal}")
    return regex(_ANYTHING) if error else terminal


def _conditions(shape: Schema, quote: str | None = None) -> list[str]:
    """Return the terminals that the text of a string must all match. In one of Python's quotes, it has escapes."""
    found = []
    if "minLength" in shape:
        character = notation.CHARACTERS[quote] if quote else "(?s:.)"
        found.append(regex(f"{character}{{{int(shape['minLength'])},}}"))
    if "maxLength" in shape:
        character = notation.ONE_CHARACTER if quote else "(?s:.)"
        found.append(regex(f"{character}{{0,{int(shape['maxLength'])}}}"))
    if "pattern" in shape:
        found.append(searching(shape["pattern"]))
    if shape.get("format") in _FORMATS:
        found.append(regex(_FORMATS[shape["format"]]))
    return found


def one_of(texts: list[str]) -> str:
    """Write a terminal that matches exactly these texts."""
    return f"({' | '.join(map(literal, texts))})"


def text(shape: Schema) -> str:
    """Write the text of a string, without quotes or escapes."""
    if "enum" in shape:
        return one_of(shape["enum"])
    return all_of(_conditions(shape) or [regex(_ANYTHING)])


def raw(shape: Schema, opening: str, closing: str) -> str:
    """Write a string that has no escapes, between two marks. Its rule must be lazy, to end at the first `closing`."""
    inside = text(shape)
    without_a_maximum = {keyword: value for keyword, value in shape.items() if keyword != "maxLength"}
    if _conditions(without_a_maximum):  # A string that does not fit yet would run on past its closing mark.
        if shape.get("maxLength", 0) > _LONGEST_BESIDE_A_NEGATION:
            inside = text(without_a_maximum)
        anything = regex(_ANYTHING)
        inside = all_of([inside, f"~({anything} {literal(closing.rstrip() or closing)} {anything})"])
    return f"{literal(opening)} {inside} {literal(closing)}"


def python_spellings(text: str) -> list[str]:
    """Return the ways to write a text in Python's quotes: with escapes, and also without if it reads back the same."""
    found = []
    for quote in notation.CHARACTERS:
        escaped = text.replace("\\", "\\\\").replace(quote, f"\\{quote}").replace("\n", r"\n")
        found.append(quote + escaped + quote)
        if notation.is_read_as_it_stands(text, quote):
            found.append(quote + text + quote)
    return list(dict.fromkeys(found))


def in_pythons_quotes(conditions: Callable[[str], list[str]]) -> str:
    """Write a string in either of Python's quotes. `conditions` gives, for a quote, what the text must match."""
    quoted = []
    for quote, character in notation.CHARACTERS.items():
        inside = all_of([regex(f"{character}*"), *conditions(quote)])
        quoted.append(f"{literal(quote)} {inside} {literal(quote)}")
    return f"({' | '.join(quoted)})"


def python(shape: Schema) -> str:
    """Write a string of a shape in either of Python's quotes."""
    if "enum" in shape:
        return one_of([spelling for option in shape["enum"] for spelling in python_spellings(option)])
    return in_pythons_quotes(lambda quote: _conditions(shape, quote))
