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
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings.inputs import InMemory

# The options whose values can be paths.
PATHS = "model", "base_model", "reference_model", "output", "records", "prompts_file", "text_file"
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?P<prefix>[KMGT])(?P<binary>I?)B")


def option(
    default: Any, help: str, *, choices: tuple[str, ...] = (), low: float = -math.inf, high: float = 2**31 - 1
) -> Any:
    """Declare a dataclass field as an option, with its default, its help text, and its choices or inclusive bounds."""
    return dataclasses.field(default=default, metadata={"help": help, "choices": choices, "low": low, "high": high})


def kind(field: dataclasses.Field[Any]) -> Any:
    """The type of an option's value: bool, int, float, str, or tuple for an option that can be repeated."""
    if typing.get_origin(field.type) is tuple:
        return tuple
    union_members = typing.get_args(field.type)
    return union_members[0] if union_members else field.type


def _expanded(field: dataclasses.Field[Any], value: str) -> str:
    """The value with `~` expanded, if the option is a path. No shell does that in --output=~/x, or in a config file."""
    return os.path.expanduser(value) if field.name in PATHS else value


def _checked_items(field: dataclasses.Field[Any], value: Any) -> tuple[str | InMemory, ...]:
    """The value of a repeatable option as a tuple. Raises `InputError` for an item that is empty or not text."""
    items = value if isinstance(value, list | tuple) else [value]
    wrong = [item for item in items if not isinstance(item, str | os.PathLike | InMemory) or not item]
    if wrong:
        raise InputError(f"{flag(field.name)} takes text that is not empty, not {reprlib.repr(wrong[0])}.")
    return tuple(item if isinstance(item, InMemory) else _expanded(field, os.fspath(item)) for item in items)


def _require_allowed(field: dataclasses.Field[Any], value: Any) -> None:
    """Raise `InputError` unless a single value has the option's type, and is among its choices or in its bounds."""
    wanted = kind(field)
    accepted = {int: numbers.Integral, float: numbers.Real}.get(wanted, wanted)
    if not isinstance(value, accepted) or isinstance(value, bool) != (wanted is bool):  # To Python, True is a number.
        raise InputError(f"{flag(field.name)} takes {_TYPE_NAMES[wanted]}, not {reprlib.repr(value)}.")
    choices = field.metadata["choices"]
    if choices and value not in choices:
        raise InputError(f"{flag(field.name)} cannot be {value!r}. {nearest(str(value), choices)}")
    low, high = field.metadata["low"], field.metadata["high"]
    if wanted in (int, float) and not low <= value <= high:
        bound = f"at most {high}" if value > high else f"at least {low}"
        raise InputError(f"{flag(field.name)} must be {bound}, not {value}.")


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    """A given value, checked and converted to the option's type. None gives the option's default."""
    if value is None:
        return field.default
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if field.name == "control_code" and isinstance(value, int | float) and not isinstance(value, bool):
        value = str(value)  # The codes of a column of stars are numbers to their users.
    wanted = kind(field)
    if wanted is tuple:
        return _checked_items(field, value)
    _require_allowed(field, value)
    return _expanded(field, str(value)) if wanted is str else wanted(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The base of every group of options. It checks and converts each field's value when an instance is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    @classmethod
    def of(cls, **values: Any) -> Self:
        """Build the options from keywords. An unknown name raises `InputError`, with the closest known ones."""
        unknown = values.keys() - cls.names()
        if unknown:
            name = min(unknown)
            raise InputError(f"There is no option {name!r}. {nearest(name, cls.names())}")
        return cls(**values)

    @classmethod
    def check(cls, **values: Any) -> None:
        """Raise `InputError` unless these keywords are valid options of this class."""
        cls.of(**values)

    def only(self, group: type["Options"]) -> dict[str, Any]:
        """The values of the options that `group`, one of this class's bases, declares, by name."""
        return {name: getattr(self, name) for name in group.names()}


def parse_bytes(size: str) -> int:
    """The number of bytes in a size such as `8GB` or `7.5GiB`. Raises `InputError` for any other text, or for zero."""
    match = _SIZE.fullmatch(size.strip().upper())
    if not match or not float(match["number"]):
        raise InputError(f"{flag('memory_limit')} takes a size with its unit, such as 8GB or 7.5GiB, not {size!r}.")
    base = 1024 if match["binary"] else 1000
    power = 1 + "KMGT".index(match["prefix"])
    return int(float(match["number"]) * base**power)
