"""Whether a command asks for the run that is already in its folder."""

import dataclasses

from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import RunSpec
from ctrl_ft.training.run import Run
from ctrl_ft.weights.opening import open_model
from ctrl_ft.weights.pretrained import Pretrained

# Where they are not given.
_WORKED_OUT = [
    "steps",
    "sequence_len",
    "optimizer",
    "learning_rate",
    "warmup_steps",
    "code_tokens",
    "crossover",
    "replay",
]


def base_of(run: Run, settings: config.Train) -> Pretrained:
    """A run under way goes on with the commit that it began with, read as it was then."""
    if not run.has_progress:
        return open_model(settings.model, settings).holding(settings.sequence_len)
    stored = run.read()
    commit = stored.get("base_commit") if stored["settings"]["model"] == settings.model else None
    base = open_model(settings.model, settings, commit).holding(stored["settings"]["sequence_len"])
    return base.as_fingerprinted(stored["base_fingerprint"])


def inherit(run: Run, settings: config.Train, base: Pretrained) -> config.Train:
    """For a run under way: fill the open settings as it did, and refuse any that would make it another run."""
    stored = run.read()
    earlier = stored["settings"]
    left_open = [name for name in _WORKED_OUT if getattr(settings, name) is None]
    inherited = {name: earlier[name] for name in left_open if not (name == "steps" and settings.epochs)}
    if settings.half_weights is None and stored["plan"].get("half_weights"):  # Even if more memory is free by now.
        inherited["half_weights"] = True
    settings = dataclasses.replace(settings, **inherited)
    was = RunSpec.of(earlier, stored["base_fingerprint"], stored["recipe"])
    now = RunSpec.of(vars(settings), base.fingerprint, stored["recipe"])
    if was == now:
        return settings

    changes = [(f"--{name}", value, now.options()[name]) for name, value in was.options().items()]
    changes = [(flag, old, new) for flag, old, new in changes if old != new]
    changes = changes or [
        ("--model", f"{earlier['model']} ({was.base_fingerprint})", f"{base.name} ({base.fingerprint})")
    ]
    differences = "; ".join(f"{name} was {old}, and is now {new}" for name, old, new in changes)
    raise InputError(
        f"{run.path} holds a run with other settings: {differences}. "
        "Go back to those to resume it, or choose another --output for a new run."
    )
