"""Follow the references of a JSON schema, and cut a part out of a schema together with what it refers to."""

import copy
import urllib.parse
from collections.abc import Iterator
from typing import Any

from ctrl_ft.messages.errors import InputError

Schema = dict[str, Any]

COMBINED = ("allOf", "anyOf", "oneOf")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")  # Each maps names to schemas.
_NESTED = (*_BY_NAME, *COMBINED, "items", "prefixItems", "additionalProperties")
_CONDITIONS = ("not", "if", "then", "else", "contains", "propertyNames")
_NAMING = ("$id", "$anchor", "$defs", "definitions")  # These serve references, and say nothing about a value.


def under(schema: Schema, keys: tuple[str, ...]) -> list[Schema]:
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


def all_within(schema: Schema, keys: tuple[str, ...] = _NESTED) -> Iterator[Schema]:
    """Yield a schema, and every schema that is nested in it under these keywords, at any depth."""
    yield schema
    for nested in under(schema, keys):
        yield from all_within(nested, keys)


def _named(name: str, root: Schema) -> Schema:
    """Return the part of `root` that has this `$id` or `#anchor`. Raises LookupError if none has."""
    for schema in all_within(root):
        if schema.get("$id") == name or f"#{schema.get('$anchor')}" == name:
            return schema
    raise LookupError(name)


def target(reference: str, root: Schema) -> Any:
    """Return the part of `root` that a `$ref` points to."""
    address, _, fragment = urllib.parse.unquote(reference).partition("#")
    anchor, *steps = fragment.split("/")
    try:
        found: Any = _named(address, root) if address else root
        if anchor:
            found = _named(f"#{anchor}", found)
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            found = found[int(name)] if isinstance(found, list) else found[name]
    except (LookupError, TypeError, ValueError):
        raise InputError(f"The $ref {reference[:200]!r} points to nothing in its schema. Fix it.") from None
    return found


def standalone(part: Schema, root: Schema) -> Schema:
    """Return a copy of a part of `root` that holds, in `$defs` of its own, everything that it refers to."""
    names: dict[str, str] = {}  # By the reference as `root` spells it.
    definitions: Schema = {}

    def relinked(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        copied = copy.deepcopy(schema)
        for each in all_within(copied, _NESTED + _CONDITIONS):
            for keyword in _NAMING:
                each.pop(keyword, None)
            reference = each.get("$ref")
            if reference is None:
                continue
            if reference not in names:
                names[reference] = f"part{len(names)}"
                definitions[names[reference]] = relinked(target(reference, root))
            each["$ref"] = f"#/$defs/{names[reference]}"
        return copied

    whole: Schema = relinked(part)
    return whole | {"$defs": definitions} if definitions else whole
