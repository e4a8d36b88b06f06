"""Turn a class of options into absl flags, and lay the flags that were given over a TOML file."""

import dataclasses
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any

from absl import flags

from ctrl_ft.messages.errors import InputError, nearest
from ctrl_ft.settings import config
from ctrl_ft.settings.options import Options, kind
from ctrl_ft.storage.text import read_text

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
    default = "" if field.default in (None, ()) else f" Default: {str(field.default).lower()}."
    return usage, field.metadata["help"] + default


def _read_config(path: str, options: type[Options], encoding: str | None) -> dict[str, Any]:
    try:
        values = tomllib.loads(read_text(path, encoding))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write text in quotes, and Windows paths in single ones."
        ) from None
    # One file can serve several commands, so the keys of the others are passed over.
    commands = config.Train, config.Generate, config.Export, config.Evaluate, config.Attribute, config.Serve
    known = {name for command in commands for name in command.names()}
    for key in values.keys() - known:
        raise InputError(f"{path} has the unknown key {key!r}. {nearest(key, options.names())}")
    return {key: value for key, value in values.items() if key in options.names()}


def parse(options: type[Options], arguments: Sequence[str], extras: Mapping[str, type]) -> dict[str, Any]:
    """The values that were given, by a flag or in --config. `extras` are flags that the command handles itself."""
    parsed = flags.FlagValues()  # type: ignore[no-untyped-call]
    kinds = {**{field.name: kind(field) for field in dataclasses.fields(options)}, **extras, "config": str}
    for name, type_ in kinds.items():
        _DEFINE[type_](name, None, "", flag_values=parsed)
    try:
        _, *stray = parsed(["", *arguments])
    except flags.UnrecognizedFlagError as error:
        hint = nearest(f"--{error.flagname}", (f"--{name}" for name in kinds))
        raise InputError(f"There is no flag --{error.flagname}. {hint} See --help.") from None
    except flags.Error as error:
        raise InputError(f"{str(error).rstrip('.')}. See --help.") from None
    if stray:
        raise InputError(f"{stray[0]!r} belongs to no flag. Put quotes around a value that holds spaces or a *.")
    given = {name: parsed[name].value for name in kinds if parsed[name].present}
    path = given.pop("config", None)
    stored = _read_config(path, options, given.get("encoding")) if path else {}
    if given.keys() & {"input", "records"}:  # Either replaces the file's text.
        stored = {key: value for key, value in stored.items() if key not in ("input", "records")}
    return stored | given
