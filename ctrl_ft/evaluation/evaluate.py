"""Measure one model or several, write their report, and return it as plain data."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctrl_ft.evaluation import bases, naming, texts
from ctrl_ft.evaluation.answers import Answer
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.recovery import lineage
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.settings import config
from ctrl_ft.storage import files
from ctrl_ft.weights.opening import open_model
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:  # These import TensorFlow, which waits until the inputs have been checked.
    from ctrl_ft.evaluation.figures import Load
    from ctrl_ft.evaluation.report import Section

_OUR_REPORT = b'<meta name="generator" content="ctrl-ft">'


def _report_path(settings: config.Evaluate, models: list[Pretrained]) -> Path:
    run = lineage.run_of(models[0]) if len(models) == 1 else None
    path = Path(settings.output or (run.path if run else Path()) / "report.html")
    path = path / "report.html" if path.is_dir() else path
    if path.exists() and _OUR_REPORT not in path.read_bytes()[:200]:
        raise InputError(f"{path} is not a report of ours, and is never overwritten. Choose another {flag('output')}.")
    return path


def _section(name: str, model: Pretrained, settings: config.Evaluate, load: "Load") -> "Section":
    compared_with = bases.find(model, settings)
    with texts.find(settings, model) as real:
        import_tensorflow()
        from ctrl_ft.evaluation import figures, findings, report

        measured = figures.measure(model, compared_with, real, settings, load)
    run = lineage.run_of(model)
    return report.Section(name, measured, findings.of(measured), run.read_metrics() if run else [])


def _in_words(answers: Mapping[str, Answer], advice: list[str]) -> dict[str, Any]:
    return {
        "answers": {question: str(answer) for question, answer in answers.items()},
        "news": {question: answer.news for question, answer in answers.items()},
        "advice": advice,
    }


def _result_of_one(section: "Section", path: Path) -> dict[str, Any]:
    from ctrl_ft.evaluation import tables

    answers = {answer.question: answer for answer in section.findings.answers}
    return {
        **_in_words(answers, section.findings.advice),
        **dataclasses.asdict(section.figures),
        "tables": tables.of_one_model(section.figures),
        "report": str(path),
    }


def _result_of_several(titles: Sequence[str], sections: Sequence["Section"], path: Path) -> dict[str, Any]:
    """Each question and piece of advice is led by its model's title. All models' plain answers come first."""
    from ctrl_ft.evaluation import findings, tables

    _, figures, found, _ = zip(*sections, strict=True)
    titled = list(zip(titles, found, strict=True))
    summaries = {f"{title}: {answer.question}": answer for title, each in titled for answer in each.summary}
    answers = {f"{title}: {answer.question}": answer for title, each in titled for answer in each.answers}
    advice = [f"{title}: {line}" for title, each in titled for line in each.advice]
    return {
        **_in_words(summaries | answers, findings.about_comparing(figures) + advice),
        "models": [_result_of_one(section, path) for section in sections],
        "tables": [tables.side_by_side(titles, figures, found)],
        "report": str(path),
    }


def evaluate(settings: config.Evaluate, load: "Load") -> dict[str, Any]:
    models = [open_model(name, base_model=settings.base_model) for name in settings.model or [None]]
    path = _report_path(settings, models)
    names = naming.distinct_names(settings.model)
    sections = [_section(name, model, settings, load) for name, model in zip(names, models, strict=True)]
    from ctrl_ft.evaluation import report

    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(path, report.render(sections))
    if len(sections) == 1:
        return _result_of_one(sections[0], path)
    return _result_of_several(settings.model, sections, path)
