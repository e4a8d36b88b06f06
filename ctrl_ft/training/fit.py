"""A run from start to end: check, start or resume, train, and write the finished model."""

import contextlib
import gc
from pathlib import Path

from ctrl_ft.data import sources
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.runtime import placement, process, strategies
from ctrl_ft.settings import config
from ctrl_ft.training import identity, prepare, signals
from ctrl_ft.training.planner import Planner
from ctrl_ft.training.progress import Progress
from ctrl_ft.training.run import Run, require_run_or_unused
from ctrl_ft.weights import checkpoint, folder
from ctrl_ft.weights.opening import open_model
from ctrl_ft.weights.pretrained import Pretrained


def planner_for(settings: config.Train, base: Pretrained) -> Planner:
    length = prepare.sequence_len(settings, base)
    workers = strategies.cluster_size() if settings.strategy == "multi_worker" else 1
    place = placement.place(settings)
    replicas = 1 if settings.strategy == "single" else workers * len(place.devices)
    return Planner(base.architecture, settings, place, length, replicas)


def _stopped_at_best(prepared: prepare.Prepared, progress: Progress) -> int | None:
    """The step whose weights are the result, if the run has stopped early."""
    return progress.best_step if progress.stopped_early and prepared.settings.patience else None


def _is_finished(prepared: prepare.Prepared, progress: Progress) -> bool:
    made = prepared.run.model_steps()
    if prepared.spec.steps < (reached := max(progress.step, made)):
        raise InputError(
            f"{prepared.run.path} is at step {reached}, past --steps {prepared.spec.steps}. Pass more steps."
        )
    return made in (prepared.spec.steps, _stopped_at_best(prepared, progress))


def _write_model(prepared: prepare.Prepared) -> None:
    """It is made from a checkpoint, tensor by tensor, so a kill at this point loses nothing."""
    path = checkpoint.path_of(prepared.run.path, checkpoint.steps_in(prepared.run.path)[-1])
    if best := _stopped_at_best(prepared, Progress.at(path)):
        console.say(f"Stopped early. The model is that of step {best}, which had the best validation loss.")
        path = checkpoint.path_of(prepared.run.path, best)
        if not checkpoint.is_whole(path):
            raise InputError(f"{path} is damaged. Pass --patience 0 to train on from the latest checkpoint.")
    prepared.run.set_model_aside()
    folder.write(checkpoint.read(path, lambda _: prepared.base), prepared.run.model)


def fit(settings: config.Train, output: Path) -> list[str]:
    """Returns the codes that were trained. There are none if the run was finished, or if this is not the chief."""
    inputs = sources.find(settings.input)
    data = identity.data_fingerprint(settings, inputs)
    require_run_or_unused(output)
    run, base = Run(output), open_model(settings.model, settings)
    if Path(base.name).is_absolute() and output.resolve().is_relative_to(base.name):
        raise InputError(f"--output {output} is inside the base model, which is never written to. Choose another.")
    outline = planner_for(settings, base)
    if not run.has_progress:
        outline.plan()  # Refuses what cannot fit, before any text is read.
    if settings.deterministic:
        process.import_tensorflow().config.experimental.enable_op_determinism()
    strategy = strategies.make_strategy(settings, outline.placement)
    workers = strategies.Workers(strategy)
    is_chief = workers.is_chief

    with run.locked() if is_chief else contextlib.nullcontext():
        if not is_chief:
            workers.wait()  # Until the chief has written the records and the settings.
        if not is_chief or run.has_progress:
            settings = identity.inherit(run, settings, data, base)
        if is_chief:
            prepare.make_records(run, settings, inputs, base)
        prepared = prepare.prepare(run, settings, base, outline, data)
        latest = next(checkpoint.whole_ones(output), None)
        progress = Progress.at(latest)
        finished = _is_finished(prepared, progress)
        if is_chief and not finished:
            run.write(prepared.description())
            run.rewind(progress.step)
        if is_chief:
            workers.wait()
        if finished:
            console.say(f"{output} is already finished, at step {run.model_steps()}. More --steps train it further.")
            return []

        if progress.step < prepared.spec.steps and not _stopped_at_best(prepared, progress):
            from ctrl_ft.training import loop

            console.say(f"{outline.placement.describe(outline.replicas)} Strategy: {settings.strategy}.")
            prepare.announce(prepared)
            if latest:
                console.say(f"Resuming from step {progress.step}.")
            loop.train(prepared, strategy, latest)
            gc.collect()  # The graphs of a large model are hundreds of megabytes, in reference cycles.
            process.return_freed_memory()
        if is_chief:
            _write_model(prepared)
            signals.beat(outline.placement.kind)
    return list(prepared.records.codes) if is_chief else []
