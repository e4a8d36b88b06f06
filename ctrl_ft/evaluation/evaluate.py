"""Measure one model or several, and write their reports."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctrl_ft.evaluation import texts
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.recovery import lineage
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.settings import config
from ctrl_ft.storage import files
from ctrl_ft.weights.opening import open_base, open_model
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.evaluation.figures import Figures
    from ctrl_ft.inference.engine import Engine

_OUR_REPORT = b'<meta name="generator" content="ctrl-ft">'
Load = Callable[[Pretrained], "Engine"]


def _base(model: Pretrained, moved_to: str | None) -> Pretrained | None:
    if not model.history:  # Either never tuned, or imported from a layout that does not say from what.
        return None if model.codes.no_code_is_learned else model
    try:
        return open_base(model.history, moved_to)
    except InputError as error:
        console.warn(f"The figures that need the base model are left out. {error}")
        return None


def _report_path(settings: config.Evaluate, models: list[Pretrained]) -> Path:
    run = lineage.run_of(models[0]) if len(models) == 1 else None
    path = Path(settings.output or (run.path if run else Path()) / "report.html")
    path = path / "report.html" if path.is_dir() else path
    if path.exists() and _OUR_REPORT not in path.read_bytes()[:200]:
        raise InputError(f"{path} is not a report of ours, and is never overwritten. Choose another --output.")
    return path


def _measure(model: Pretrained, settings: config.Evaluate, load: Load) -> "Figures":
    base = _base(model, settings.base_model)
    reference = open_model(settings.reference_model) if settings.reference_model else base
    with texts.find(settings, model) as real:
        import_tensorflow()
        from ctrl_ft.evaluation import figures

        return figures.measure(model, base, reference, real, settings, load)


def evaluate(settings: config.Evaluate, load: Load) -> dict[str, Any]:
    models = [open_model(name, base_model=settings.base_model) for name in settings.model or [None]]
    path = _report_path(settings, models)
    measured = [_measure(model, settings, load) for model in models]
    from ctrl_ft.evaluation import findings, report

    sections = [
        report.Section(
            title, figures, findings.answers(figures), findings.advise(figures), run.read_metrics() if run else []
        )
        for title, figures, run in zip(settings.model, measured, map(lineage.run_of, models), strict=True)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(path, report.render(sections))
    results = [
        dataclasses.asdict(s.figures)
        | {"answers": s.answers, "advice": s.advice, "report": str(path), "tables": report.tables(s.figures)}
        for s in sections
    ]
    if len(results) == 1:
        return results[0]
    lines = [*findings.about_comparing(measured), *(f"{s.title}: {line}" for s in sections for line in s.advice)]
    each = {f"{s.title}: {question}": answer for s in sections for question, answer in s.answers.items()}
    tables = [report.side_by_side(sections)]
    return {"models": results, "answers": each, "advice": lines, "report": str(path), "tables": tables}
