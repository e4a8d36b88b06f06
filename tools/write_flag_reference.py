"""Print docs/flags.md from the commands themselves: python tools/write_flag_reference.py > docs/flags.md"""

from ctrl_ft.__main__ import COMMANDS, command

INTRODUCTION = """# Flags

Each command is `ctrl-ft NAME` or `python -m ctrl_ft.NAME`. Results go to stdout and progress to stderr. The exit status
is 0 when done, 2 when the input is wrong, 75 when stopped early and resumable, and 1 for anything else.

A `--config` file has the flags' names as keys. Keys of other commands are passed over, and unknown ones are refused.
Paths in it are relative to the working folder. `tools/write_flag_reference.py` writes this page."""


def main() -> None:
    print(INTRODUCTION, end="\n\n")
    print(" | ".join(f"[{name}](#{name})" for name in COMMANDS))
    for name in COMMANDS:
        print(f"\n## {name}\n\n{command(name).summary}\n\n| flag | meaning |\n| --- | --- |")
        for row in command(name).usage():
            print("| `{}` | {} |".format(*(cell.replace("|", r"\|") for cell in row)))


if __name__ == "__main__":
    main()
