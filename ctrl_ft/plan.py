"""Say what a run would need, whether it fits, and how long it would take, without loading the model."""

import sys
from typing import Any

from ctrl_ft.cli import original
from ctrl_ft.cli.command import JSON, Command, Values, print_json
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.planning.timing import spoken
from ctrl_ft.settings import config


def _show(plan: dict[str, Any]) -> None:
    totals = {name: plan[f"{name}_bytes"] for name in ("peak", "available", "disk")}
    sizes = plan["parts"] | totals
    console.table(["part", "GB"], ([name, f"{size / 1e9:.2f}"] for name, size in sizes.items()))
    if plan["seconds"]:
        print()
        seconds = plan["seconds_by_phase"] | {"in all": plan["seconds"]}
        console.table(["phase", "about"], ([name, spoken(time)] for name, time in seconds.items()))
    else:
        print("\nPass the text as --input for the steps and the time.")
    print("\nSettings:", ", ".join(f"{name} {value}" for name, value in plan["settings"].items()))


def _run(values: Values) -> None:
    from ctrl_ft import api

    as_json = values.pop("json", False)
    plan = api.plan(**original.renamed(values, original.TRAINING))
    if as_json:
        print_json(plan)
    else:
        _show(plan)
    if not plan["fits"]:
        raise InputError(plan["advice"])


main = Command(
    __doc__,
    config.Plan,
    _run,
    JSON,
    original.TRAINING,
    usual=("input", "model", "time_budget", "method", "sequence_len", "card"),
)

if __name__ == "__main__":
    sys.exit(main())
