"""Choose how a model is held and run, from the flags and the machine."""

import dataclasses
import enum
import gc
import os
from typing import TYPE_CHECKING

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error, InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.runtime import machine, placement, process
from ctrl_ft.runtime.placement import Placement
from ctrl_ft.settings import config
from ctrl_ft.settings.quantization import Quantization
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

_WORTH_ROUNDING = 20_000_000  # A model with fewer weights is fast as it is.
_LITERT_BYTES_PER_WEIGHT = 3  # With the copies that it makes.
_FLOAT32_BYTES_PER_WEIGHT = 4
_SHORT_TEXT_BYTES_PER_WEIGHT = 6  # For the weights and the KV cache together.
_RUNTIME_BYTES = 10**9  # Set aside for TensorFlow itself.


class Use(enum.Enum):
    """What an engine is loaded for, which decides whether it is quantized or compiled."""

    GENERATING = enum.auto()  # Generation. A CPU does that in int8, unless a precision is given.
    SCORING = enum.auto()  # In int8 only if that is asked for.
    READING = enum.auto()  # Batches of texts. A CPU takes the first that it has of bfloat16, int8 and float32.
    BRIEF = enum.auto()  # Work that ends sooner than compiling or converting for it would. It gets the Keras model.


def _wants_litert(source: Pretrained, hardware: config.Hardware, place: Placement, use: Use) -> bool:
    """Whether the options and the machine call for LiteRT's int8, be the architecture supported or not.

    Where memory is too short for LiteRT's copies, --quantize int8 is left to TensorFlow, which is slower.
    """
    if place.kind != "CPU" or use is Use.BRIEF:
        return False
    parameters = source.architecture.parameters
    if _LITERT_BYTES_PER_WEIGHT * parameters + _RUNTIME_BYTES > place.memory:
        return False
    if hardware.quantize == Quantization.NONE:
        reads_faster = _precision(hardware, place) == "float32" and machine.cpu_multiplies_int8()
        int8_is_faster = use is Use.GENERATING or (use is Use.READING and reads_faster)
        return int8_is_faster and hardware.precision == "auto" and parameters >= _WORTH_ROUNDING
    return hardware.quantize == Quantization.INT8 and hardware.precision in ("auto", "float32")


def is_for_litert(source: Pretrained, hardware: config.Hardware, place: Placement, use: Use) -> bool:
    """Whether `load_engine` will try to run this model in LiteRT, in int8."""
    return source.architecture.runs_in_litert and _wants_litert(source, hardware, place, use)


def _precision(hardware: config.Hardware, place: Placement) -> str:
    """Return the precision for inference: the placement's, or float32 if it is "auto" on a CPU without oneDNN.

    Outside XLA, only oneDNN uses a CPU's bfloat16.
    """
    lacks_bfloat16 = place.kind == "CPU" and os.getenv("TF_ENABLE_ONEDNN_OPTS") == "0"
    if lacks_bfloat16 and hardware.precision == "auto":
        return "float32"
    return place.precision


def load_engine(source: Pretrained, hardware: config.Hardware, use: Use, place: Placement | None = None) -> "Engine":
    """Load a model in the fastest form that suits its `use`. If LiteRT fails, warn, and fall back to TensorFlow."""
    place = place or placement.place(hardware)
    from ctrl_ft.inference.engine import Engine

    process.keep_freed_memory(False)
    in_litert = is_for_litert(source, hardware, place, use)
    precision = "float32" if in_litert else _precision(hardware, place)
    compiles = place.kind == "GPU" and use is not Use.BRIEF
    arguments = (source, precision, Quantization(hardware.quantize), place.devices[0], compiles, place.memory)
    fallback = precision if hardware.quantize == Quantization.NONE else "TensorFlow's int8"

    engine = None
    if in_litert:
        try:
            engine = Engine(*arguments, in_litert=True)
        except (Error, MemoryError):  # TensorFlow would meet these too.
            raise
        except Exception as error:  # The converter and the interpreter raise many kinds.
            _warn_that_litert_failed(error, fallback)
        if engine is None:
            gc.collect()  # What was converted is in reference cycles.
    elif _wants_litert(source, hardware, place, use):
        family = source.architecture.family
        console.say(f"LiteRT's int8 cannot run {family}, so it runs in {fallback}, which is slower.")
    if engine is None:
        engine = Engine(*arguments)
    process.return_freed_memory()
    process.keep_freed_memory(True)
    return engine


def load_for_short_texts(source: Pretrained, hardware: config.Hardware) -> "Engine":
    """Load a model to generate many short texts. On a CPU, its KV cache is kept small beside its weights.

    Every row of the cache is as long as the longest sample, so one long sample would otherwise take gigabytes.
    """
    place = placement.place(hardware)
    if place.kind == "CPU":
        enough = 2 * _RUNTIME_BYTES + _SHORT_TEXT_BYTES_PER_WEIGHT * source.architecture.parameters
        place = dataclasses.replace(place, memory=min(place.memory, enough))
    return load_engine(source, hardware, Use.GENERATING, place)


def _warn_that_litert_failed(error: Exception, fallback: str) -> None:
    console.warn(
        f"LiteRT failed ({type(error).__name__}: {console.excerpt(str(error), 200)}), so this runs in {fallback}, "
        "which is slower. Install ctrl-ft again for the releases of TensorFlow and LiteRT that it supports."
    )


def load_exact(source: Pretrained, hardware: config.Hardware, generator: "Engine | None") -> "Engine | None":
    """Load a second engine, in float32, for log-probabilities, or return None if the usual engine will do.

    One is needed only where a CPU generates in lower precision though no option asked for that. `generator` is the
    engine that generates, if it is already loaded.
    """
    place = placement.place(hardware)
    if place.kind != "CPU" or hardware.precision != "auto" or hardware.quantize != Quantization.NONE:
        return None
    if generator:
        is_rounded = not generator.is_exact
    else:
        is_rounded = is_for_litert(source, hardware, place, Use.GENERATING) or _precision(hardware, place) != "float32"
    if not is_rounded:
        return None

    needed = _FLOAT32_BYTES_PER_WEIGHT * source.architecture.parameters + _RUNTIME_BYTES
    free = place.memory - (generator.model.bytes_held if generator else 0)
    if free < needed:
        raise InputError(
            f"Exact log-probabilities need {needed / 1e9:.1f} GB for the model in float32, and {free / 1e9:.1f} GB are "
            f"left. Free some memory, or load the model with {flag('quantize', 'int8')} for rounded ones."
        )
    memory = (free + needed) // 2  # Half of what is spare, since the other engine has a cache too.
    place = dataclasses.replace(place, precision="float32", memory=memory)
    return load_engine(source, hardware, Use.SCORING, place)
