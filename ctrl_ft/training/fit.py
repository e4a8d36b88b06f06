"""A run from start to end: check, start or resume, train, and write the finished model."""

import contextlib
import gc
from pathlib import Path
from typing import Any

from ctrl_ft.data import sources
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.runtime import placement, process
from ctrl_ft.settings import config
from ctrl_ft.training import identity, prepare, signals
from ctrl_ft.training.planner import Job
from ctrl_ft.training.progress import Progress
from ctrl_ft.training.run import Run, require_run_or_unused
from ctrl_ft.weights import checkpoint, folder
from ctrl_ft.weights.opening import open_model
from ctrl_ft.weights.pretrained import Pretrained


def job_for(settings: config.Train, base: Pretrained) -> Job:
    length = prepare.sequence_len(settings, base)
    workers = placement.cluster_size() if settings.strategy == "multi_worker" else 1
    place = placement.place(settings)
    replicas = 1 if settings.strategy == "single" else workers * len(place.devices)
    return Job(base.architecture, settings, place, length, replicas)


def _wait_for_all(strategy: Any) -> None:
    tf = process.import_tensorflow()
    strategy.reduce("sum", strategy.run(lambda: tf.constant(1.0)), axis=None).numpy()


def _stopped_at_best(job: prepare.Prepared, progress: Progress) -> int | None:
    """The step whose weights are the result, if the run has stopped early."""
    return progress.best_step if progress.stopped_early and job.settings.patience else None


def _is_finished(job: prepare.Prepared, progress: Progress) -> bool:
    made = job.run.model_steps()
    if job.steps < (reached := max(progress.step, made)):
        raise InputError(f"{job.run.path} is at step {reached}, past --steps {job.steps}. Pass more steps.")
    return made in (job.steps, _stopped_at_best(job, progress))


def _write_model(job: prepare.Prepared) -> None:
    """It is made from a checkpoint, tensor by tensor, so a kill at this point loses nothing."""
    path = checkpoint.path_of(job.run.path, checkpoint.steps_in(job.run.path)[-1])
    if best := _stopped_at_best(job, Progress.at(path)):
        console.say(f"Stopped early. The model is that of step {best}, which had the best validation loss.")
        path = checkpoint.path_of(job.run.path, best)
        if not checkpoint.is_whole(path):
            raise InputError(f"{path} is damaged. Pass --patience 0 to train on from the latest checkpoint.")
    job.run.set_model_aside()
    folder.write(checkpoint.read(path, lambda _: job.base), job.run.model)


def fit(settings: config.Train, output: Path) -> list[str]:
    """Returns the codes that were trained. There are none if the run was finished, or if this is not the chief."""
    inputs = sources.find(settings.input)
    data = identity.data_fingerprint(settings, inputs)
    require_run_or_unused(output)
    run, base = Run(output), open_model(settings.model, settings)
    if Path(base.name).is_absolute() and output.resolve().is_relative_to(base.name):
        raise InputError(f"--output {output} is inside the base model, which is never written to. Choose another.")
    outline = job_for(settings, base)
    if not run.has_progress:
        outline.plan()  # Refuses what cannot fit, before any text is read.
    strategy = placement.make_strategy(settings, outline.placement)
    is_chief = strategy.extended.should_checkpoint

    with run.locked() if is_chief else contextlib.nullcontext():
        if not is_chief:
            _wait_for_all(strategy)  # Until the chief has written the records and the settings.
        if not is_chief or run.has_progress:
            settings = identity.inherit(run, settings, data, base)
        if is_chief:
            prepare.make_records(run, settings, inputs, base)
        job = prepare.prepare(run, settings, base, outline.placement, outline.replicas)
        latest = next(checkpoint.whole_ones(output), None)
        progress = Progress.at(latest)
        finished = _is_finished(job, progress)
        if is_chief and not finished:
            run.write(job.description(data))
            run.rewind(progress.step)
        if is_chief and settings.strategy == "multi_worker":
            _wait_for_all(strategy)
        if finished:
            console.say(f"{output} is already finished, at step {run.model_steps()}. More --steps train it further.")
            return []

        if progress.step < job.steps and not _stopped_at_best(job, progress):
            from ctrl_ft.training import loop

            console.say(f"{outline.placement.describe(outline.replicas)} Strategy: {settings.strategy}.")
            prepare.announce(job)
            if latest:
                console.say(f"Resuming from step {progress.step}.")
            loop.train(job, strategy, latest)
            gc.collect()  # The graphs of a large model are hundreds of megabytes, in reference cycles.
            process.return_freed_memory()
        if is_chief:
            _write_model(job)
            signals.beat(job.placement.kind)
    return list(job.records.codes) if is_chief else []
