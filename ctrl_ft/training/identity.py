"""Whether a command asks for the run that is already in its folder."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ctrl_ft.data import sources
from ctrl_ft.data.records import Records
from ctrl_ft.data.sources import Source
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import RunSpec
from ctrl_ft.storage import formats
from ctrl_ft.training.run import Run
from ctrl_ft.weights.opening import open_model
from ctrl_ft.weights.pretrained import Pretrained

# Where they are not given.
_WORKED_OUT = "steps", "sequence_len", "optimizer", "learning_rate", "warmup_steps", "code_tokens", "crossover"


def stored_data(settings: config.Train) -> Path | None:
    """The one folder of records that is used where it lies, if that is what was given."""
    path = Path(settings.records[0]) if len(settings.records) == 1 else None
    return None if path is None or path.is_file() else path


def data_fingerprint(settings: config.Train, inputs: Sequence[Source], held_out: Sequence[Source]) -> str:
    if stored := stored_data(settings):
        return str(Records(stored).manifest["fingerprint"])
    paths = [path / formats.RECORDS.file if path.is_dir() else path for path in map(Path, settings.records)]
    for path in paths:
        if not path.is_file():
            raise InputError(f"{path} does not exist. Pass a folder that build_records wrote, or a .tfrecords file.")
    trained = sources.signature([*inputs, *(Source(path, None, False) for path in paths)])
    return f"{trained}+{sources.signature(held_out)}" if held_out else trained


def base_of(run: Run, settings: config.Train) -> Pretrained:
    """A run under way goes on with the commit that it began with, read as it was then."""
    if not run.has_progress:
        return open_model(settings.model, settings)
    stored = run.read()
    commit = stored.get("base_commit") if stored["settings"]["model"] == settings.model else None
    return open_model(settings.model, settings, commit).as_fingerprinted(stored["base_fingerprint"])


def inherit(run: Run, settings: config.Train, data: str, base: Pretrained) -> config.Train:
    """For a run under way: fill the open settings as it did, and refuse any that would make it another run."""
    stored = run.read()
    earlier = stored["settings"]
    left_open = [name for name in _WORKED_OUT if getattr(settings, name) is None]
    inherited = {name: earlier[name] for name in left_open if not (name == "steps" and settings.epochs)}
    settings = dataclasses.replace(settings, **inherited)
    was = RunSpec.of(earlier, stored["data_fingerprint"], stored["base_fingerprint"], stored["recipe"])
    now = RunSpec.of(vars(settings), data, base.fingerprint, stored["recipe"])
    if was == now:
        return settings

    changes = [(f"--{name}", value, now.options()[name]) for name, value in was.options().items()]
    changes = [(flag, old, new) for flag, old, new in changes if old != new]
    if was.data_fingerprint != data:
        changes.append(
            ("the text", f"fingerprint {was.data_fingerprint}", f"{data} (--input, --validation_input or --records)")
        )
    changes = changes or [
        ("--model", f"{earlier['model']} ({was.base_fingerprint})", f"{base.name} ({base.fingerprint})")
    ]
    differences = "; ".join(f"{name} was {old}, and is now {new}" for name, old, new in changes)
    raise InputError(
        f"{run.path} holds a run with other settings: {differences}. "
        "Go back to those to resume it, or choose another --output for a new run."
    )
