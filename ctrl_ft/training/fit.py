"""A run from start to end: check, start or resume, train, and write the finished model."""

import contextlib
import gc
from collections.abc import Sequence
from pathlib import Path

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.planning.planner import Planner
from ctrl_ft.recovery import identity, signals
from ctrl_ft.recovery.progress import Callback, Progress
from ctrl_ft.recovery.run import Run, require_run_or_unused
from ctrl_ft.recovery.run_data import Recall, RunData
from ctrl_ft.runtime import placement, process, strategies
from ctrl_ft.settings import config
from ctrl_ft.training import prepare
from ctrl_ft.weights import checkpoint, folder
from ctrl_ft.weights.pretrained import Pretrained


def planner_for(settings: config.Train, base: Pretrained) -> Planner:
    length = prepare.sequence_len(settings, base)
    workers = strategies.cluster_size() if settings.strategy == "multi_worker" else 1
    place = placement.place(settings)
    for warning in place.warnings:
        console.warn(warning)
    replicas = 1 if settings.strategy == "single" else workers * len(place.devices)
    return Planner(base.architecture, settings, place, length, replicas)


def _is_over(prepared: prepare.Prepared, progress: Progress) -> bool:
    return progress.step == prepared.spec.steps or (progress.stopped_early and prepared.settings.patience > 0)


def _result(prepared: prepare.Prepared, progress: Progress) -> int:
    """The step whose weights are the run's model."""
    return progress.best_step if prepared.keeps_best and progress.best_step else progress.step


def _is_finished(prepared: prepare.Prepared, progress: Progress) -> bool:
    run, steps, made = prepared.run, prepared.spec.steps, prepared.run.model_steps()
    if steps < (reached := max(progress.step, made)):
        raise InputError(f"{run.path} is at step {reached}, past --steps {steps}. Pass more steps.")
    if made == steps and not (prepared.settings.keep_best and progress.step):
        return True
    if made and not checkpoint.steps_in(run.path):
        raise InputError(
            f"{run.path} has a model, but no checkpoint to go on from. To train that model further, start a new run "
            f"with --model {run.path} and another --output."
        )
    return _is_over(prepared, progress) and made == _result(prepared, progress)


def _write_model(prepared: prepare.Prepared) -> None:
    """It is made from a checkpoint, tensor by tensor, so a kill at this point loses nothing."""
    run = prepared.run
    progress = Progress.at(checkpoint.path_of(run.path, checkpoint.steps_in(run.path)[-1]))
    path = checkpoint.path_of(run.path, step := _result(prepared, progress))
    if progress.step < prepared.spec.steps:
        console.say(f"Stopped early, at step {progress.step}.")
    if step != progress.step:
        console.say(f"The model is that of step {step}, which had the best validation loss.")
        if not checkpoint.is_whole(path):
            raise InputError(f"{path} is damaged. Pass --keep_best=false to take the latest checkpoint.")
    if run.model_steps() != step:
        run.set_model_aside()
        folder.write(checkpoint.read(path, lambda _: prepared.base), run.model)


def fit(settings: config.Train, output: Path, recall: Recall, callbacks: Sequence[Callback] = ()) -> list[str]:
    """Returns the codes that were trained. There are none if the run was finished, or if this is not the chief."""
    run = Run(output)
    data = RunData(run, settings)
    require_run_or_unused(output)
    base = identity.base_of(run, settings)
    if Path(base.name).is_absolute() and output.resolve().is_relative_to(base.name):
        raise InputError(f"--output {output} is inside the base model, which is never written to. Choose another.")
    outline = planner_for(settings, base)
    if not run.has_progress:
        outline.plan()  # Refuses what cannot fit, before any text is read.
    if run.recipe.uses_stored_softmax:
        base = base.with_stored_softmax()
    if settings.deterministic:
        process.import_tensorflow().config.experimental.enable_op_determinism()
    strategy = strategies.make_strategy(settings, outline.placement)
    workers = strategies.Workers(strategy)
    is_chief = workers.is_chief

    with run.locked() if is_chief else contextlib.nullcontext():
        if not is_chief:
            workers.wait()  # Until the chief has written the records and the settings.
        if not is_chief or run.has_progress:
            settings = identity.inherit(run, settings, base)
        if is_chief:
            data.settle(base, recall)
            run.set_damaged_model_aside()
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

        if not _is_over(prepared, progress):
            from ctrl_ft.training import loop

            console.say(f"{outline.placement.describe(outline.replicas)} Strategy: {settings.strategy}.")
            prepare.announce(prepared)
            if latest:
                console.say(f"Resuming from step {progress.step}.")
            loop.train(prepared, strategy, latest, callbacks)
            gc.collect()  # The graphs of a large model are hundreds of megabytes, in reference cycles.
            process.return_freed_memory()
        if is_chief:
            _write_model(prepared)
            signals.beat(outline.placement.kind)
    return list(prepared.records.codes) if is_chief else []
