"""Checked settings. One dataclass field is at once a flag, a config key and a keyword of the API."""

import dataclasses
import math
import numbers
import os
import re
import reprlib
import typing
from typing import Any, Self

from ctrl_ft.messages.errors import InputError, nearest
from ctrl_ft.settings.inputs import InMemory

PATHS = "model", "base_model", "reference_model", "output", "records", "prompts_file", "text_file"


def option(
    default: Any, help: str, *, choices: tuple[str, ...] = (), low: float = -math.inf, high: float = 2**31 - 1
) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, "choices": choices, "low": low, "high": high})


def kind(field: dataclasses.Field[Any]) -> Any:
    """bool, int, float, str, or tuple for an option that can be repeated."""
    if typing.get_origin(field.type) is tuple:
        return tuple
    return (typing.get_args(field.type) or [field.type])[0]


def _expanded(field: dataclasses.Field[Any], value: str) -> str:
    """No shell expands the ~ of --output=~/x, or of a config file."""
    return os.path.expanduser(value) if field.name in PATHS else value


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    wanted, rules = kind(field), field.metadata
    if value is None:
        return field.default
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if field.name == "control_code" and isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)  # The codes of a column of stars are numbers to their users.
    if wanted is tuple:
        items = value if isinstance(value, list | tuple) else [value]
        for item in (item for item in items if not isinstance(item, str | os.PathLike | InMemory) or not item):
            raise InputError(f"--{field.name} takes text that is not empty, not {reprlib.repr(item)}.")
        return tuple(item if isinstance(item, InMemory) else _expanded(field, os.fspath(item)) for item in items)
    accepted = {int: numbers.Integral, float: numbers.Real}.get(wanted, wanted)
    if not isinstance(value, accepted) or isinstance(value, bool) != (wanted is bool):
        words = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
        raise InputError(f"--{field.name} takes {words[wanted]}, not {reprlib.repr(value)}.")
    if rules["choices"] and value not in rules["choices"]:
        raise InputError(f"--{field.name} cannot be {value!r}. {nearest(str(value), rules['choices'])}")
    if wanted in (int, float) and not rules["low"] <= value <= rules["high"]:
        bound = f"at most {rules['high']}" if value > rules["high"] else f"at least {rules['low']}"
        raise InputError(f"--{field.name} must be {bound}, not {value}.")
    return _expanded(field, str(value)) if wanted is str else wanted(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def of(cls, **values: Any) -> Self:
        for name in values.keys() - cls.names():
            raise InputError(f"There is no option {name!r}. {nearest(name, cls.names())}")
        return cls(**values)

    @classmethod
    def check(cls, **values: Any) -> None:
        """Raise `InputError` if these would be refused."""
        cls.of(**values)

    def only(self, group: type["Options"]) -> dict[str, Any]:
        """The values that belong to one of the groups of options that this class is made of."""
        return {name: getattr(self, name) for name in group.names()}


def parse_bytes(size: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(I?)B", size.strip().upper())
    if not match or not float(match[1]):
        raise InputError(f"--memory_limit takes a size with its unit, such as 8GB or 7.5GiB, not {size!r}.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** (1 + "KMGT".index(match[2])))
