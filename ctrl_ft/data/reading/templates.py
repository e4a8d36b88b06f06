"""Templates that join a row's columns into one text, such as `{title}\\n{body}`."""

import re
from typing import NamedTuple

from ctrl_ft.messages.errors import InputError

_PART = re.compile(r"\{\{|\}\}|\\[nt\\]|\{([^{}]+)\}|[{}]|\\|[^{}\\]+")
_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\t": "\t", "\\\\": "\\"}


class Part(NamedTuple):
    text: str
    column: str | None  # None for literal text.


def parse_template(template: str) -> list[Part]:
    """Split a template into literal text and the names of columns."""
    matches = list(_PART.finditer(template))
    has_a_lone_brace = any(match[0] in ("{", "}") for match in matches)
    names_a_column = any(match[1] for match in matches)
    if has_a_lone_brace or not names_a_column:
        raise InputError(f"The template {template!r} must name columns as {{title}}, and write a plain brace twice.")
    return [Part(_ESCAPES.get(match[0], match[0]), match[1]) for match in matches]


def columns_in(template: str | None) -> list[str]:
    """Return the columns that a template names."""
    return [part.column for part in parse_template(template) if part.column] if template else []
