"""The start of a run: check what is asked, take the folder, and settle what is left to do."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ctrl_ft.data.records.store import Records
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.planning import cards
from ctrl_ft.planning.planner import Planner
from ctrl_ft.recovery import identity, tidying
from ctrl_ft.recovery.progress import Callback, Progress
from ctrl_ft.recovery.run import Run, require_run_or_unused
from ctrl_ft.recovery.run_data import RunData
from ctrl_ft.runtime import placement, process, strategies
from ctrl_ft.settings import config
from ctrl_ft.training import auto, prepare, replay
from ctrl_ft.weights.opening import open_model
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.training.phase import Later


def planner_for(settings: config.Train, base: Pretrained) -> Planner:
    """A planner for training `base` on the devices that the settings select, or on the GPU that they describe."""
    length = prepare.sequence_len(settings, base)
    workers = strategies.cluster_size() if strategies.has_workers(settings) else 1
    if isinstance(settings, config.Plan) and settings.card:
        place = cards.placement(settings)
    else:
        place = placement.place(settings)
    for warning in place.warnings:
        console.warn(warning)
    replicas = 1 if settings.strategy == "single" else workers * len(place.devices)
    return Planner(base.architecture, settings, place, length, replicas)


def _open_base(run: Run, settings: config.Train) -> tuple[Pretrained, Planner]:
    """Open the run's base model, and return it with its planner.

    A new run that cannot fit in memory is refused here, before any text or weight is read.
    """
    require_run_or_unused(run.path)
    base = identity.base_of(run, settings)
    if Path(base.name).is_absolute() and run.path.resolve().is_relative_to(base.name):
        output = flag("output", str(run.path))
        raise InputError(f"{output} is inside the base model, which is never written to. Choose another.")
    outline = planner_for(settings, base)
    if run.has_progress:
        return base, outline
    outline.plan()  # Raises if nothing fits.
    return base.with_stored_softmax(), outline


def _with_chosen_base(
    run: Run, settings: config.Train, stand_in: Pretrained, records: Records, outline: Planner, is_chief: bool
) -> config.Train:
    """The settings with the base and the method that `auto` stands for. Other workers take the chief's choice."""
    if not is_chief:
        stored = run.read()["settings"]
        return dataclasses.replace(settings, model=stored["model"], method=stored["method"])
    chosen = auto.choose(settings, stand_in, records, outline)
    auto.download(chosen.model)
    return chosen


def _say_it_is_finished(prepared: prepare.Prepared, progress: Progress) -> None:
    further = "More --steps train it further."
    if progress.is_out_of_patience(prepared.resolved.settings.patience):
        further = "Its validation loss had stopped falling. To train it further, pass a higher --patience, or 0."
    console.say(f"{prepared.run.path} is already finished, at step {prepared.run.model_history()['steps']}. {further}")


def fit(
    settings: config.Train, output: Path, later: Callable[[], "Later"], callbacks: Sequence[Callback] = ()
) -> list[str]:
    """Start or resume the run in `output`, and train it to its end.

    `later` gives the work that follows the tuning. It is called late, since importing a phase imports TensorFlow.
    Returns the codes that were trained. There are none if the run was already finished, or if this is not the chief.
    """
    run = Run(output)
    data = RunData(run, settings)
    is_auto = settings.model == config.AUTO
    if is_auto:
        require_run_or_unused(run.path)
        base = open_model(auto.stand_in(data.is_for_chat()))
        outline = planner_for(settings, base)
    else:
        base, outline = _open_base(run, settings)
    if settings.deterministic:
        process.import_tensorflow().config.experimental.enable_op_determinism()
    strategy = strategies.make_strategy(settings, outline.placement)
    workers = strategies.Workers(strategy)
    from ctrl_ft.training import phases  # It imports TensorFlow.

    with run.locked() if workers.is_chief else contextlib.nullcontext():
        with workers.chief_first():  # It writes the records and the settings, which the others read.
            if run.has_progress:
                settings = identity.inherit(run, settings, base)
            if workers.is_chief:
                data.build_or_check(base)
            if is_auto:
                settings = _with_chosen_base(run, settings, base, Records(data.folder), outline, workers.is_chief)
                base, outline = _open_base(run, settings)
            if not workers.is_chief:
                settings = identity.inherit(run, settings, base)
            elif run.has_progress:
                run.set_damaged_model_aside()
                run.drop_unfinished_blank_filling()
            else:
                replay.write(run, settings, base, Records(data.folder))
            latest = run.latest
            prepared = prepare.prepare(run, settings, base, outline, data, latest)
            for phase in later().phases:
                phase.check(prepared)
            is_finished = phases.is_finished(prepared, Progress.at(latest))
            if workers.is_chief and not (is_finished and run.read()["is_finished"]):
                run.write(prepared.description(is_finished))
        if is_finished:
            _say_it_is_finished(prepared, tidying.furthest(run, Progress.at(latest)))
            return []
        phases.run_all(prepared, later(), latest, strategy, callbacks)
    return list(prepared.records.codes) if workers.is_chief else []
