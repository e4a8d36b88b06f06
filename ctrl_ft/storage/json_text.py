"""JSON whose numbers keep their spelling, so that an answer of 2.50 is not trained on as 2.5."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, Self


class Number(float):
    """A float that remembers how it was spelled in the JSON that it was read from."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.spelling,)


def _constant(name: str) -> float | None:
    """Parse NaN, Infinity or -Infinity. NaN becomes None, since Python and pandas write a missing value that way."""
    return None if name == "NaN" else float(name)


DECODER = json.JSONDecoder(parse_float=Number, parse_constant=_constant)


def dumps(value: Any) -> str:
    """Return a value as one line of JSON, in which each `Number` has its own spelling and NaN is null.

    NumPy's values are converted, and any other that JSON lacks is written as a string.
    """
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        members = [f"{dumps(str(key))}: {dumps(item)}" for key, item in value.items()]
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(dumps, value)) + "]"
    if isinstance(value, Number):
        return value.spelling
    is_missing = isinstance(value, float) and math.isnan(value)
    return json.dumps(None if is_missing else value, ensure_ascii=False, default=str)


def map_strings(function: Callable[[str], str], value: Any) -> Any:
    """Return a copy of `value` with `function` applied to every string in it, keys included."""
    if isinstance(value, Mapping):
        return {map_strings(function, key): map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value
