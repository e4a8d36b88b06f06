"""The public Python functions. Each takes the flags of its command as keywords, and raises `InputError` for bad ones.

TensorFlow is imported only when something has to compute, so mistakes are reported at once.
"""

import contextlib
import dataclasses
import functools
import gc
import importlib
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctrl_ft.control.codes import Blend
from ctrl_ft.data import builder, demo, sources
from ctrl_ft.data.records import Record
from ctrl_ft.inference import attribution, recall
from ctrl_ft.inference.attribution import Attribution
from ctrl_ft.inference.loading import Use, is_for_litert, load_engine
from ctrl_ft.inference.requests import Given, Request, make_requests
from ctrl_ft.inference.showing import show_samples
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Diverged, Error, InputError, Interrupted
from ctrl_ft.recovery import identity, lineage, signals, supervisor
from ctrl_ft.recovery.progress import Callback
from ctrl_ft.recovery.run import Run
from ctrl_ft.runtime import gpus, machine, placement, process
from ctrl_ft.settings import config
from ctrl_ft.settings.inputs import Texts
from ctrl_ft.settings.keywords import PathLike, takes
from ctrl_ft.settings.spec import ScratchSpec
from ctrl_ft.storage import files, formats
from ctrl_ft.tokenizers import conversation
from ctrl_ft.training import fit
from ctrl_ft.weights.opening import open_model, open_tokenizer
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    import keras

    from ctrl_ft.inference.engine import Engine

__all__ = [
    "Attribution",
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
    "load",
    "plan",
    "serve",
    "synthesize",
    "train",
]

_DEMO_STEPS, _DEMO_LENGTH = 60, 64
_WRITERS = {"saved_model": "exports.saved_model.writer"}
_WRITERS |= {name: f"exports.{name}" for name in ("ctrl_ft", "huggingface", "adapter", "peft", "gguf", "litert")}
_WITH_A_TEMPLATE = "huggingface", "peft", "gguf"
Messages = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Sample:
    """`text` and `token_ids` hold the continuation alone."""

    control_code: Blend
    prompt: str
    text: str
    token_ids: list[int]
    finish_reason: str | None
    likeliest: list[list[str]]  # With `topn`, the likeliest tokens at each step.
    is_valid: bool = True  # False if it ended before it met its schema, its regex or its required words.


class Model:
    """What `load` returns. The weights are read when they are first needed."""

    def __init__(self, source: Pretrained, hardware: config.Hardware) -> None:
        self._source, self._hardware = source, hardware

    @functools.cached_property
    def _engine(self) -> "Engine":
        return load_engine(self._source, self._hardware, Use.WRITING)

    @functools.cached_property
    def _keras_engine(self) -> "Engine":
        """The same one, unless LiteRT writes."""
        if is_for_litert(self._source, self._hardware, placement.place(self._hardware), Use.WRITING):
            return load_engine(self._source, self._hardware, Use.BRIEF)
        return self._engine

    @property
    def keras(self) -> "keras.Model":
        """The Keras model, frozen. It maps `[batch, length]` ids, such as `encode` gives, to logits."""
        return self._keras_engine.keras

    @property
    def codes(self) -> list[str]:
        return list(self._source.codes.prefixes)

    @property
    def columns(self) -> dict[str, list[str]]:
        """The codes that `+` can join, by the column that they came from. Empty if each text had one code."""
        return {name: list(column.codes) for name, column in self._source.codes.columns.items()}

    def check_code(self, control_code: Blend) -> None:
        """Raise `InputError`, with the nearest names, unless the model has this code or every code of this blend."""
        self._source.codes.weights(control_code)

    def encode(self, text: str) -> list[int]:
        """The ids of a text, without any code."""
        return list(map(int, self._source.tokenizer.encode(_texts([text], "text")[0])))

    def code_ids(self, control_code: str | None = None) -> list[int]:
        """The ids that go before a text's own. Without a code, those of "no code"."""
        return self._source.codes.window(control_code)

    def _requests(
        self, asked: Sequence[tuple[Given, Blend]], settings: config.Sampling, topn: int = 0
    ) -> list[Request]:
        source = self._source
        requests = make_requests(source, asked, settings, topn or None)
        for request, (given, _) in zip(requests, asked, strict=True):
            if isinstance(given, conversation.Conversation):
                request.prompt = given.messages[-1]["content"]
        room = source.architecture.context - source.codes.longest
        if (longest := max((len(request.prompt_ids) for request in requests), default=0)) > room:
            console.warn(f"A prompt of {longest:,} tokens is cut: the model holds {room:,}, and sees only its end.")
        return requests

    def _sample(self, request: Request) -> Sample:
        steps = [logprob.likeliest for logprob in request.logprobs[: len(request.token_ids)]]
        likeliest = [[self._source.tokenizer.decode([index]) for index in ids] for ids in steps]
        return Sample(
            request.control_code,
            request.prompt,
            request.text,
            request.token_ids,
            request.finish_reason,
            likeliest,
            request.is_valid,
        )

    @takes(config.Sampling)
    def generate(
        self,
        prompts: str | Sequence[str] | Sequence[Messages] = "",
        control_code: Blend | Sequence[Blend] = None,
        *,
        samples: int = 1,
        topn: int = 0,
        chat: bool = False,
        system: str | None = None,
        **sampling: Any,
    ) -> list[Sample]:
        """Continue each prompt `samples` times, under one code or blend, or under a list with one for each prompt.

        With `chat`, each prompt is a user's message or a list of messages, and the sample is the assistant's answer.
        """
        settings = config.Sampling.of(**sampling)
        config.Generate.check(samples=samples, topn=topn, chat=chat, system=system)
        given: Sequence[Given] = _conversations(prompts, system or "") if chat else _texts(prompts, "prompts")
        codes: Sequence[Any] = control_code if isinstance(control_code, list | tuple) else [control_code] * len(given)
        if len(codes) != len(given):
            raise InputError(f"There are {len(given)} prompts and {len(codes)} codes. Pass one code, or one for each.")
        asked = [pair for pair in zip(given, codes, strict=True) for _ in range(samples)]
        requests = self._requests(asked, settings, topn)
        self._engine.finish(requests)
        return list(map(self._sample, requests))

    @takes(config.Sampling)
    def stream(self, prompt: str = "", control_code: Blend = None, **sampling: Any) -> Iterator[str]:
        """Yield the text of one sample in pieces, as it is written."""
        sent = 0
        requests = self._requests([(_texts([prompt], "prompt")[0], control_code)], config.Sampling.of(**sampling))
        for request in self._engine.write(requests, decode_steps=4):
            if piece := request.text[sent:]:
                sent += len(piece)
                yield piece
        if not requests[0].is_valid:
            raise Error("The sample ended before it met its constraints. Raise max_tokens, or loosen them.")

    def attribute(self, text: str | Iterable[str], prior: Blend = None) -> list[Attribution] | list[list[Attribution]]:
        """The codes, likeliest first within each column. For several texts, such a list for each."""

        def rank(texts: Sequence[str]) -> list[list[Attribution]]:
            return attribution.rank(self._source, texts, prior, lambda asked: self._keras_engine.score(asked))

        ranked = attribution.in_batches(rank, _texts(text, "text"))
        return ranked[0] if isinstance(text, str) else ranked


@takes(config.Loading)
def load(model: PathLike, **hardware: Any) -> Model:
    """Open a model to write with."""
    settings = config.Loading.of(model=model, **hardware)
    return Model(_open(settings), settings)


def _open(settings: config.Loading) -> Pretrained:
    return open_model(settings.model, base_model=settings.base_model)


def _texts(given: object, name: str) -> list[str]:
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping) else [given]
    for wrong in (text for text in texts if not isinstance(text, str)):
        raise InputError(f"{name} takes text, not {reprlib.repr(wrong)}.")
    return list(map(str, texts))


def _conversations(given: Any, system: str) -> list[conversation.Conversation]:
    is_one = not isinstance(given, Iterable) or isinstance(given, str) or conversation.is_conversation(given)
    chats = (
        each if conversation.is_conversation(each) else [{"role": "user", "content": _texts([each], "prompts")[0]}]
        for each in ([given] if is_one else given)
    )
    try:
        return [conversation.read(messages, system=system) for messages in chats]
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"A conversation {error}.") from None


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


@contextlib.contextmanager
def _with_defaults(settings: config.Train) -> Iterator[config.Train]:
    """Without any text, this distils the codes of the run that `--model` names, or else is the demo."""
    if not settings.input and not settings.records and settings.steps is None and not settings.epochs:
        earlier = Path(settings.model or "")
        paths = lineage.record_paths(open_model(settings.model)) if formats.RUN.is_in(earlier) else []
        settings = dataclasses.replace(settings, records=tuple(map(str, paths)), steps=0) if paths else settings
    is_demo = not settings.input and not settings.records
    name = "demo" if is_demo and not settings.model else Path(identity.model_for(settings)).stem or "model"
    settings = dataclasses.replace(settings, output=settings.output or str(Path("runs", name)))
    settings = dataclasses.replace(settings, model=identity.model_for(settings))
    if not is_demo:
        yield settings
        return
    with demo.inputs(indent=Run(Path(settings.output or "")).recipe.demo_indent) as inputs:
        steps = _DEMO_STEPS if settings.steps is None and not settings.epochs else settings.steps
        length = settings.sequence_len or _DEMO_LENGTH
        yield dataclasses.replace(settings, input=tuple(inputs), steps=steps, sequence_len=length)


def _recall(
    settings: config.Train, base: Pretrained, names: Sequence[str], prompts: Sequence[tuple[int, ...]], length: int
) -> list[Record]:
    written = list(recall.recall(load_engine(base, settings, Use.MEASURING), names, prompts, length, settings.seed))
    gc.collect()  # Training needs the memory that the model took.
    process.keep_freed_memory(False)
    return written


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
            codes = fit.fit(settings, output, functools.partial(_recall, settings), callbacks)
        except Diverged:
            signals.beat(supervisor.HOPELESS)
            raise
    if codes and settings.show_samples:
        show_samples(output, settings, codes)
    return output


@takes(config.Plan)
def plan(**options: Any) -> dict[str, Any]:
    """What `train` would need with these options, from the model's config alone."""
    settings = config.Plan.of(**options)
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
    if settings.format not in ("adapter", "peft"):
        model = model.with_stored_softmax()
        files.require_disk(output, model.architecture.parameters * (4 if precision == "float32" else 2))
    if settings.format in ("saved_model", "litert"):
        placement.place(settings)
    importlib.import_module(f"ctrl_ft.{_WRITERS[settings.format]}").write(model, output, precision)
    return output


@takes(config.Evaluate)
def evaluate(**options: Any) -> dict[str, Any]:
    """Measure whether the codes steer, write report.html, and return its figures."""
    from ctrl_ft.evaluation.evaluate import evaluate

    settings = config.Evaluate.of(**options)
    return evaluate(settings, lambda source: load_engine(source, settings, Use.MEASURING))


@takes(config.Synthesize)
def synthesize(**options: Any) -> dict[str, Any]:
    """Write new labelled rows to a table, or go on with one, and return a summary of them."""
    from ctrl_ft.synthesis.synthesize import synthesize

    settings = config.Synthesize.of(**options)
    source = _open(settings)
    return synthesize(source, settings, lambda: load_engine(source, settings, Use.WRITING))


@takes(config.Attribute)
def attribute(**options: Any) -> dict[str, Any]:
    """Label the rows of the table `input`, write them to `output`, and return a summary with the doubtful labels."""
    from ctrl_ft.synthesis.labelling import label

    settings = config.Attribute.of(**options)
    if not settings.input or settings.text is not None or settings.text_file:
        raise InputError("Pass --input, the table to label. For one text, use load(...).attribute.")
    source = _open(settings)
    engine = functools.cache(lambda: load_engine(source, settings, Use.MEASURING))
    return label(source, settings, lambda asked: engine().score(asked))


def devices() -> dict[str, Any]:
    """The GPUs that were found, or the link that is missing."""
    link, reason = machine.missing_link() or (None, None)
    cards = gpus.installed() if link else list(filter(None, gpus.in_use()))
    return {
        "cpu": {
            "cores": os.cpu_count(),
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
    server.serve(settings, lambda: load_engine(source, settings, Use.WRITING))
