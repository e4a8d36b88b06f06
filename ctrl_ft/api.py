"""The public Python functions. Each takes the flags of its command as keywords, and raises `InputError` for bad ones.

TensorFlow is imported only when something has to compute, so mistakes are reported at once.
"""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctrl_ft.control.codes import Blend
from ctrl_ft.data import builder, demo, sources
from ctrl_ft.inference import attribution
from ctrl_ft.inference.attribution import Attribution
from ctrl_ft.inference.requests import Request, make_requests
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Diverged, Error, InputError, Interrupted
from ctrl_ft.runtime import machine, placement, process
from ctrl_ft.settings import config
from ctrl_ft.storage import files
from ctrl_ft.training import fit, signals, supervisor
from ctrl_ft.weights import folder, huggingface_export
from ctrl_ft.weights.opening import open_model, open_tokenizer
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

__all__ = [
    "Attribution",
    "Diverged",
    "Error",
    "InputError",
    "Interrupted",
    "Model",
    "Sample",
    "build_records",
    "devices",
    "evaluate",
    "export",
    "load",
    "plan",
    "serve",
    "train",
]

PathLike = str | os.PathLike[str]
_DEMO = {"steps": 60, "sequence_len": 64}
_SHOWN_CODES = 8


@dataclass(frozen=True)
class Sample:
    """`text` and `token_ids` hold the continuation alone."""

    control_code: Blend
    prompt: str
    text: str
    token_ids: list[int]
    finish_reason: str | None
    likeliest: list[list[str]]  # With `topn`, the likeliest tokens at each step.


def _engine(source: Pretrained, hardware: config.Hardware, is_brief: bool = False) -> "Engine":
    """`is_brief` work ends sooner than compiling for it would."""
    place = placement.place(hardware)
    from ctrl_ft.inference.engine import Engine

    process.keep_freed_memory(False)
    compiles = place.kind == "GPU" and not is_brief
    precision = place.precision
    if place.kind == "CPU" and hardware.precision == "auto" and os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0":
        precision = "float32"  # Outside XLA, only oneDNN uses a CPU's bfloat16.
    engine = Engine(source, precision, hardware.quantize == "int8", place.devices[0], compiles)
    process.keep_freed_memory(True)
    return engine


class Model:
    """What `load` returns. The weights are read when they are first needed."""

    def __init__(self, source: Pretrained, hardware: config.Hardware) -> None:
        self._source, self._hardware = source, hardware
        self._loaded: Engine | None = None

    @property
    def _engine(self) -> "Engine":
        self._loaded = self._loaded or _engine(self._source, self._hardware)
        return self._loaded

    @property
    def codes(self) -> list[str]:
        return list(self._source.codes.prefixes)

    def check_code(self, control_code: Blend) -> None:
        """Raise `InputError`, with the nearest names, unless the model has this code or every code of this blend."""
        self._source.codes.weights(control_code)

    def encode(self, text: str) -> list[int]:
        return list(map(int, self._source.tokenizer.encode(text)))

    def _sample(self, request: Request) -> Sample:
        steps = request.likeliest[: len(request.token_ids)]
        likeliest = [[self._source.tokenizer.decode([index]) for index in ids] for ids in steps]
        return Sample(
            request.control_code, request.prompt, request.text, request.token_ids, request.finish_reason, likeliest
        )

    def generate(
        self,
        prompts: str | Sequence[str] = "",
        control_code: Blend | Sequence[Blend] = None,
        *,
        samples: int = 1,
        topn: int = 0,
        **sampling: Any,
    ) -> list[Sample]:
        """Continue each prompt `samples` times, under one code or blend, or under a list with one for each prompt."""
        settings = config.Sampling.of(**sampling)
        config.Generate.check(samples=samples, topn=topn)
        prompts = [prompts] if isinstance(prompts, str) else prompts
        codes: Sequence[Any] = control_code if isinstance(control_code, list | tuple) else [control_code] * len(prompts)
        if len(codes) != len(prompts):
            raise InputError(
                f"There are {len(prompts)} prompts and {len(codes)} codes. Pass one code, or one for each."
            )
        asked = [pair for pair in zip(prompts, codes, strict=True) for _ in range(samples)]
        requests = make_requests(self._source, asked, settings, topn)
        self._engine.finish(requests)
        return list(map(self._sample, requests))

    def stream(self, prompt: str = "", control_code: Blend = None, **sampling: Any) -> Iterator[str]:
        """Yield the text of one sample in pieces, as it is written."""
        sent = 0
        requests = make_requests(self._source, [(prompt, control_code)], config.Sampling.of(**sampling))
        for request in self._engine.write(requests, burst=4):
            if piece := request.text[sent:]:
                sent += len(piece)
                yield piece

    def attribute(self, text: str, prior: Blend = None) -> list[Attribution]:
        """The codes, likeliest first."""
        return attribution.attribute(self._source, text, prior, lambda asked: self._engine.score(asked))


def load(model: PathLike, **hardware: Any) -> Model:
    return Model(open_model(os.fspath(model)), config.Hardware.of(**hardware))


def _output(output: str | None) -> Path:
    if not output:
        raise InputError("Pass --output, the folder to create.")
    files.require_unused(Path(output))
    return Path(output)


def build_records(**options: Any) -> dict[str, Any]:
    """Tokenize text into a folder of TFRecords, and return each code's counts."""
    settings = config.BuildRecords.of(**options)
    if not settings.input:
        raise InputError("Pass the text to read: --input CODE=PATH, or --input with a table.")
    inputs, output = sources.find(settings.input), _output(settings.output)
    return {"codes": builder.build(inputs, settings, open_tokenizer(settings.model), output).manifest["codes"]}


@contextlib.contextmanager
def _with_defaults(settings: config.Train) -> Iterator[config.Train]:
    """Without any text, this is the demo."""
    is_demo = not settings.input and not settings.records
    name = "demo" if is_demo and settings.model == config.DEFAULT_MODEL else Path(settings.model).stem or "model"
    settings = dataclasses.replace(settings, output=settings.output or str(Path("runs", name)))
    if not is_demo:
        yield settings
        return
    with demo.inputs() as inputs:
        lengths: dict[str, Any] = {name: getattr(settings, name) or value for name, value in _DEMO.items()}
        yield dataclasses.replace(settings, input=tuple(inputs), **lengths)


def _show_samples(output: Path, settings: config.Train, codes: Sequence[str]) -> None:
    hardware = settings.only(config.Hardware)
    if settings.method == "lora" and placement.place(settings).precision == "float32":
        hardware["quantize"] = "int8"  # The run held its weights in 16 bits, and may have no room for 32.
    source, sampling = open_model(str(output)), config.Sampling(max_tokens=48, seed=settings.seed)
    requests = make_requests(source, [("", code) for code in codes], sampling)
    _engine(source, config.Hardware(**hardware), is_brief=True).finish(requests)
    for request in requests:
        console.say(f"\n[{request.control_code}] {request.text.strip()}")


def train(**options: Any) -> Path:
    """Start or resume a run, and return its folder."""
    with _with_defaults(config.Train.of(**options)) as settings:
        output = Path(settings.output or "")
        if settings.max_restarts:
            supervisor.supervise(settings)
            return output
        try:
            codes = fit.fit(settings, output)
        except Diverged:
            signals.beat(supervisor.HOPELESS)
            raise
    if codes and settings.show_samples:
        _show_samples(output, settings, codes[:_SHOWN_CODES])
    return output


def plan(**options: Any) -> dict[str, Any]:
    """What `train` would need with these options, from the model's config alone."""
    settings = config.Train.of(**options)
    planner = fit.planner_for(settings, open_model(settings.model, settings))
    fitting, footprint = planner.fitting(), planner.footprint
    chosen = fitting or planner.smallest()
    return {
        "fits": fitting is not None,
        "peak_bytes": footprint.peak(chosen),
        "parts": footprint.parts(chosen),
        "available_bytes": planner.placement.memory,
        "disk_bytes": footprint.disk(chosen),
        "settings": chosen.summary(),
        "advice": None if fitting else planner.advice(),
    }


def export(**options: Any) -> Path:
    """Write a model as a SavedModel, a Hugging Face folder or a model folder, and return where."""
    settings = config.Export.of(**options)
    model, output = open_model(settings.model), _output(settings.output)
    precision = "float32" if settings.precision == "auto" else settings.precision
    if settings.quantize != "none":
        raise InputError("Exports are not quantized. Pass --quantize int8 when you load the model.")
    files.require_disk(output, model.architecture.parameters * (4 if precision == "float32" else 2))
    if settings.format == "saved_model":
        placement.place(settings)
        from ctrl_ft.serving import saved_model

        saved_model.write(model, output, precision)
    else:
        (folder if settings.format == "ctrl_ft" else huggingface_export).write(model, output, precision)
    return output


def evaluate(**options: Any) -> dict[str, Any]:
    """Measure whether the codes steer, write report.html, and return its figures."""
    from ctrl_ft.evaluation.evaluate import evaluate

    settings = config.Evaluate.of(**options)
    return evaluate(settings, lambda source: _engine(source, settings))


def devices() -> dict[str, Any]:
    """The GPUs that were found, or the link that is missing."""
    link, reason = machine.missing_link() or (None, None)
    return {
        "cpu": {
            "cores": os.cpu_count(),
            "free_bytes": machine.free_host_bytes(),
            "fast_precisions": machine.cpu_precisions(),
        },
        "gpus": [dataclasses.asdict(gpu) for gpu in (machine.driver_gpus() if link else machine.visible_gpus())],
        "gpu_usable": link is None,
        "missing_link": link,
        "reason": reason,
    }


def serve(**options: Any) -> None:
    """Serve a model over HTTP until the process is interrupted."""
    settings = config.Serve.of(**options)
    source = open_model(settings.model)
    try:
        from ctrl_ft.serving import server
    except ModuleNotFoundError as error:
        raise InputError(f"serve needs {error.name}. In the clone, run: pip install '.[serve]'") from None
    server.serve(settings, lambda: _engine(source, settings))
