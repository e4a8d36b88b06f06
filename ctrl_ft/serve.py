"""Serve a model over HTTP, with OpenAI's API and a playground."""

import sys

from ctrl_ft.cli.command import Command, Values
from ctrl_ft.settings import config


def _run(values: Values) -> None:
    from ctrl_ft import api

    api.serve(**values)


main = Command(__doc__, config.Serve, _run)

if __name__ == "__main__":
    sys.exit(main())
