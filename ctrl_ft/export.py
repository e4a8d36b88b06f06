"""Write a model for TensorFlow, for transformers, or for ctrl-ft on another machine."""

import sys

from ctrl_ft.cli import original
from ctrl_ft.cli.command import Command, Values
from ctrl_ft.settings import config


def _run(values: Values) -> None:
    from ctrl_ft import api

    print(api.export(**original.renamed(values, original.MODEL)))


main = Command(__doc__, config.Export, _run, aliases=original.MODEL, usual=("model", "format", "output"))

if __name__ == "__main__":
    sys.exit(main())
