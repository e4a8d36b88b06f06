"""Say whether a model is good, whether it is safe to share, and what to do next, and write report.html."""

import sys

from ctrl_ft.cli.command import JSON, Command, Values, print_json
from ctrl_ft.messages import console
from ctrl_ft.settings import config


def _run(values: Values) -> None:
    from ctrl_ft import api
    from ctrl_ft.evaluation import terminal

    as_json = values.pop("json", False)
    result = api.evaluate(**values)
    if as_json:
        print_json(result)
        return
    terminal.show(result)
    console.say(f"The report is {result['report']}")


main = Command(__doc__, config.Evaluate, _run, JSON, usual=("model", "input", "samples"))

if __name__ == "__main__":
    sys.exit(main())
