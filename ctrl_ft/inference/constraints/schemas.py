"""A JSON schema and a regular expression as their authors mean them, where that is less than their standards allow."""

import copy
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

_OTHER_KEYS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"}
_BY_NAME = "properties", "patternProperties", "$defs", "definitions"
_COMBINED = "allOf", "anyOf", "oneOf"
_NESTED = *_BY_NAME, *_COMBINED, "items", "prefixItems", "additionalProperties"
# With free white space, a small model can go on writing it for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def with_ascii_digits(pattern: str) -> str:
    r"""`\d` is 0 to 9, as in JSON Schema's patterns. Rust's also has the digits of every other script."""
    return re.sub(r"\\.", lambda escape: {r"\d": "[0-9]", r"\D": "[^0-9]"}.get(escape[0], escape[0]), pattern)


def _under(schema: Schema, keys: tuple[str, ...]) -> list[Schema]:
    found: list[Any] = []
    for key in filter(schema.__contains__, keys):
        value = schema[key]
        found += value.values() if key in _BY_NAME else value if isinstance(value, list) else [value]
    return [each for each in found if isinstance(each, dict)]


def _all_within(schema: Schema) -> Iterator[Schema]:
    yield schema
    for nested in _under(schema, _NESTED):
        yield from _all_within(nested)


def _parts(schema: Schema, root: Schema) -> list[Schema]:
    """The schemas that apply to the same value as this one."""
    if "$ref" not in schema:
        return _under(schema, _COMBINED)
    target = functools.reduce(lambda within, name: within.get(name, {}), schema["$ref"].split("/")[1:], root)
    return [*_under(schema, _COMBINED), target]


def _merged(root: Schema) -> set[int]:
    """The identities of the schemas that list only some keys of an object, since others apply to it too."""
    waiting, found = list[Schema](), set[int]()
    for each in _all_within(root):
        sources = each.keys() & {"properties", "required", "$ref", *_COMBINED}
        if len(each.get("allOf", ())) > 1 or (len(sources) > 1 and _parts(each, root)):
            waiting.append(each)
    while waiting:
        found.add(id(part := waiting.pop()))
        waiting += [other for other in _parts(part, root) if id(other) not in found]
    return found


def closed(schema: Schema) -> Schema:
    """An object that lists all its keys gets no others, unless it asks for them."""
    root = copy.deepcopy(schema)
    try:
        merged = _merged(root)
        for each in [each for each in _all_within(root) if "properties" in each and id(each) not in merged]:
            if _OTHER_KEYS.isdisjoint(each) and each["properties"].keys() >= set(each.get("required", ())):
                each["additionalProperties"] = False
    except (AttributeError, TypeError):  # It is malformed, which llguidance will explain.
        return schema
    return root


def as_lark(schema: Schema, is_lenient: bool = False) -> str:
    """For llguidance. If it `is_lenient`, a keyword that cannot be enforced is left to the check at the end."""
    return "%json " + json.dumps({"x-guidance": _ONE_LINE | {"lenient": is_lenient}} | closed(schema))
