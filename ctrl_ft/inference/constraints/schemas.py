"""Narrow a JSON schema or a regex to what its author means, where its standard would allow more."""

import copy
import functools
import importlib.metadata
import json
import re
from typing import Any

from ctrl_ft.inference.constraints import references
from ctrl_ft.inference.constraints.references import COMBINED, Schema
from ctrl_ft.messages.errors import InputError

# Keywords by which a schema says something about the keys that it does not list.
_OTHER_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"}
_ASCII_DIGITS = {r"\d": "[0-9]", r"\D": "[^0-9]"}
# With free white space, a small model can go on generating it for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def with_ascii_digits(pattern: str) -> str:
    r"""Rewrite a regex so that `\d` is 0 to 9, as in JSON Schema. Rust's also has the digits of every other script."""
    return re.sub(r"\\.", lambda escape: _ASCII_DIGITS.get(escape[0], escape[0]), pattern)


def _parts(schema: Schema, root: Schema) -> list[Schema]:
    """Return the schemas that apply to the same value as this one: those that it combines or refers to."""
    parts = references.under(schema, COMBINED)
    if "$ref" in schema:
        target = references.target(schema["$ref"], root)
        if isinstance(target, dict):
            parts.append(target)
    return parts


def _merged(root: Schema) -> set[int]:
    """Return the `id()` of each schema that lists only some keys of an object, since others apply to it too."""
    waiting = []
    for schema in references.all_within(root):
        sources_of_keys = schema.keys() & {"properties", "required", "$ref", *COMBINED}
        if len(schema.get("allOf", ())) > 1 or (len(sources_of_keys) > 1 and _parts(schema, root)):
            waiting.append(schema)
    found = set()
    while waiting:
        schema = waiting.pop()
        found.add(id(schema))
        waiting += [part for part in _parts(schema, root) if id(part) not in found]
    return found


def _lists_all_its_keys(schema: Schema) -> bool:
    """Whether a schema describes every key that it requires, and says nothing of other keys."""
    if "properties" not in schema or not _OTHER_KEYS.isdisjoint(schema):
        return False
    return bool(schema["properties"].keys() >= set(schema.get("required", ())))


def closed(schema: Schema) -> Schema:
    """Return a copy of a schema in which an object that lists all its keys gets no others, unless it asks for them."""
    root = copy.deepcopy(schema)
    try:
        merged = _merged(root)
        for each in list(references.all_within(root)):
            if id(each) not in merged and _lists_all_its_keys(each):
                each["additionalProperties"] = False
    except (AttributeError, InputError, TypeError):  # It is malformed, which llguidance will explain.
        return schema
    return root


@functools.cache
def _escape_options() -> dict[str, Any]:
    r"""Return the option that allows any `\u` escape in a free string, if the installed llguidance has it.

    `escapes.py` does the same, more slowly, wherever llguidance does not.
    """
    major, minor = importlib.metadata.version("llguidance").split(".")[:2]
    has_it = (int(major), int(minor)) >= (1, 8)
    return {"json_allow_general_unicode_escapes": True} if has_it else {}


def as_lark(schema: Schema, is_lenient: bool = False) -> str:
    """Write a JSON schema as an expression in llguidance's Lark syntax.

    If it `is_lenient`, a keyword that cannot be enforced is left to the check at the end.
    """
    options = _ONE_LINE | _escape_options() | {"lenient": is_lenient}
    own_options = schema.get("x-guidance")
    if isinstance(own_options, dict):
        options |= own_options
    return "%json " + json.dumps(closed(schema) | {"x-guidance": options})
