"""Flatten a JSON schema into its shapes: plain schemas of one type each, of which a value must fit at least one.

A shape has no `$ref`, `allOf`, `anyOf`, `oneOf` or `const` at its top. It may allow more than the schema does, so a
finished value is still checked against the schema itself.
"""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from ctrl_ft.inference.constraints import references
from ctrl_ft.inference.constraints.references import COMBINED, Schema
from ctrl_ft.messages.errors import InputError

_MOST_SHAPES = 1000  # Unions multiply under allOf.
_TYPES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_ANY_TYPE = [*_TYPES.values(), "number"]
_FLATTENED = {"$ref", "const", *COMBINED}
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")


def _has_type(value: Any, name: str) -> bool:
    if type(value) in _TYPES:
        return _TYPES[type(value)] == name
    return name == "number" or (name == "integer" and value % 1 == 0)


def could_be(value: Any, shape: Schema) -> bool:
    """Whether a value has a shape's type, and is one of its options if it lists any."""
    return _has_type(value, shape["type"]) and value in shape.get("enum", [value])


def _common_types(first: Sequence[str], second: Sequence[str]) -> list[str]:
    """Return the types that both lists allow. Every integer is also a number."""

    def allows(names: Sequence[str], name: str) -> bool:
        return name in names or (name == "integer" and "number" in names)

    named = dict.fromkeys([*first, *second])
    return [name for name in named if allows(first, name) and allows(second, name)]


def _both(first: Schema, second: Schema) -> Schema:
    """Merge two flat schemas that apply to the same value. Where a keyword cannot be merged, the second's is kept."""
    merged = first | second
    for keyword in first.keys() & second.keys():
        one = first[keyword]
        other = second[keyword]
        if keyword == "type":
            merged[keyword] = _common_types(one, other)
        elif keyword == "enum":
            merged[keyword] = [option for option in one if option in other]
        elif keyword == "required":
            merged[keyword] = list(dict.fromkeys(one + other))
        elif keyword == "properties":
            shared = {key: {"allOf": [one[key], other[key]]} for key in one if key in other}
            merged[keyword] = one | other | shared
        elif keyword in _LOWER_BOUNDS:
            merged[keyword] = max(one, other)
        elif keyword in _UPPER_BOUNDS:
            merged[keyword] = min(one, other)
    return merged


def _flattened(schema: Any, root: Schema, followed: tuple[str, ...] = ()) -> list[Schema]:
    """Return a schema's alternatives, with any `type` as a list. `followed` are the references that led to it."""
    if not isinstance(schema, dict):
        return [{}] if schema else []
    own = {keyword: value for keyword, value in schema.items() if keyword not in _FLATTENED}
    if "const" in schema:
        own["enum"] = [schema["const"]]
    if isinstance(own.get("type"), str):
        own["type"] = [own["type"]]

    factors = [_flattened(part, root, followed) for part in schema.get("allOf", ())]
    for keyword in ("anyOf", "oneOf"):
        if keyword in schema:
            factors.append([each for part in schema[keyword] for each in _flattened(part, root, followed)])
    if "$ref" in schema:
        reference = schema["$ref"]
        if reference in followed:  # A cycle that passes through no value adds no alternative.
            return []
        factors.append(_flattened(references.target(reference, root), root, (*followed, reference)))

    found = [own]
    for factor in factors:
        if len(found) * len(factor) > _MOST_SHAPES:
            raise InputError(f"A tool's schema has over {_MOST_SHAPES:,} alternatives for one value. Simplify it.")
        found = list(itertools.starmap(_both, itertools.product(found, factor)))
    return found


def _types(schema: Schema) -> list[str]:
    """Return the types that a flat schema allows. One that names none, but describes keys or items, means those."""
    if "type" in schema:
        return list(schema["type"])
    if "properties" in schema:
        return ["object"]
    return ["array"] if "items" in schema else _ANY_TYPE


def of(schema: Any, root: Schema) -> list[Schema]:
    """Return the shapes of a part of `root`. There are none if no value fits it."""
    found = []
    for flat in _flattened(schema, root):
        for name in _types(flat):
            shape = flat | {"type": name}
            if "enum" in shape:
                shape["enum"] = [option for option in shape["enum"] if _has_type(option, name)]
            if shape.get("enum") != []:
                found.append(shape)
    return found


def unlisted(shape: Schema, key: str) -> Any:
    """Return the schema that an object's shape has for a key that is not among its `properties`."""
    for pattern, schema in shape.get("patternProperties", {}).items():
        try:
            if re.search(pattern, key):
                return schema
        except re.error:  # Python cannot read it, so only the final check can tell.
            return True
    return shape.get("additionalProperties", True)


def properties(shape: Schema) -> dict[str, Any]:
    """Return the schema of each key that an object's shape lists or requires, with the required ones first."""
    required = {key: unlisted(shape, key) for key in shape.get("required", ())}
    return required | dict(shape.get("properties", {}))
