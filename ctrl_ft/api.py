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
from ctrl_ft.inference.loading import Use, load_engine, load_for_short_texts
from ctrl_ft.labelling import opening as labellers
from ctrl_ft.labelling.attribution import Attribution
from ctrl_ft.labelling.table import Labelling
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import DiskError, Diverged, Error, InputError, Interrupted
from ctrl_ft.messages.flags import flag
from ctrl_ft.recovery import identity, lineage, signals, supervisor
from ctrl_ft.recovery.progress import Callback
from ctrl_ft.recovery.run import Run
from ctrl_ft.rewriting.table import Rewriting
from ctrl_ft.runtime import gpus, machine, placement
from ctrl_ft.settings import config
from ctrl_ft.settings.inputs import Texts
from ctrl_ft.settings.keywords import PathLike, takes
from ctrl_ft.storage import files
from ctrl_ft.tables import extending
from ctrl_ft.tables.filling import Filling
from ctrl_ft.tables.task import Task
from ctrl_ft.training import fit, forecast
from ctrl_ft.training.showing import show_samples
from ctrl_ft.weights.opening import open_model, open_tokenizer
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.training.phase import Later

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
_DEMO_STEPS = 60
_DEMO_SEQUENCE_LEN = 64
# The module that writes each format. It is imported only when it is used, since some import TensorFlow.
_EXPORTERS = {
    "saved_model": "ctrl_ft.exports.saved_model.writer",
    "ctrl_ft": "ctrl_ft.exports.ctrl_ft",
    "huggingface": "ctrl_ft.exports.huggingface",
    "adapter": "ctrl_ft.exports.adapter",
    "peft": "ctrl_ft.exports.peft",
    "gguf": "ctrl_ft.exports.gguf",
    "litert": "ctrl_ft.exports.litert",
}
_FORMATS_WITH_A_TEMPLATE = "huggingface", "peft", "gguf"
_FORMATS_THAT_WE_OPEN = "ctrl_ft", "huggingface", "adapter", "peft"


@takes(config.Loading)
def load(model: PathLike, **hardware: Any) -> Model:
    """Open a model for generating, rewriting and attributing text."""
    settings = config.Loading.of(model=model, **hardware)
    return Model(_open(settings), settings)


def _open(settings: config.Loading) -> Pretrained:
    return open_model(settings.model, base_model=settings.base_model)


def _unused_folder(output: str | None) -> Path:
    """Return the path of the folder to create. Raise if none was given, or if it is in use."""
    if not output:
        raise InputError(f"Pass {flag('output')}, the folder to create.")
    files.require_unused(Path(output))
    return Path(output)


@takes(config.BuildRecords)
def build_records(**options: Any) -> dict[str, Any]:
    """Tokenize text into a folder of TFRecords, and return each code's counts."""
    settings = config.BuildRecords.of(**options)
    if not settings.input:
        raise InputError(f"Pass the text to read: {flag('input', 'CODE=PATH')}, or {flag('input')} with a table.")
    inputs = sources.find(settings.input, settings)
    held_out = sources.find(settings.validation_input, settings)
    output = _unused_folder(settings.output)
    tokenizer = open_tokenizer(settings.model)
    model_path = Path(settings.model)
    model_name = str(model_path.resolve()) if model_path.exists() else settings.model
    built = builder.build(inputs, held_out, settings, tokenizer, output, model_name)
    builder.preview(built, tokenizer)
    return {"codes": built.manifest["codes"]}


def _with_the_models_own_records(settings: _Train) -> _Train:
    """If a tuned model is given no text, return the settings with the records that it was tuned on.

    With no steps or epochs either, the steps become 0, so that only its codes are distilled.
    """
    if settings.input or settings.records:
        return settings
    if settings.model == config.AUTO or not Path(settings.model).is_dir():
        return settings
    model = open_model(settings.model)
    if not model.tuned_codes:
        return settings
    records = lineage.records_of(model)
    if records is None:
        raise InputError(
            f"The records that {settings.model} was tuned on are gone, or have changed. Pass the text as "
            f"{flag('input')} or {flag('records')}, with {flag('steps', 0)} to only distil its codes."
        )
    steps = settings.steps
    if steps is None and not settings.epochs:
        steps = 0
    return dataclasses.replace(settings, records=(str(records.folder),), steps=steps)


def _with_the_tunings_quantization(settings: _Train) -> _Train:
    """If a model tuned with LoRA is only to be distilled, return the settings with the quantization of that tuning.

    The distillation then fits in memory wherever the tuning did.
    """
    is_precision_chosen = settings.quantize != "none" or settings.half_weights
    if settings.steps != 0 or is_precision_chosen:
        return settings
    if settings.model == config.AUTO or not Path(settings.model).is_dir():
        return settings
    tuning = open_model(settings.model).history.get("settings", {})
    if tuning.get("method") != "lora":
        return settings
    return dataclasses.replace(settings, method="lora", quantize=tuning.get("quantize", settings.quantize))


def _folder_name(model: str) -> str:
    """Return the name for a run that has no `output`: that of its base, without a file's ending such as `.ckpt`."""
    path = Path(model)
    is_a_file_ending = path.suffix.removeprefix(".").isalpha()  # In Qwen2.5-0.5B, it is none.
    if is_a_file_ending:
        return path.stem
    return path.name or "model"


@contextlib.contextmanager
def _with_defaults(settings: config.Train) -> Iterator[config.Train]:
    """Yield the settings with their model, text and output filled in. Without any text, they are the demo's."""
    settings = _with_the_models_own_records(settings)
    settings = _with_the_tunings_quantization(settings)
    is_demo = not settings.input and not settings.records
    name = "demo" if is_demo and settings.model == config.AUTO else _folder_name(identity.with_model(settings).model)
    settings = dataclasses.replace(settings, output=settings.output or str(Path("runs", name)))
    settings = identity.with_model(settings)
    if not is_demo:
        yield settings
        return
    with demo.inputs() as inputs:
        identity.require_no_other_text(Run(Path(settings.output or "")), inputs)
        steps = _DEMO_STEPS if settings.steps is None and not settings.epochs else settings.steps
        length = settings.sequence_len or _DEMO_SEQUENCE_LEN
        yield dataclasses.replace(settings, input=tuple(inputs), steps=steps, sequence_len=length)


def _after_the_tuning() -> "Later":
    """Return the phases that follow the tuning, and the fitting of the labeller, with which a run ends."""
    from ctrl_ft.labelling.finishing import with_labeller
    from ctrl_ft.rewriting.phases import LearningChoices, LearningDrafts
    from ctrl_ft.training.distilling import Distilling
    from ctrl_ft.training.phase import Later

    return Later(phases=(LearningDrafts, LearningChoices, Distilling), finish=with_labeller)


def _require_a_usable_encoder(settings: config.Train) -> None:
    """Raise now, and not after the tuning, if the encoder that is asked for cannot be run."""
    if settings.encoder:
        from ctrl_ft.labelling.encoder_files import open_encoder

        open_encoder(settings.encoder, base_is_pretrained=True)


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
        _require_a_usable_encoder(settings)
        if settings.max_restarts:
            supervisor.supervise(settings)
            return output
        try:
            codes = fit.fit(settings, output, _after_the_tuning, callbacks)
        except Diverged:
            signals.beat(supervisor.HOPELESS)
            raise
    if codes and settings.show_samples:
        show_samples(output, settings, codes)
    return output


@takes(config.Plan)
def plan(**options: Any) -> dict[str, Any]:
    """Estimate the memory, the disk and the time that `train` would need with these options. It reads no weights."""
    settings = _with_the_tunings_quantization(config.Plan.of(**options))
    return forecast.forecast(identity.with_model(settings))


def _export_precision(settings: config.Export) -> str:
    """Return the precision of the exported weights. Raise if the format cannot have the one that was asked for."""
    precision = "float32" if settings.precision == "auto" else settings.precision
    if settings.quantize == "int8" and settings.format in ("gguf", "litert"):
        precision = "int8"
    elif settings.quantize != "none":
        raise InputError(
            f"Only gguf and litert are exported quantized, in int8. Pass {flag('quantize')} when you load the model."
        )
    if settings.precision != "auto" and (precision == "int8" or settings.format == "litert"):
        raise InputError(f"The weights of this export are in 8 bits. Drop {flag('precision')}.")
    return precision


def _with_default_code(model: Pretrained, settings: config.Export) -> Pretrained:
    """Return the model with `settings.control_code`, if there is one, as the default of its chat template."""
    if settings.control_code is None:
        return model
    if settings.format not in _FORMATS_WITH_A_TEMPLATE:
        formats = ", ".join(_FORMATS_WITH_A_TEMPLATE)
        raise InputError(f"{flag('control_code')} is for the formats with a chat template: {formats}.")
    codes = dataclasses.replace(model.codes, default=model.codes.condition(settings.control_code))
    return dataclasses.replace(model, stored_codes=codes)


def _export_bytes(model: Pretrained, format_name: str, precision: str) -> int:
    """Return the disk space to require for an export of all of a model's weights."""
    architecture = model.architecture
    parameters = architecture.parameters
    if architecture.tied and format_name in _FORMATS_WITH_A_TEMPLATE:
        parameters += architecture.vocabulary * architecture.width  # These may store the softmax untied.
    bytes_per_parameter = 4 if precision == "float32" else 2
    return parameters * bytes_per_parameter


@takes(config.Export)
def export(**options: Any) -> Path:
    """Write a model to the folder `output` in the given `format`, and return the folder."""
    settings = config.Export.of(**options)
    model = _open(settings)
    output = _unused_folder(settings.output)
    precision = _export_precision(settings)
    model = _with_default_code(model, settings)
    if settings.format == "litert" and not model.architecture.runs_in_litert:
        family = model.architecture.family
        raise InputError(f"ctrl-ft writes no LiteRT file for {family}. Pass {flag('format', 'gguf')}.")
    if settings.format not in ("adapter", "peft"):
        if model.architecture.nested_in:
            console.say("This export is a text model: the parts of its base that read images are left out.")
        model = model.with_stored_softmax()
        files.require_disk(output, _export_bytes(model, settings.format, precision))
    if settings.format in ("saved_model", "litert"):
        placement.place(settings)
    if settings.format in _FORMATS_THAT_WE_OPEN:
        model = labellers.for_export(model, settings)
    exporter = importlib.import_module(_EXPORTERS[settings.format])
    exporter.write(model, output, precision)
    return output


@takes(config.Evaluate)
def evaluate(**options: Any) -> dict[str, Any]:
    """Say whether a model is good, whether it is safe to share, and what to do next. It also writes report.html."""
    from ctrl_ft.evaluation.evaluate import evaluate

    settings = config.Evaluate.of(**options)
    return evaluate(settings, lambda source: load_engine(source, settings, Use.SCORING))


@takes(config.Synthesize)
def synthesize(**options: Any) -> Any:
    """Generate synthetic labelled rows into the table `output`, new or begun earlier, and return a summary.

    With no `output`, return the rows.
    """
    from ctrl_ft.synthesis.synthesize import synthesize

    settings = config.Synthesize.of(**options)
    source = _open(settings)
    return synthesize(source, settings, lambda: load_for_short_texts(source, settings))


def _extend(settings: Any, make_task: Callable[..., Task], use: Use) -> Any:
    """Run a task over each row of the table `settings.input`, and return the rows or a summary."""
    source = _open(settings)
    task = make_task(source, settings, lambda model: load_engine(model, settings, use))
    return extending.extend(source, settings, task)


@takes(config.Attribute)
def attribute(**options: Any) -> Any:
    """Label the rows of the table `input`.

    Return the rows, as a DataFrame if `input` is one. With `output`, write them there and return a summary.
    """
    settings = config.Attribute.of(**options)
    if not settings.input or settings.text is not None or settings.text_file:
        raise InputError(f"Pass {flag('input')}, the table to label. For one text, use load(...).attribute.")
    return _extend(settings, Labelling, Use.SCORING)


@takes(config.Generate)
def generate(**options: Any) -> Any:
    """Answer each row of the table `input`.

    Return the rows, as a DataFrame if `input` is one. With `output`, write them there and return a summary.
    """
    return _extend(config.Generate.of(**options), Filling, Use.GENERATING)


@takes(config.Rewrite)
def rewrite(**options: Any) -> Any:
    """Rewrite each row of the table `input`.

    Return the rows, as a DataFrame if `input` is one. With `output`, write them there and return a summary.
    """
    settings = config.Rewrite.of(**options)
    if settings.text is not None:
        raise InputError(f"Pass {flag('input')}, the table to rewrite. For one text, use load(...).rewrite.")
    return _extend(settings, Rewriting, Use.GENERATING)


def devices() -> dict[str, Any]:
    """Describe the CPU and the GPUs. If no GPU is usable, say what is missing, such as the driver."""
    link, reason = machine.missing_link() or (None, None)
    found = gpus.installed() if link else [gpu for gpu in gpus.in_use() if gpu]
    return {
        "cpu": {
            "cores": machine.usable_cores(),
            "free_bytes": machine.free_host_bytes(),
            "fast_precisions": machine.cpu_precisions(),
        },
        "gpus": [{**dataclasses.asdict(gpu), "note": gpus.support_warning(gpu)} for gpu in found],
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
