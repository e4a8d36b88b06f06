"""Measure whether the codes steer and what that costs the text, and write report.html."""

import sys

from ctrl_ft.cli.command import JSON, Command, Values, print_json
from ctrl_ft.messages import console
from ctrl_ft.settings import config


def _run(values: Values) -> None:
    from ctrl_ft import api

    as_json = values.pop("json", False)
    figures = api.evaluate(**values)
    if as_json:
        print_json(figures)
        return
    for header, rows in figures["tables"]:
        console.table(header, rows)
        print()
    for line in (*map(" ".join, figures["answers"].items()), *figures["advice"]):
        print(console.printable(line))
    console.say(f"The report is {figures['report']}")


main = Command(__doc__, config.Evaluate, _run, JSON, usual=("model", "input", "samples"))

if __name__ == "__main__":
    sys.exit(main())
