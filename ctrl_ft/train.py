"""Fine-tune a model on text under control codes, or resume a run."""

import shlex
import sys
from pathlib import Path

from ctrl_ft.cli import original
from ctrl_ft.cli.command import Command, Values
from ctrl_ft.messages import console
from ctrl_ft.settings import config

_LONGEST_PROMPT = 300
_PROMPTS_TO_CHOOSE_FROM = 8


def _next_commands(run: Path) -> list[list[str]]:
    """The commands to try a finished run with. They have a code and a prompt of the kind that it was trained on."""
    from ctrl_ft.recovery import lineage
    from ctrl_ft.weights.opening import open_model

    model = open_model(str(run))
    codes = model.codes
    named = [name for name in codes.prefixes if codes.column_of.get(name) not in codes.numbers]
    code = next(iter(codes.default), (named or list(codes.prefixes))[-1])
    prompt = ["--prompt", ""]
    if model.taught.form == "conversations":
        prompt = ["--chat", "--prompt", "Hello!"]
    elif model.taught.form == "prompts":
        records = lineage.trace(model).by_code.get(code)
        exchanges = records.exchanges(code, _PROMPTS_TO_CHOOSE_FROM) if records else []
        shortest = min((model.tokenizer.decode(ids) for ids, _ in exchanges), key=len, default="")
        prompt = ["--prompt", shortest if len(shortest) <= _LONGEST_PROMPT else "YOUR PROMPT"]

    commands = [["generate", "--model", str(run), "--control_code", code, *prompt]]
    if model.taught.rewrites:
        commands.append(["rewrite", "--model", str(run), "--control_code", code, "--text", "YOUR TEXT"])
    return [*commands, ["evaluate", "--model", str(run)]]


def _run(given: Values) -> None:
    from ctrl_ft import api

    values = original.for_training(given)
    run = api.train(**values)
    if not values.get("max_restarts") and (run / "model").is_dir():
        console.say(f"\nThe model is in {run}. Next:")
        for command in _next_commands(run):
            console.say(f"  ctrl-ft {shlex.join(command)}")


_USUAL = (
    "input",
    "output",
    "model",
    "time_budget",
    "text_column",
    "code_column",
    "number_column",
    "prompt_column",
    "documents",
    "validation_input",
    "skip_bad_rows",
    "keep_names",
    "keep_identifiers",
    "rewrite",
    "epochs",
    "learning_rate",
    "method",
    "memory_limit",
    "seed",
    "config",
)
main = Command(__doc__, config.Train, _run, aliases=original.TRAINING, usual=_USUAL)

if __name__ == "__main__":
    sys.exit(main())
