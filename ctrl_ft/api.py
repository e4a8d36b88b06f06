"""The public Python functions. Each takes the flags of its command as keywords, and raises `InputError` for bad ones.

TensorFlow is imported only when something has to compute, so mistakes are reported at once.
"""

import contextlib
import dataclasses
import importlib
import reprlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from ctrl_ft.api_model import Model, Sample
from ctrl_ft.data.reading import demo, sources
from ctrl_ft.data.records import builder
from ctrl_ft.inference.attribution import Attribution
from ctrl_ft.inference.loading import Use, load_engine
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import DiskError, Diverged, Error, InputError, Interrupted
from ctrl_ft.recovery import identity, lineage, signals, supervisor
from ctrl_ft.recovery.progress import Callback
from ctrl_ft.rewriting.table import Rewriting
from ctrl_ft.runtime import gpus, machine, placement
from ctrl_ft.settings import config
from ctrl_ft.settings.inputs import Texts
from ctrl_ft.settings.keywords import PathLike, takes
from ctrl_ft.settings.spec import ScratchSpec
from ctrl_ft.storage import files
from ctrl_ft.tables import extending
from ctrl_ft.tables.filling import Filling
from ctrl_ft.tables.task import Task
from ctrl_ft.training import fit
from ctrl_ft.training.showing import show_samples
from ctrl_ft.weights.opening import open_model, open_tokenizer
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.training.phase import Phase

__all__ = [
    "Attribution",
    "DiskError",
    "Diverged",
    "Error",
    "InputError",
    "Interrupted",
    "Model",
    "Sample",
    "Texts",
    "attribute",
    "build_records",
    "devices",
    "evaluate",
    "export",
    "generate",
    "load",
    "plan",
    "rewrite",
    "serve",
    "synthesize",
    "train",
]

_Train = TypeVar("_Train", bound=config.Train)
_DEMO_STEPS, _DEMO_LENGTH = 60, 64
_WRITERS = {"saved_model": "exports.saved_model.writer"}
_WRITERS |= {name: f"exports.{name}" for name in ("ctrl_ft", "huggingface", "adapter", "peft", "gguf", "litert")}
_WITH_A_TEMPLATE = "huggingface", "peft", "gguf"


@takes(config.Loading)
def load(model: PathLike, **hardware: Any) -> Model:
    """Open a model to write with."""
    settings = config.Loading.of(model=model, **hardware)
    return Model(_open(settings), settings)


def _open(settings: config.Loading) -> Pretrained:
    return open_model(settings.model, base_model=settings.base_model)


def _output(output: str | None) -> Path:
    if not output:
        raise InputError("Pass --output, the folder to create.")
    files.require_unused(Path(output))
    return Path(output)


@takes(config.BuildRecords)
def build_records(**options: Any) -> dict[str, Any]:
    """Tokenize text into a folder of TFRecords, and return each code's counts."""
    settings = config.BuildRecords.of(**options)
    if not settings.input:
        raise InputError("Pass the text to read: --input CODE=PATH, or --input with a table.")
    inputs, held_out = sources.find(settings.input, settings), sources.find(settings.validation_input, settings)
    output, tokenizer = _output(settings.output), open_tokenizer(settings.model)
    name = str(Path(settings.model).resolve()) if Path(settings.model).exists() else settings.model
    built = builder.build(inputs, held_out, settings, tokenizer, output, name)
    builder.preview(built, tokenizer)
    return {"codes": built.manifest["codes"]}


def _with_the_models_own_text(settings: _Train) -> _Train:
    """A tuned model that is given no text goes on with its own. With no steps either, only its codes are distilled."""
    if settings.input or settings.records or not Path(settings.model or "").is_dir() or not settings.model:
        return settings
    if not (model := open_model(settings.model)).tuned_codes:
        return settings
    if (records := lineage.records_of(model)) is None:
        raise InputError(
            f"The records that {settings.model} was tuned on are gone, or have changed. Pass the text as --input or "
            "--records, with --steps 0 to only distil its codes."
        )
    steps = settings.steps if settings.epochs else settings.steps or 0
    return dataclasses.replace(settings, records=(str(records.folder),), steps=steps)


def _held_as_it_was_tuned(settings: _Train) -> _Train:
    """A model that is only to be distilled is held in as few bits as its tuning held it, and so fits where that did."""
    if (
        settings.steps != 0
        or settings.quantize != "none"
        or settings.half_weights
        or not Path(settings.model or "-").is_dir()
    ):
        return settings
    tuning = open_model(settings.model).history.get("settings", {})
    if tuning.get("method") != "lora":
        return settings
    return dataclasses.replace(settings, method="lora", quantize=tuning.get("quantize", settings.quantize))


def _folder_name(model: str) -> str:
    """The name of a run that has no `output`: that of its base, without a file's ending such as `.ckpt`."""
    path = Path(model)
    is_a_file_ending = path.suffix.removeprefix(".").isalpha()  # In Qwen2.5-0.5B, it is none.
    return path.stem if is_a_file_ending else path.name or "model"


@contextlib.contextmanager
def _with_defaults(settings: config.Train) -> Iterator[config.Train]:
    """Without any text, this is the demo."""
    settings = _held_as_it_was_tuned(_with_the_models_own_text(settings))
    is_demo = not settings.input and not settings.records
    name = "demo" if is_demo and not settings.model else _folder_name(identity.model_for(settings))
    settings = dataclasses.replace(settings, output=settings.output or str(Path("runs", name)))
    settings = dataclasses.replace(settings, model=identity.model_for(settings))
    if not is_demo:
        yield settings
        return
    with demo.inputs() as inputs:
        steps = _DEMO_STEPS if settings.steps is None and not settings.epochs else settings.steps
        length = settings.sequence_len or _DEMO_LENGTH
        yield dataclasses.replace(settings, input=tuple(inputs), steps=steps, sequence_len=length)


def _later_phases() -> Sequence[type["Phase"]]:
    """The phases that follow the tuning, in their order. Each decides whether a run needs it."""
    from ctrl_ft.rewriting.phases import FillingBlanks, LearningPairs
    from ctrl_ft.training.distilling import Distilling

    return FillingBlanks, LearningPairs, Distilling


@takes(config.Train)
def train(*, callbacks: Sequence[Callback] = (), **options: Any) -> Path:
    """Start or resume a run, and return its folder.

    Each of `callbacks` is called with the metrics of each step and each validation. If it returns True, the run ends.
    """
    if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
        raise InputError(f"callbacks takes a list of functions, not {reprlib.repr(callbacks)}.")
    if callbacks and options.get("max_restarts"):
        raise InputError("max_restarts trains in another process, where callbacks cannot follow. Drop one of them.")
    with _with_defaults(config.Train.of(**options)) as settings:
        output = Path(settings.output or "")
        if settings.max_restarts:
            supervisor.supervise(settings)
            return output
        try:
            codes = fit.fit(settings, output, _later_phases, callbacks)
        except Diverged:
            signals.beat(supervisor.HOPELESS)
            raise
    if codes and settings.show_samples:
        show_samples(output, settings, codes)
    return output


@takes(config.Plan)
def plan(**options: Any) -> dict[str, Any]:
    """What `train` would need with these options, from the model's config alone."""
    settings = _held_as_it_was_tuned(config.Plan.of(**options))
    base = open_model(identity.model_for(settings), ScratchSpec.of(vars(settings))).holding(settings.sequence_len)
    if settings.cards > 1 and settings.strategy == "single":
        planner = fit.planner_for(dataclasses.replace(settings, strategy="mirrored"), base).or_sharded()
    else:
        planner = fit.planner_for(settings, base)
    fitting, footprint = planner.fitting(), planner.footprint
    chosen = fitting or planner.smallest()
    return {
        "fits": fitting is not None,
        "peak_bytes": footprint.peak(chosen),
        "parts": footprint.parts(chosen),
        "available_bytes": planner.placement.memory,
        "disk_bytes": footprint.disk(chosen),
        "settings": {"strategy": planner.settings.strategy, "sequence_len": planner.sequence_len, **chosen.summary()},
        "advice": None if fitting else planner.advice(),
    }


@takes(config.Export)
def export(**options: Any) -> Path:
    """Write a model in one of the formats, and return the folder."""
    settings = config.Export.of(**options)
    model, output = _open(settings), _output(settings.output)
    precision = "float32" if settings.precision == "auto" else settings.precision
    if settings.quantize == "int8" and settings.format in ("gguf", "litert"):
        precision = "int8"
    elif settings.quantize != "none":
        raise InputError(
            "Only gguf and litert are exported quantized, in int8. Pass --quantize when you load the model."
        )
    if settings.precision != "auto" and (precision == "int8" or settings.format == "litert"):
        raise InputError("The weights of this export are in 8 bits. Drop --precision.")
    if settings.control_code is not None:
        if settings.format not in _WITH_A_TEMPLATE:
            raise InputError(f"--control_code is for the formats with a chat template: {', '.join(_WITH_A_TEMPLATE)}.")
        codes = dataclasses.replace(model.codes, default=model.codes.condition(settings.control_code))
        model = dataclasses.replace(model, stored_codes=codes)
    if settings.format == "litert" and not model.architecture.runs_in_litert:
        raise InputError(f"ctrl-ft writes no LiteRT file for {model.architecture.family}. Pass --format gguf.")
    if settings.format not in ("adapter", "peft"):
        if model.architecture.nested_in:
            console.say("This export is a text model: the parts of its base that read images are left out.")
        model = model.with_stored_softmax()
        sizes = model.architecture
        untied = sizes.vocabulary * sizes.width * (sizes.tied and settings.format in _WITH_A_TEMPLATE)
        files.require_disk(output, (sizes.parameters + untied) * (4 if precision == "float32" else 2))
    if settings.format in ("saved_model", "litert"):
        placement.place(settings)
    importlib.import_module(f"ctrl_ft.{_WRITERS[settings.format]}").write(model, output, precision)
    return output


@takes(config.Evaluate)
def evaluate(**options: Any) -> dict[str, Any]:
    """Measure whether the codes steer and what that costs the text, write report.html, and return its figures."""
    from ctrl_ft.evaluation.evaluate import evaluate

    settings = config.Evaluate.of(**options)
    return evaluate(settings, lambda source: load_engine(source, settings, Use.MEASURING))


@takes(config.Synthesize)
def synthesize(**options: Any) -> Any:
    """Write new labelled rows to a table, or go on with one, and return a summary.

    With no `output`, return the rows.
    """
    from ctrl_ft.synthesis.synthesize import synthesize

    settings = config.Synthesize.of(**options)
    source = _open(settings)
    return synthesize(source, settings, lambda: load_engine(source, settings, Use.WRITING))


def _extend(settings: Any, task: Callable[..., Task], use: Use) -> Any:
    source = _open(settings)
    return extending.extend(source, settings, task(source, settings, lambda model: load_engine(model, settings, use)))


@takes(config.Attribute)
def attribute(**options: Any) -> Any:
    """Label the rows of the table `input`.

    Return the rows, as a DataFrame if `input` is one. With `output`, write them there and return a summary.
    """
    from ctrl_ft.tables.labelling import Labelling

    settings = config.Attribute.of(**options)
    if not settings.input or settings.text is not None or settings.text_file:
        raise InputError("Pass --input, the table to label. For one text, use load(...).attribute.")
    return _extend(settings, Labelling, Use.MEASURING)


@takes(config.Generate)
def generate(**options: Any) -> Any:
    """Answer each row of the table `input`.

    Return the rows, as a DataFrame if `input` is one. With `output`, write them there and return a summary.
    """
    return _extend(config.Generate.of(**options), Filling, Use.WRITING)


@takes(config.Rewrite)
def rewrite(**options: Any) -> Any:
    """Rewrite each row of the table `input`.

    Return the rows, as a DataFrame if `input` is one. With `output`, write them there and return a summary.
    """
    settings = config.Rewrite.of(**options)
    if settings.text is not None:
        raise InputError("Pass --input, the table to rewrite. For one text, use load(...).rewrite.")
    return _extend(settings, Rewriting, Use.WRITING)


def devices() -> dict[str, Any]:
    """The GPUs that were found, or the link that is missing."""
    link, reason = machine.missing_link() or (None, None)
    cards = gpus.installed() if link else list(filter(None, gpus.in_use()))
    return {
        "cpu": {
            "cores": machine.usable_cores(),
            "free_bytes": machine.free_host_bytes(),
            "fast_precisions": machine.cpu_precisions(),
        },
        "gpus": [{**dataclasses.asdict(gpu), "note": gpus.note_on(gpu)} for gpu in cards],
        "gpu_usable": link is None,
        "missing_link": link,
        "reason": reason,
    }


@takes(config.Serve)
def serve(**options: Any) -> None:
    """Serve a model over HTTP until the process is interrupted."""
    settings = config.Serve.of(**options)
    source = _open(settings)
    try:
        from ctrl_ft.serving import server
    except ModuleNotFoundError as error:
        raise InputError(f"serve needs {error.name}. In the clone, run: pip install '.[serve]'") from None
    server.serve(settings, source)
