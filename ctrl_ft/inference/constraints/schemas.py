"""Narrow a JSON schema or a regex to what its author means, where its standard would allow more."""

import copy
import json
import re
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

# Keywords by which a schema says something about the keys that it does not list.
_OTHER_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # Each maps names to schemas.
_COMBINED = ("allOf", "anyOf", "oneOf")
_NESTED = (*_BY_NAME, *_COMBINED, "items", "prefixItems", "additionalProperties")
_ASCII_DIGITS = {r"\d": "[0-9]", r"\D": "[^0-9]"}
# With free white space, a small model can go on generating it for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def with_ascii_digits(pattern: str) -> str:
    r"""Rewrite a regex so that `\d` is 0 to 9, as in JSON Schema. Rust's also has the digits of every other script."""
    return re.sub(r"\\.", lambda escape: _ASCII_DIGITS.get(escape[0], escape[0]), pattern)


def _under(schema: Schema, keys: tuple[str, ...]) -> list[Schema]:
    """Return the schemas that stand directly under these keywords."""
    found: list[Any] = []
    for key in keys:
        if key not in schema:
            continue
        value = schema[key]
        if key in _BY_NAME:
            found += value.values()
        elif isinstance(value, list):
            found += value
        else:
            found.append(value)
    return [each for each in found if isinstance(each, dict)]


def _all_within(schema: Schema) -> Iterator[Schema]:
    """Yield a schema, and every schema that is nested in it at any depth."""
    yield schema
    for nested in _under(schema, _NESTED):
        yield from _all_within(nested)


def _parts(schema: Schema, root: Schema) -> list[Schema]:
    """Return the schemas that apply to the same value as this one: those that it combines or refers to."""
    parts = _under(schema, _COMBINED)
    if "$ref" in schema:
        target = root
        for name in schema["$ref"].split("/")[1:]:
            target = target.get(name, {})
        parts.append(target)
    return parts


def _merged(root: Schema) -> set[int]:
    """Return the `id()` of each schema that lists only some keys of an object, since others apply to it too."""
    waiting = []
    for schema in _all_within(root):
        sources_of_keys = schema.keys() & {"properties", "required", "$ref", *_COMBINED}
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
        for each in list(_all_within(root)):
            if id(each) not in merged and _lists_all_its_keys(each):
                each["additionalProperties"] = False
    except (AttributeError, TypeError):  # It is malformed, which llguidance will explain.
        return schema
    return root


def as_lark(schema: Schema, is_lenient: bool = False) -> str:
    """Write a JSON schema as an expression in llguidance's Lark syntax.

    If it `is_lenient`, a keyword that cannot be enforced is left to the check at the end.
    """
    options = _ONE_LINE | {"lenient": is_lenient}
    return "%json " + json.dumps({"x-guidance": options} | closed(schema))
