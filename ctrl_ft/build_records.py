"""Tokenize text files and tables into TFRecords."""

import sys

from ctrl_ft.cli import original
from ctrl_ft.cli.command import JSON, Command, Values, print_json
from ctrl_ft.messages import console
from ctrl_ft.settings import config


def _run(values: Values) -> None:
    from ctrl_ft import api
    from ctrl_ft.data.records import builder, store

    as_json = values.pop("json", False)
    values = original.for_records(values)
    summary = api.build_records(**values)
    if as_json:
        print_json(summary)
    else:
        counts_by_code = {code: store.CodeCounts(**counts) for code, counts in summary["codes"].items()}
        builder.show(counts_by_code, sys.stdout)
        console.say(f"The records are in {values['output']}. Pass them to train as --records.")


main = Command(
    __doc__,
    config.BuildRecords,
    _run,
    JSON | original.RECORDS,
    usual=("input", "output", "model", "text_column", "code_column"),
)

if __name__ == "__main__":
    sys.exit(main())
