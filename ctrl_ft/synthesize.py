"""Write new labelled rows to a table."""

import sys

from ctrl_ft.cli.command import JSON, Command, Values, print_json
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config


def _run(values: Values) -> None:
    from ctrl_ft import api
    from ctrl_ft.synthesis.summary import sentences

    as_json = values.pop("json", False)
    if not values.get("output"):
        raise InputError(f"Pass {flag('rows')}, the number to make, and {flag('output')}, the table to write.")
    summary = api.synthesize(**values)
    if as_json:
        print_json(summary)
    else:
        print(console.printable("\n".join(sentences(summary))))


main = Command(__doc__, config.Synthesize, _run, JSON, usual=("model", "rows", "output", "control_code"))

if __name__ == "__main__":
    sys.exit(main())
