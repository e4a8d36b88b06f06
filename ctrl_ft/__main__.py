"""`ctrl-ft NAME` is `python -m ctrl_ft.NAME`."""

import importlib
import sys

from ctrl_ft import __version__
from ctrl_ft.cli.command import Command
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError, nearest

COMMANDS = (
    "build_records",
    "train",
    "generate",
    "rewrite",
    "synthesize",
    "evaluate",
    "attribute",
    "export",
    "serve",
    "plan",
    "devices",
)


def command(name: str) -> Command:
    """Import the module of the command `name`, and return its `Command`."""
    found: Command = importlib.import_module(f"ctrl_ft.{name}").main
    return found


def main() -> int:
    """Run the command that the first argument names, and return its exit status."""
    name, *arguments = sys.argv[1:] or ["--help"]
    if name == "--version":
        print(__version__)
        return 0
    if name in ("-h", "--help", "help"):
        print("Fine-tune a transformer that writes under control codes. Each command takes --help.\n")
        for each in COMMANDS:
            print(f"  ctrl-ft {each:<14} {command(each).summary}")
        return 0
    module = name.replace("-", "_")
    if module not in COMMANDS:
        console.say(f"Error: There is no command {name!r}. {nearest(name, COMMANDS)}")
        return InputError.exit_status
    return command(module)(arguments)


if __name__ == "__main__":
    sys.exit(main())
