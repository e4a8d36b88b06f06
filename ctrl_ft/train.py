"""Fine-tune a model on text under control codes, or resume a run."""

import shlex
import sys
from pathlib import Path

from ctrl_ft.cli.command import Command, Values
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config


def _run(given: Values) -> None:
    from ctrl_ft import api

    values = main.renamed(given)
    if "model_dir" in given and not values.keys() & {"input", "records"}:  # As the original training.py does.
        values["records"] = sorted(Path().glob("*.tfrecords"))
        if not values["records"]:
            raise InputError("There is no *.tfrecords in this folder. Pass --records or --input.")
    run = api.train(**values)
    if not values.get("max_restarts") and (run / "model").is_dir():
        model, code = shlex.quote(str(run)), shlex.quote(api.load(run).codes[-1])
        console.say(f"\nThe model is in {run}. Next:")
        console.say(f"  ctrl-ft generate --model {model} --control_code {code} --prompt 'It was'")
        console.say(f"  ctrl-ft evaluate --model {model}")


main = Command(__doc__, config.Train, _run, aliases={"model_dir": "model", "iterations": "steps"})

if __name__ == "__main__":
    sys.exit(main())
