"""Tokenize text files and tables into TFRecords."""

import sys
from pathlib import Path

from ctrl_ft.cli.command import JSON, Command, Values, print_json
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config

_ORIGINAL = {
    "text_file": (str, "As in the original make_tf_records.py: one file, written to FILE.tfrecords here."),
    "control_code": (str, "The code of --text_file."),
    "sequence_len": (int, "Accepted from the original's commands. Records serve any length, so pass it to train."),
}


def _translate_original(values: Values) -> None:
    path, code = values.pop("text_file", None), values.pop("control_code", None)
    values.pop("sequence_len", None)
    if path is None and code is None:
        return
    if not path or not code or "input" in values:
        raise InputError("--text_file and --control_code go together, in place of --input CODE=PATH.")
    values["input"] = {code: path}
    values.setdefault("output", Path(path).name.lower() + ".tfrecords")
    for folder in (Path(), Path("..")):  # Where the original keeps CTRL's vocabulary.
        if (folder / "vocab").is_file():
            values.setdefault("model", folder)


def _run(values: Values) -> None:
    from ctrl_ft import api
    from ctrl_ft.data import builder, records

    as_json = values.pop("json", False)
    _translate_original(values)
    summary = api.build_records(**values)
    if as_json:
        print_json(summary)
    else:
        builder.show({code: records.CodeCounts(**counts) for code, counts in summary["codes"].items()}, sys.stdout)
        console.say(f"The records are in {values['output']}. Pass them to train as --records.")


main = Command(__doc__, config.BuildRecords, _run, JSON | _ORIGINAL)

if __name__ == "__main__":
    sys.exit(main())
