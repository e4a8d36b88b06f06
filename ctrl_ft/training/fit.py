"""A run from start to end: check, start or resume, train, and write the finished model."""

import contextlib
import dataclasses
import gc
from pathlib import Path
from typing import Any

from ctrl_ft import config, console, files
from ctrl_ft.data import sources
from ctrl_ft.errors import InputError
from ctrl_ft.runtime import placement
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.training import prepare, signals
from ctrl_ft.training.planner import Job
from ctrl_ft.training.run import Run, require_run_or_unused
from ctrl_ft.weights import checkpoint, folder
from ctrl_ft.weights.opening import open_model
from ctrl_ft.weights.pretrained import Pretrained


def job_for(settings: config.Train, base: Pretrained) -> Job:
    length = prepare.sequence_len(settings, base)
    workers = placement.cluster_size() if settings.strategy == "multi_worker" else 1
    place = placement.place(settings)
    return Job(
        base.architecture, settings, place, length, workers * len(place.devices) if settings.strategy != "single" else 1
    )


def _wait_for_all(strategy: Any) -> None:
    tf = import_tensorflow()
    strategy.reduce("sum", strategy.run(lambda: tf.constant(1.0)), axis=None).numpy()


def _state(path: Path | None) -> dict[str, Any]:
    return files.read_versioned(path / checkpoint.STATE)["progress"] if path else {"step": 0, "stopped_early": False}


def _finish(job: prepare.Prepared) -> None:
    """The model is made from a checkpoint, tensor by tensor, so a kill at this point loses nothing."""
    run = job.run
    last = checkpoint.path_of(run.path, checkpoint.steps_in(run.path)[-1])
    state = _state(last)
    if state["stopped_early"] and state["best_step"]:
        console.say(f"Stopped early at step {state['step']}. The model is that of step {state['best_step']}, the best.")
        last = checkpoint.path_of(run.path, state["best_step"])
        if not checkpoint.is_whole(last):
            raise InputError(f"{last} is damaged. Pass --patience 0 to train on from the latest checkpoint.")
    model = checkpoint.read(last, lambda _: job.base)
    if run.model.exists():
        run.set_model_aside(folder.read(run.model).history["steps"])
    folder.write(model, run.model)


def fit(settings: config.Train, output: Path) -> list[str]:
    """Returns the codes that were trained. There are none if the run was finished, or if this is not the chief."""
    inputs = sources.find(settings.input)
    data = prepare.data_fingerprint(settings, inputs)
    require_run_or_unused(output)
    base = open_model(settings.model, settings)
    if Path(base.name).is_absolute() and output.resolve().is_relative_to(base.name):
        raise InputError(f"--output {output} is inside the base model, which is never written to. Choose another.")
    shape = job_for(settings, base)
    run = Run(output)
    if not run.has_progress:
        shape.plan()
    strategy = placement.make_strategy(settings, shape.placement)
    is_chief = strategy.extended.should_checkpoint

    with run.locked() if is_chief else contextlib.nullcontext():
        if not is_chief:
            _wait_for_all(strategy)
        if not is_chief or run.has_progress:
            settings = prepare.inherit(run, settings, data, base)
        if is_chief:
            prepare.make_records(run, settings, inputs, base)
        job = prepare.prepare(run, settings, base, shape.placement, shape.replicas)
        latest = next(checkpoint.whole_ones(output), None)
        state = _state(latest)
        made = folder.read(run.model).history["steps"] if run.model.exists() else 0
        if job.steps < max(state["step"], made):
            raise InputError(
                f"{output} is at step {max(state['step'], made)}, past --steps {job.steps}. Pass more steps."
            )
        stopped = state["stopped_early"] and settings.patience
        finished = made == job.steps or (stopped and made == state["best_step"])
        if is_chief and not finished:
            description = {"data_fingerprint": data, "base_fingerprint": base.fingerprint}
            run.write(
                {"settings": dataclasses.asdict(job.settings), "plan": dataclasses.asdict(job.plan), **description}
            )
            run.rewind(state["step"])
        if is_chief and settings.strategy == "multi_worker":
            _wait_for_all(strategy)
        if finished:
            console.say(f"{output} is already finished, at step {made}. Pass more --steps to train it further.")
            return []

        if state["step"] < job.steps and not stopped:
            from ctrl_ft.training import loop

            console.say(f"{shape.placement.describe(shape.replicas)} Strategy: {settings.strategy}.")
            prepare.announce(job)
            if latest:
                console.say(f"Resuming from step {state['step']}.")
            loop.train(job, strategy, latest)
            gc.collect()  # The graphs of a large model are hundreds of megabytes, in reference cycles.
        if is_chief:
            _finish(job)
            signals.beat(job.placement.kind)
    return list(job.records.codes) if is_chief else []
