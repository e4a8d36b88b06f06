"""Print docs/flags.md from the commands themselves: python tools/write_flag_reference.py > docs/flags.md"""

import collections

from ctrl_ft.__main__ import COMMANDS, command

INTRODUCTION = """# Flags

Each command is `ctrl-ft NAME` or `python -m ctrl_ft.NAME`. Results go to stdout and progress to stderr. The exit status
is 0 when done, 2 when the input is wrong, 75 when stopped early and resumable, and 1 for anything else.

A `--config` file has the flags' names as keys. Keys of other commands are passed over, and unknown ones are refused.
Paths in it are relative to the working folder. `tools/write_flag_reference.py` writes this page."""


def main() -> None:
    takers = collections.defaultdict(list)
    for name in COMMANDS:
        for flag in command(name).usage():
            takers[flag].append(name)
    groups = collections.defaultdict(list)
    for flag, names in takers.items():
        groups["Every command" if len(names) == len(COMMANDS) else ", ".join(names)].append(flag)
    print(INTRODUCTION)
    for title, flags in groups.items():
        print(f"\n## {title}\n\n| flag | meaning |\n| --- | --- |")
        for usage, meaning in flags:
            print("| `{}` | {} |".format(usage.replace("|", r"\|"), meaning))


if __name__ == "__main__":
    main()
