"""Take a prepared run through those of its phases that are not yet over, and write its model."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.recovery import signals, tidying
from ctrl_ft.recovery.progress import Callback, Progress
from ctrl_ft.runtime import process, strategies
from ctrl_ft.storage import files
from ctrl_ft.training import distilling, loop
from ctrl_ft.training.phase import Later, Phase
from ctrl_ft.training.prepare import Prepared
from ctrl_ft.training.tuning import Tuning
from ctrl_ft.weights import checkpoint, folder
from ctrl_ft.weights.pretrained import Pretrained


def _has_model_of(prepared: Prepared, step: int) -> bool:
    """Whether the run's folder has the finished model of this tuning step, with the later phases that are asked for."""
    history = prepared.run.model_history()
    return (
        history.get("steps") == step
        and history.get("rewrite_steps", 0) == prepared.resolved.rewrite_steps
        and history.get("distill_steps", 0) == distilling.steps_of(prepared)
        and history.items() >= prepared.resolved.encoder_entry.items()
    )


def is_finished(prepared: Prepared, progress: Progress) -> bool:
    """Whether the run already has the model that is asked for. Raises if it has not, and cannot get there."""
    run = prepared.run
    steps = prepared.resolved.steps
    model_steps = run.model_history().get("steps", 0)
    reached = max(tidying.furthest(run, progress).step, model_steps)
    if steps < reached:
        raise InputError(f"{run.path} is at step {reached}, past {flag('steps', steps)}. Pass more steps.")
    may_want_an_earlier_step = prepared.resolved.settings.keep_best and progress.step
    if _has_model_of(prepared, steps) and not may_want_an_earlier_step:
        return True
    if model_steps and not checkpoint.steps_in(run.path):
        raise InputError(
            f"{run.path} has a model, but no checkpoint to go on from. To train that model further, start a new run "
            f"with {flag('model', str(run.path))} and another {flag('output')}."
        )
    tuning = Tuning.of(prepared)
    return tuning.is_over(progress) and _has_model_of(prepared, tuning.kept_step(progress))


def _finish(phase: Phase, latest: Path | None, strategy: Any, callbacks: Sequence[Callback]) -> Pretrained:
    """Train what is left of a phase after its checkpoint `latest`, and return its model."""
    workers = strategies.Workers(strategy)
    progress = Progress.at(latest)
    is_over = phase.is_over(progress)
    workers.wait()  # Until every worker knows that. Rewinding would change the answer.
    with workers.chief_first():
        if workers.is_chief:
            phase.run.path.mkdir(parents=True, exist_ok=True)
            files.remove_partials(phase.run.path / "checkpoints")
            if not (is_over and phase.run.discarded_progress.exists()):
                phase.run.rewind(progress.step)
            phase.get_ready()
    if not is_over:
        phase.announce()
        if latest:
            console.say(f"Resuming from step {progress.step}.")
        loop.train(phase, strategy, latest, callbacks)
        gc.collect()  # The graphs of a large model are hundreds of megabytes, in reference cycles.
        process.return_freed_memory()
    workers.wait()  # Until the chief has saved the last checkpoint.
    if workers.is_chief:
        phase.tidy()
    return phase.result()


def _free_the_disk(prepared: Prepared, taken: Sequence[Phase]) -> None:
    """Cut down the checkpoints of the phases that trained every weight, unless the user has said how many to keep."""
    settings = prepared.resolved.settings
    if settings.keep_checkpoints or settings.method == "lora":
        return
    for phase in taken:
        if not phase.only_codes:
            tidying.keep_only(phase.run, phase.steps_to_keep())


def run_all(
    prepared: Prepared, later: Later, latest: Path | None, strategy: Any, callbacks: Sequence[Callback]
) -> None:
    """Tune, do the `later` work, and write the model.

    `latest` is the tuning's checkpoint to go on from. `callbacks` follow the tuning alone.
    """
    run = prepared.run
    tuning = Tuning.of(prepared)
    is_chief = strategy.extended.should_checkpoint
    if is_chief and not tuning.is_over(Progress.at(latest)):
        for stale in filter(Path.exists, (run.rewriting, run.distilling)):  # They fit the weights of an earlier step.
            files.remove_folder(stale)
    model = _finish(tuning, latest, strategy, callbacks)
    taken: list[Phase] = [tuning]
    for kind in later.phases:
        phase = kind.after(prepared, model)
        if phase:
            model = _finish(phase, phase.run.latest, strategy, callbacks=())
            taken.append(phase)
    if is_chief:
        if not _has_model_of(prepared, model.history["steps"]):
            model = later.finish(prepared, model)
            run.set_model_aside()
            folder.write(model, run.model)
        run.write(prepared.description(is_finished=True))
        if tuning.is_over(Progress.at(tuning.last_checkpoint() if tuning.resolved.steps else None)):
            _free_the_disk(prepared, taken)  # A run that a callback has ended can still go on exactly.
        signals.beat(prepared.resolved.plan.placement.kind)
