"""JSON whose numbers keep their spelling, so that an answer of 2.50 is not taught as 2.5."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, Self


class Number(float):
    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.spelling,)


# Python and pandas write a missing value as NaN.
DECODER = json.JSONDecoder(parse_float=Number, parse_constant=lambda name: None if name == "NaN" else float(name))


def dumps(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{dumps(str(key))}: {dumps(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(dumps, value)) + "]"
    if isinstance(value, Number):
        return value.spelling
    is_missing = isinstance(value, float) and math.isnan(value)
    return json.dumps(None if is_missing else value, ensure_ascii=False, default=str)


def map_strings(function: Callable[[str], str], value: Any) -> Any:
    """A copy of `value` with `function` applied to every string in it, keys included."""
    if isinstance(value, Mapping):
        return {map_strings(function, key): map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value
