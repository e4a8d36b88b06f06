"""The frame around every command: --help, the original scripts' flags, and exit statuses."""

import dataclasses
import json
import os
import sys
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ctrl_ft.cli import flags
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import DiskError, Error, InputError, Interrupted
from ctrl_ft.runtime import process
from ctrl_ft.settings import config, wording
from ctrl_ft.settings.options import Options, kind

Values = dict[str, Any]
_HELP_WIDTH = 94


def _reported(error: Error) -> int:
    if str(error):
        console.say(str(error) if isinstance(error, Interrupted) else f"Error: {error}")
    return error.exit_status


@dataclasses.dataclass(frozen=True)
class Command:
    summary: str
    options: type[Options]
    run: Callable[[Values], None]
    extras: Mapping[str, tuple[type, str]] = dataclasses.field(default_factory=dict)
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)  # The original scripts' name to ours.
    usual: Sequence[str] = ()  # The everyday flags, which are all that --help lists.

    def usage(self) -> list[tuple[str, str]]:
        return [
            *map(flags.describe, dataclasses.fields(self.options)),
            *((f"--{name}", meaning) for name, (_, meaning) in self.extras.items()),
            *((f"--{old}", f"The original scripts' name for --{new}.") for old, new in self.aliases.items()),
            ("--config FILE", "A TOML file with these names as keys. Flags override it."),
        ]

    def _help(self, is_full: bool) -> str:
        """The everyday flags, and if it `is_full`, all the others after them."""
        entries = {}
        for usage, meaning in self.usage():
            name = usage.replace("[no]", "").split()[0].removeprefix("--")
            entries[name] = f"  {usage}\n{textwrap.indent(textwrap.fill(meaning, _HELP_WIDTH), ' ' * 6)}"
        lines = [self.summary, "", *(entries.pop(name) for name in self.usual)]
        if self.usual and not is_full:
            return "\n".join([*lines, "", f"--helpfull also shows the other {len(entries)} flags."])
        if self.usual:
            lines += ["", "The other flags:"]
        return "\n".join([*lines, *(entries[name] for name in sorted(entries))])

    def _values(self, arguments: Sequence[str]) -> Values:
        kinds = {field.name: kind(field) for field in dataclasses.fields(self.options)}
        extras = {name: type_ for name, (type_, _) in self.extras.items()}
        values = flags.parse(self.options, arguments, extras | {old: kinds[new] for old, new in self.aliases.items()})
        self.options.check(
            **{self.aliases.get(name, name): value for name, value in values.items() if name not in extras}
        )
        return values

    def __call__(self, arguments: Sequence[str] | None = None) -> int:
        arguments = sys.argv[1:] if arguments is None else arguments
        try:
            if {"-h", "--help", "--helpfull"}.intersection(arguments):
                print(self._help(is_full="--helpfull" in arguments), flush=True)
                return 0
            values = self._values(arguments)
            process.own()
            with wording.for_a_command():
                self.run(values)
        except Error as error:
            return _reported(error)
        except KeyboardInterrupt:
            console.say("Interrupted.")
            return Interrupted.exit_status
        except BrokenPipeError:  # As after `| head`. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except OSError as error:
            return _reported(DiskError(error))
        return 0


JSON = {"json": (bool, "Print JSON to stdout, and nothing else.")}


def is_for_a_table(settings: config.Table) -> bool:
    if bool(settings.input) != bool(settings.output):
        raise InputError("--input and --output go together: the table to read, and the one to write.")
    return bool(settings.input)


def print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)
