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
    found: Command = importlib.import_module(f"ctrl_ft.{name}").main
    return found


def main() -> int:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name == "--version":
        print(__version__)
    elif name in ("-h", "--help", "help"):
        print("Fine-tune a transformer that writes under control codes. Each command takes --help.\n")
        print("\n".join(f"  ctrl-ft {name:<14} {command(name).summary}" for name in COMMANDS))
    elif name.replace("-", "_") in COMMANDS:
        return command(name.replace("-", "_"))(arguments)
    else:
        console.say(f"Error: There is no command {name!r}. {nearest(name, COMMANDS)}")
        return InputError.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
