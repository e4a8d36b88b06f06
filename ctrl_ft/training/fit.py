"""A run from start to end: check, start or resume, train, and write the finished model."""

import contextlib
import dataclasses
import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.planning import cards
from ctrl_ft.planning.planner import Planner
from ctrl_ft.recovery import identity, signals
from ctrl_ft.recovery.progress import Callback, Progress
from ctrl_ft.recovery.run import Run, require_run_or_unused
from ctrl_ft.recovery.run_data import Recall, RunData
from ctrl_ft.runtime import placement, process, strategies
from ctrl_ft.settings import config
from ctrl_ft.storage import files
from ctrl_ft.training import distillation, prepare
from ctrl_ft.weights import checkpoint, folder
from ctrl_ft.weights.pretrained import Pretrained


def planner_for(settings: config.Train, base: Pretrained) -> Planner:
    length = prepare.sequence_len(settings, base)
    workers = strategies.cluster_size() if strategies.has_workers(settings) else 1
    place = (
        cards.placement(settings) if isinstance(settings, config.Plan) and settings.card else placement.place(settings)
    )
    for warning in place.warnings:
        console.warn(warning)
    replicas = 1 if settings.strategy == "single" else workers * len(place.devices)
    return Planner(base.architecture, settings, place, length, replicas)


def _is_over(prepared: prepare.Prepared, progress: Progress) -> bool:
    return progress.step == prepared.spec.steps or (progress.stopped_early and prepared.settings.patience > 0)


def _result(prepared: prepare.Prepared, progress: Progress) -> int:
    """The step whose weights are the run's model."""
    return progress.best_step if prepared.keeps_best and progress.best_step else progress.step


def _is_made(prepared: prepare.Prepared, step: int) -> bool:
    """Whether the run's model is that of this step, distilled as is asked."""
    made = prepared.run.model_history()
    return (made.get("steps"), made.get("distill_steps", 0)) == (step, distillation.steps_after(prepared, step))


def _is_finished(prepared: prepare.Prepared, progress: Progress) -> bool:
    run, steps, made = prepared.run, prepared.spec.steps, prepared.run.model_history().get("steps", 0)
    if steps < (reached := max(progress.step, made)):
        raise InputError(f"{run.path} is at step {reached}, past --steps {steps}. Pass more steps.")
    if _is_made(prepared, steps) and not (prepared.settings.keep_best and progress.step):
        return True
    if made and not checkpoint.steps_in(run.path):
        raise InputError(
            f"{run.path} has a model, but no checkpoint to go on from. To train that model further, start a new run "
            f"with --model {run.path} and another --output."
        )
    return _is_over(prepared, progress) and _is_made(prepared, _result(prepared, progress))


def _tuned(prepared: prepare.Prepared) -> Pretrained:
    """It is read from a checkpoint, tensor by tensor, so a kill from here on loses nothing."""
    run = prepared.run
    if not prepared.spec.steps:
        return dataclasses.replace(prepared.start, history=prepared.history(Progress()))
    progress = Progress.at(checkpoint.path_of(run.path, checkpoint.steps_in(run.path)[-1]))
    path = checkpoint.path_of(run.path, step := _result(prepared, progress))
    if progress.step < prepared.spec.steps:
        console.say(f"Stopped early, at step {progress.step}.")
    if step != progress.step:
        console.say(f"The model is that of step {step}, which had the best validation loss.")
        if not checkpoint.is_whole(path):
            raise InputError(f"{path} is damaged. Pass --keep_best=false to take the latest checkpoint.")
    return checkpoint.read(path, lambda _: prepared.base)


def _train(prepared: prepare.Prepared, strategy: Any, latest: Path | None, callbacks: Sequence[Callback]) -> None:
    from ctrl_ft.training import loop

    if latest:
        console.say(f"Resuming from step {Progress.at(latest).step}.")
    loop.train(prepared, strategy, latest, callbacks)
    gc.collect()  # The graphs of a large model are hundreds of megabytes, in reference cycles.
    process.return_freed_memory()


def _distilled(tuning: prepare.Prepared, strategy: Any, workers: strategies.Workers) -> Pretrained:
    """The run's model, with its codes distilled if they are to be."""
    workers.wait()  # Until the chief has saved the last checkpoint.
    tuned = _tuned(tuning)
    if (prepared := distillation.prepare(tuning, tuned)) is None:
        return tuned
    run, steps = prepared.run, prepared.spec.steps
    latest = next(checkpoint.whole_ones(run.path), None)
    step = Progress.at(latest).step
    if workers.is_chief:
        (run.path / "checkpoints").mkdir(parents=True, exist_ok=True)
        files.remove_partials(run.path / "checkpoints")
        run.rewind(step)
    if step < steps:
        console.say(f"Distilling guidance into the codes: {steps:,} steps. --distill_steps 0 does without.")
        _train(prepared, strategy, latest, callbacks=())
    workers.wait()
    return distillation.result(prepared)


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
        if is_chief and not finished and not _is_over(prepared, progress) and run.distilling.exists():
            files.remove_folder(run.distilling)  # It fits the weights of an earlier step.
        if is_chief:
            workers.wait()
        if finished:
            made = run.model_history()["steps"]
            console.say(f"{output} is already finished, at step {made}. More --steps train it further.")
            return []

        if not _is_over(prepared, progress):
            console.say(f"{outline.placement.describe(outline.replicas)} Strategy: {settings.strategy}.")
            prepare.announce(prepared)
            _train(prepared, strategy, latest, callbacks)
        model = _distilled(prepared, strategy, workers)
        if is_chief:
            if not _is_made(prepared, model.history["steps"]):
                run.set_model_aside()
                folder.write(model, run.model)
            signals.beat(outline.placement.kind)
    return list(prepared.records.codes) if is_chief else []
