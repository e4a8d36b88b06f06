"""What `plan` says of a run: its base, its memory and disk, and with its text also its steps and its time."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from ctrl_ft.data.records.store import Records
from ctrl_ft.messages import console
from ctrl_ft.planning import timing
from ctrl_ft.planning.planner import Planner
from ctrl_ft.recovery.run import Run
from ctrl_ft.recovery.run_data import RunData
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import ScratchSpec
from ctrl_ft.training import auto, prepare, teachers
from ctrl_ft.training.fit import planner_for
from ctrl_ft.weights.opening import open_model
from ctrl_ft.weights.pretrained import Pretrained

_SIZES = "steps", "batch_size", "code_tokens", "crossover", "replay", "teacher"  # These follow from the text.


def _open(settings: config.Plan, name: str) -> Pretrained:
    return open_model(name, ScratchSpec.of(vars(settings))).with_context(settings.sequence_len)


def _planner(settings: config.Plan, base: Pretrained) -> Planner:
    """The planner for these settings. Several GPUs that are only named get the better way to share the work."""
    if settings.cards > 1 and settings.strategy == "single":
        return planner_for(dataclasses.replace(settings, strategy="mirrored"), base).or_sharded()
    return planner_for(settings, base)


def _of_memory(planner: Planner) -> dict[str, Any]:
    fitting = planner.fitting()
    footprint = planner.footprint
    chosen = fitting or planner.smallest()
    options = {name: getattr(planner.settings, name) for name in ("model", "method", "strategy")}
    return {
        "fits": fitting is not None,
        "peak_bytes": footprint.peak(chosen),
        "parts": footprint.parts(chosen),
        "available_bytes": planner.placement.memory,
        "disk_bytes": footprint.disk(chosen),
        "settings": {**options, "sequence_len": planner.sequence_len, **chosen.summary()},
        "advice": None if fitting else planner.advice(),
        "seconds": None,
        "seconds_by_phase": {},
    }


def _with_text(settings: config.Plan, folder: Path) -> dict[str, Any]:
    """Build the run's records in `folder`, and forecast the whole run."""
    data = RunData(Run(folder), settings)
    is_auto = settings.model == config.AUTO
    base = _open(settings, auto.stand_in(data.is_for_chat()) if is_auto else settings.model)
    with console.silenced():
        data.build_or_check(base)
    records = Records(data.folder)
    if is_auto:
        settings = auto.choose(settings, base, records, _planner(settings, base))
        base = _open(settings, settings.model)
    sized, work = prepare.foresee(settings, base, records, _planner(settings, base).placement)
    planner = _planner(sized, base)
    seconds = timing.seconds_by_phase(work, base.architecture, sized.method, planner.placement, planner.replicas)
    found = _of_memory(planner)
    drafting_bytes = teachers.peak_bytes(work.teacher) if work.teacher else 0
    if drafting_bytes > found["peak_bytes"]:
        found |= {"peak_bytes": drafting_bytes, "parts": {"teacher": drafting_bytes}}
    found["settings"] |= {name: getattr(sized, name) for name in _SIZES} | {"distill_steps": work.distilling_steps}
    return found | {"seconds": sum(seconds.values()), "seconds_by_phase": seconds}


def forecast(settings: config.Plan) -> dict[str, Any]:
    """Forecast a run without reading a weight. Without any text, only its memory and disk are known."""
    if not settings.input and not settings.records:
        return _of_memory(_planner(settings, _open(settings, settings.model)))
    with tempfile.TemporaryDirectory() as folder:
        return _with_text(settings, Path(folder))
