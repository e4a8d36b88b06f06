"""Whether a command asks for the run that is already in its folder."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ctrl_ft.data.records.store import Records
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.recovery.run import Run
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import ScratchSpec, defining_options
from ctrl_ft.weights import default_bases
from ctrl_ft.weights.opening import open_model
from ctrl_ft.weights.pretrained import Pretrained

# These can be added to a run, or changed.
_OF_LATER_PHASES = "distill_steps", "rewrite", "rewrite_steps", "teacher", "encoder"

_Train = TypeVar("_Train", bound=config.Train)


def _built_for(settings: config.Train) -> str | None:
    """The model whose tokenizer made the given records, if they name one."""
    models = (Records(path).manifest["model"] for path in map(Path, settings.records) if path.is_dir())
    return next(filter(None, models), None)


def with_model(settings: _Train) -> _Train:
    """The settings with the stored run's base and method, or the records' base, where those are `auto`.

    The base stays `auto` only for a new run that may take any default base, and then so does the method.
    """
    run = Run(Path(settings.output)) if settings.output else None
    stored = run.read()["settings"] if run and run.is_under_way else {}
    built_for = _built_for(settings) if settings.model == config.AUTO and not stored else None
    model = settings.model
    if model == config.AUTO and stored:
        model = stored["model"]
    elif built_for and not default_bases.is_one(built_for):
        model = built_for
    elif model == config.AUTO and not settings.input and not settings.records:
        model = config.DEFAULT_MODEL  # The demo stays small.
    method = settings.method
    if method == config.AUTO and model != config.AUTO:
        method = stored.get("method", "full")
    return dataclasses.replace(settings, model=model, method=method)


def require_no_other_text(run: Run, demo_inputs: Sequence[str]) -> None:
    """Raise if a command that names no text, and so asks for the demo, is given the folder of a run on other text."""
    if not run.is_under_way:
        return
    stored = run.read()["settings"]["input"]
    if {each.partition("=")[0] for each in stored} != {each.partition("=")[0] for each in demo_inputs}:
        raise InputError(
            f"{run.path} holds a run, and this command names no text. Repeat that run's whole command, with its "
            f"{flag('input')} or {flag('records')}, and add what is new."
        )


def base_of(run: Run, settings: config.Train) -> Pretrained:
    """Open the run's base model. A run under way gets the commit that it began with, read as it was then."""
    sizes = ScratchSpec.of(vars(settings))
    if not run.has_progress:
        return open_model(settings.model, sizes).with_context(settings.sequence_len)
    stored = run.read()
    commit = stored.get("base_commit") if stored["settings"]["model"] == settings.model else None
    base = open_model(settings.model, sizes, commit).with_context(stored["settings"]["sequence_len"])
    base = base.as_fingerprinted(stored["base_fingerprint"])
    return base if base.fingerprint == stored["base_fingerprint"] else base.with_stored_softmax()


def with_stored_privacy(run: Run, settings: config.Train) -> config.Train:
    """The settings with `keep_names` and `keep_identifiers` on if the run began so. They need not be passed again."""
    earlier = run.read()["settings"]
    return dataclasses.replace(
        settings,
        keep_names=settings.keep_names or earlier["keep_names"],
        keep_identifiers=settings.keep_identifiers or earlier["keep_identifiers"],
    )


def changed_options(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """For an error message, a phrase about each option whose value has changed."""
    return [f"{flag(name)} was {was[name]}, and is now {now[name]}" for name in was if was[name] != now[name]]


def inherit(run: Run, settings: config.Train, base: Pretrained) -> config.Train:
    """The settings, with each open option filled from the run under way. Raises if they describe another run."""
    stored = run.read()
    earlier = stored["settings"]
    was = defining_options(earlier)
    later_phases = {name: earlier.get(name) for name in _OF_LATER_PHASES}
    inherited = {name: value for name, value in (was | later_phases).items() if getattr(settings, name) is None}
    if settings.steps is None and not settings.epochs:
        inherited["steps"] = earlier["steps"]
        if settings.keep_best is None:
            inherited["keep_best"] = earlier.get("keep_best") or None
    if settings.half_weights is None and stored["plan"].get("half_weights"):  # Even if more memory is free by now.
        inherited["half_weights"] = True
    settings = dataclasses.replace(with_stored_privacy(run, settings), **inherited)

    changes = changed_options(was, defining_options(vars(settings)))
    if not changes and base.fingerprint != stored["base_fingerprint"]:
        old_base = f"{earlier['model']} ({stored['base_fingerprint']})"
        changes.append(f"{flag('model')} was {old_base}, and is now {base.name} ({base.fingerprint})")
    if changes:
        raise InputError(
            f"{run.path} holds a run with other settings: {'; '.join(changes)}. "
            f"Go back to those to resume it, or choose another {flag('output')} for a new run."
        )
    return settings
