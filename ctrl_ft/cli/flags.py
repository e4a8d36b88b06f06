"""Turn a class of options into absl flags, and lay the flags that were given over a TOML file."""

import dataclasses
import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from absl import flags

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config_file
from ctrl_ft.settings.options import Options, kind

_DEFINE: dict[type, Any] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_multi_string,
}
_PLACEHOLDERS = {int: "N", float: "X"}


def describe(field: dataclasses.Field[Any]) -> tuple[str, str]:
    """An option's flag as it is typed, such as `--steps N`, and its help text with its default."""
    if kind(field) is bool:
        usage = f"--[no]{field.name}"
    elif field.metadata["choices"]:
        usage = f"--{field.name} {'|'.join(field.metadata['choices'])}"
    else:
        usage = f"--{field.name} {_PLACEHOLDERS.get(kind(field), 'TEXT')}"
    meaning = field.metadata["help"]
    if field.default not in (None, ()):
        shown = ", ".join(field.default) if isinstance(field.default, tuple) else str(field.default).lower()
        meaning += f" Default: {shown}."
    return usage, meaning


def _unknown_flag(typed: str, names: Collection[str]) -> InputError:
    """The error for a mistyped flag. It suggests those that are spelled alike, and then those that share a word."""
    close = difflib.get_close_matches(typed, names, n=3, cutoff=0.7)
    typed_words = set(typed.split("_"))
    close += [name for name in names if name not in close and typed_words.intersection(name.split("_"))]
    hint = f"Did you mean {' or '.join(flag(name) for name in close[:3])}? " if close else ""
    return InputError(f"There is no flag {flag(typed)}. {hint}See {flag('helpfull')}.")


def parse(options: type[Options], arguments: Sequence[str], extras: Mapping[str, type]) -> dict[str, Any]:
    """Parse a command line, and return the values that were given by a flag or in the file of --config.

    `extras` are the types of the flags that are no options, which the command handles itself.
    """
    parsed = flags.FlagValues()  # type: ignore[no-untyped-call]
    kinds = {field.name: kind(field) for field in dataclasses.fields(options)}
    kinds |= {**extras, "config": str}
    for name, type_ in kinds.items():
        _DEFINE[type_](name, None, "", flag_values=parsed)
    try:
        _, *stray = parsed(["", *arguments])
    except flags.UnrecognizedFlagError as error:
        raise _unknown_flag(error.flagname, kinds) from None
    except flags.Error as error:
        raise InputError(f"{str(error).rstrip('.')}. See {flag('help')}.") from None
    if stray:
        raise InputError(f"{stray[0]!r} belongs to no flag. Put quotes around a value that holds spaces or a *.")
    given = {name: parsed[name].value for name in kinds if parsed[name].present}
    for name in given:
        if parsed[name].present > 1 and kinds[name] is not tuple:
            console.warn(f"--{name} takes one value and was given {parsed[name].present}, so the last is used.")
    return config_file.resolve(options, given)
