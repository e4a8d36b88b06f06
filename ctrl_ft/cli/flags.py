"""Turn a class of options into absl flags, and lay the flags that were given over a TOML file."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config_file
from ctrl_ft.settings.options import Options, kind

_DEFINE: dict[type, Any] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    tuple: flags.DEFINE_multi_string,
}


def describe(field: dataclasses.Field[Any]) -> tuple[str, str]:
    """A flag as it is typed, and what it means."""
    choices = field.metadata["choices"]
    value = "|".join(choices) or {int: "N", float: "X"}.get(kind(field), "TEXT")
    usage = f"--[no]{field.name}" if kind(field) is bool else f"--{field.name} {value}"
    shown = ", ".join(field.default) if isinstance(field.default, tuple) else str(field.default).lower()
    default = "" if field.default in (None, ()) else f" Default: {shown}."
    return usage, field.metadata["help"] + default


def parse(options: type[Options], arguments: Sequence[str], extras: Mapping[str, type]) -> dict[str, Any]:
    """The values that were given, by a flag or in --config. `extras` are flags that the command handles itself."""
    parsed = flags.FlagValues()  # type: ignore[no-untyped-call]
    kinds = {**{field.name: kind(field) for field in dataclasses.fields(options)}, **extras, "config": str}
    for name, type_ in kinds.items():
        _DEFINE[type_](name, None, "", flag_values=parsed)
    try:
        _, *stray = parsed(["", *arguments])
    except flags.UnrecognizedFlagError as error:
        close = difflib.get_close_matches(error.flagname, kinds, n=3, cutoff=0.7)
        close += [name for name in kinds if name not in close and {*name.split("_")} & {*error.flagname.split("_")}]
        hint = f"Did you mean {' or '.join(f'--{name}' for name in close[:3])}? " if close else ""
        raise InputError(f"There is no flag --{error.flagname}. {hint}See --helpfull.") from None
    except flags.Error as error:
        raise InputError(f"{str(error).rstrip('.')}. See --help.") from None
    if stray:
        raise InputError(f"{stray[0]!r} belongs to no flag. Put quotes around a value that holds spaces or a *.")
    given = {name: parsed[name].value for name in kinds if parsed[name].present}
    for name in given:
        if parsed[name].present > 1 and kinds[name] is not tuple:
            console.warn(f"--{name} takes one value and was given {parsed[name].present}, so the last is used.")
    return config_file.resolve(options, given)
