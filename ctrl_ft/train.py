"""Fine-tune a model on text under control codes, or resume a run."""

import shlex
import sys
from pathlib import Path

from ctrl_ft.cli import original
from ctrl_ft.cli.command import Command, Values
from ctrl_ft.messages import console
from ctrl_ft.settings import config

_LONGEST_PROMPT = 300


def _flags_to_try(run: Path) -> list[str]:
    """A code and a prompt of the kind that the model was taught."""
    from ctrl_ft.recovery import lineage
    from ctrl_ft.weights.opening import open_model

    model = open_model(str(run))
    code = next(iter(model.codes.default), list(model.codes.prefixes)[-1])
    if model.taught.form == "conversations":
        return ["--control_code", code, "--chat", "--prompt", "Hello!"]
    records = lineage.trace(model).by_code.get(code) if model.taught.form == "prompts" else None
    prompts = [model.tokenizer.decode(prompt) for prompt, _ in records.exchanges(code, 8)] if records else []
    prompt = min(prompts, key=len, default="")
    return ["--control_code", code, "--prompt", prompt if len(prompt) <= _LONGEST_PROMPT else "YOUR PROMPT"]


def _run(given: Values) -> None:
    from ctrl_ft import api

    values = original.for_training(given)
    run = api.train(**values)
    if not values.get("max_restarts") and (run / "model").is_dir():
        model, flags = shlex.quote(str(run)), _flags_to_try(run)
        console.say(f"\nThe model is in {run}. Next:")
        console.say(f"  ctrl-ft generate --model {model} {shlex.join(flags)}")
        if values.get("rewrite"):
            console.say(f"  ctrl-ft rewrite --model {model} {shlex.join(flags[:2])} --text 'YOUR TEXT'")
        console.say(f"  ctrl-ft evaluate --model {model}")


_USUAL = (
    "input",
    "output",
    "model",
    "text_column",
    "code_column",
    "rewrite",
    "epochs",
    "method",
    "strategy",
    "memory_limit",
)
main = Command(__doc__, config.Train, _run, aliases=original.TRAINING, usual=_USUAL)

if __name__ == "__main__":
    sys.exit(main())
