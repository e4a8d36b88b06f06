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
from ctrl_ft.messages.flags import flag, spelled_for
from ctrl_ft.runtime import process
from ctrl_ft.settings import config
from ctrl_ft.settings.options import Options, kind

Values = dict[str, Any]
_HELP_WIDTH = 94


def _reported(error: Error) -> int:
    """Print an error's message, and return its exit status."""
    if str(error):
        console.say(str(error) if isinstance(error, Interrupted) else f"Error: {error}")
    return error.exit_status


@dataclasses.dataclass(frozen=True)
class Command:
    """A command-line program. Calling it parses the flags, passes their values to `run`, and returns an exit status."""

    summary: str
    options: type[Options]
    run: Callable[[Values], None]
    # The flags that are no options, each with its type and its help.
    extras: Mapping[str, tuple[type, str]] = dataclasses.field(default_factory=dict)
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)  # The original scripts' name to ours.
    usual: Sequence[str] = ()  # The everyday flags, which are all that --help lists.

    def usage(self) -> list[tuple[str, str]]:
        """Each flag as it is typed, with its help text."""
        return [
            *map(flags.describe, dataclasses.fields(self.options)),
            *((f"--{name}", meaning) for name, (_, meaning) in self.extras.items()),
            *((f"--{old}", f"The original scripts' name for --{new}.") for old, new in self.aliases.items()),
            ("--config FILE", "A TOML file with these names as keys. Flags override it."),
        ]

    def _help(self, is_full: bool) -> str:
        """The text of --help, which lists the everyday flags. If it `is_full`, all the others follow them."""
        entries = {}
        for usage, meaning in self.usage():
            name = usage.replace("[no]", "").split()[0].removeprefix("--")
            paragraph = textwrap.indent(textwrap.fill(meaning, _HELP_WIDTH), " " * 6)
            entries[name] = f"  {usage}\n{paragraph}"
        lines = [self.summary, "", *(entries.pop(name) for name in self.usual)]
        if self.usual and not is_full:
            return "\n".join([*lines, "", f"--helpfull also shows the other {len(entries)} flags."])
        if self.usual:
            lines += ["", "The other flags:"]
        return "\n".join([*lines, *(entries[name] for name in sorted(entries))])

    def _values(self, arguments: Sequence[str]) -> Values:
        """Parse and check the arguments. Returns the values that were given, under the names that were typed."""
        kinds = {field.name: kind(field) for field in dataclasses.fields(self.options)}
        extra_kinds = {name: type_ for name, (type_, _) in self.extras.items()}
        alias_kinds = {old: kinds[new] for old, new in self.aliases.items()}
        values = flags.parse(self.options, arguments, extra_kinds | alias_kinds)
        options = {self.aliases.get(name, name): value for name, value in values.items() if name not in self.extras}
        self.options.check(**options)
        return values

    def __call__(self, arguments: Sequence[str] | None = None) -> int:
        arguments = sys.argv[1:] if arguments is None else arguments
        try:
            if {"-h", "--help", "--helpfull"}.intersection(arguments):
                print(self._help(is_full="--helpfull" in arguments), flush=True)
                return 0
            values = self._values(arguments)
            process.own()
            with spelled_for("command"):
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
    """Whether the command is to read one table and write another. Raises `InputError` if only one is named."""
    if bool(settings.input) != bool(settings.output):
        raise InputError(f"{flag('input')} and {flag('output')} go together: the table to read, and the one to write.")
    return bool(settings.input)


def print_json(value: Any) -> None:
    print(json.dumps(value), flush=True)
