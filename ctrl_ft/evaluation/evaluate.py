"""Find a run's records and base model, measure it, and write the report."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctrl_ft.data import builder, importing, sources
from ctrl_ft.data.records import Records
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.settings import config
from ctrl_ft.storage import files, formats
from ctrl_ft.training.run import Run
from ctrl_ft.weights.opening import open_base, open_model
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

_OUR_REPORT = b'<meta name="generator" content="ctrl-ft">'


def _run_of(model: Pretrained) -> Run | None:
    return next((Run(folder) for folder in Path(model.name).parents[:2] if formats.RUN.is_in(folder)), None)


@contextlib.contextmanager
def _records(settings: config.Evaluate, model: Pretrained, run: Run | None) -> Iterator[Records]:
    paths = list(map(Path, settings.records))
    if not paths and not settings.input:
        if run is None:
            raise InputError(
                f"{settings.model} is not in a run folder. Pass the text it was tuned on: --records or --input."
            )
        paths = [run.records] if run.records.exists() else list(map(Path, run.read()["settings"]["records"]))
    with tempfile.TemporaryDirectory() as temporary:
        output = Path(temporary, "records")
        if settings.input:
            yield builder.build(sources.find(settings.input), settings, model.tokenizer, output)
        elif len(paths) == 1 and not paths[0].is_file():
            yield Records(paths[0])
        else:
            yield importing.gather(paths, model.tokenizer, model.name, settings.validation_fraction, output)


def _base(model: Pretrained) -> Pretrained | None:
    if not model.history:  # Either never tuned, or imported from a layout that does not say from what.
        return None if model.codes.no_code_is_learned else model
    try:
        return open_base(model.history)
    except InputError as error:
        console.warn(f"The figures that need the base model are left out. {error}")
        return None


def evaluate(settings: config.Evaluate, load: Callable[[Pretrained], "Engine"]) -> dict[str, Any]:
    model = open_model(settings.model)
    run = _run_of(model)
    path = Path(settings.output or (run.path if run else Path()) / "report.html")
    path = path / "report.html" if path.is_dir() else path
    if path.exists() and _OUR_REPORT not in path.read_bytes()[:200]:
        raise InputError(f"{path} is not a report of ours, and is never overwritten. Choose another --output.")
    base = _base(model)
    reference = open_model(settings.reference_model) if settings.reference_model else base
    with _records(settings, model, run) as records:
        records.require_tokenizer(model.tokenizer, model.name)
        for name in records.codes:
            model.codes.find(name)
        import_tensorflow()
        from ctrl_ft.evaluation import advice, figures, report

        measured = figures.measure(model, base, reference, records, settings, load)
    lines = advice.advise(measured)
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(path, report.render(measured, lines, run.read_metrics() if run else []))
    return {**dataclasses.asdict(measured), "advice": lines, "report": str(path), "tables": report.tables(measured)}
