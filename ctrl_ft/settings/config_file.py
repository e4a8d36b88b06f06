"""Read options from a TOML file. Those that were given directly override it."""

import os
import tomllib
from collections.abc import Mapping
from typing import Any

from ctrl_ft.messages.errors import InputError, nearest
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.settings.options import Options
from ctrl_ft.storage.text import read_text

COMMANDS = (
    config.Plan,
    config.Generate,
    config.Rewrite,
    config.Synthesize,
    config.Export,
    config.Evaluate,
    config.Attribute,
    config.Serve,
)
_ALTERNATIVES = {"input", "records"}, {"steps", "iterations", "epochs"}  # One that is given replaces the file's others.


def _read(path: str, options: type[Options], encoding: str | None) -> dict[str, Any]:
    """The values in a TOML file that belong to `options`. Raises `InputError` for a key that no command knows."""
    try:
        values = tomllib.loads(read_text(path, encoding))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write text in quotes, and Windows paths in single ones."
        ) from None
    # One file can serve several commands, so the keys of the others are passed over.
    unknown = values.keys() - {name for command in COMMANDS for name in command.names()}
    if unknown:
        key = min(unknown)
        raise InputError(f"{path} has the unknown key {key!r}. {nearest(key, options.names())}")
    writes_a_table = str(values.get("output")).endswith(config.TABLE_SUFFIXES)
    if options in (config.Generate, config.Rewrite) and not writes_a_table:
        for key in values.keys() & {"input", "output"}:  # They are a training run's text and its folder.
            values[key] = None
    return {key: value for key, value in values.items() if key in options.names()}


def resolve(options: type[Options], given: Mapping[str, Any]) -> dict[str, Any]:
    """The `given` values, laid over those of the TOML file that their entry "config" names, if any."""
    values = dict(given)
    path = values.pop("config", None)
    if path in (None, ""):
        return values
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"{flag('config')} takes the path of a TOML file, not {path!r}.")
    values = {name: value for name, value in values.items() if value is not None}
    replaced: set[str] = set()
    for group in _ALTERNATIVES:
        if group & values.keys():
            replaced |= group
    stored = _read(os.path.expanduser(path), options, values.get("encoding"))
    return {name: value for name, value in stored.items() if name not in replaced} | values
