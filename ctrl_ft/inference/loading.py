"""Choose how a model is held and run, from the flags and the machine."""

import dataclasses
import enum
import gc
import os
from typing import TYPE_CHECKING

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error, InputError
from ctrl_ft.runtime import placement, process
from ctrl_ft.runtime.placement import Placement
from ctrl_ft.settings import config
from ctrl_ft.settings.quantization import Quantization
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

_WORTH_ROUNDING = 20_000_000  # A model with fewer weights is fast as it is.
_LITERT_BYTES, _RUNTIME_BYTES = 3, 10**9  # The first is for each weight.


class Use(enum.Enum):
    WRITING = enum.auto()  # A CPU does that in 8 bits, unless a precision is given.
    MEASURING = enum.auto()  # In 8 bits only if that is asked for.
    BRIEF = enum.auto()  # It ends sooner than compiling or converting for it would, and gets the Keras model.


def _wants_litert(source: Pretrained, hardware: config.Hardware, place: Placement, use: Use) -> bool:
    """Where memory is too short for LiteRT's copies, --quantize int8 is left to TensorFlow, which is slower."""
    size = source.architecture.parameters
    if place.kind != "CPU" or use is Use.BRIEF or _LITERT_BYTES * size + _RUNTIME_BYTES > place.memory:
        return False
    if hardware.quantize == Quantization.NONE:
        return use is Use.WRITING and hardware.precision == "auto" and size >= _WORTH_ROUNDING
    return hardware.quantize == Quantization.INT8 and hardware.precision in ("auto", "float32")


def is_for_litert(source: Pretrained, hardware: config.Hardware, place: Placement, use: Use) -> bool:
    return source.architecture.runs_in_litert and _wants_litert(source, hardware, place, use)


def _precision(hardware: config.Hardware, place: Placement) -> str:
    """Outside XLA, only oneDNN uses a CPU's bfloat16."""
    lacks_bfloat16 = place.kind == "CPU" and hardware.precision == "auto" and os.getenv("TF_ENABLE_ONEDNN_OPTS") == "0"
    return "float32" if lacks_bfloat16 else place.precision


def load_engine(source: Pretrained, hardware: config.Hardware, use: Use, place: Placement | None = None) -> "Engine":
    place = place or placement.place(hardware)
    from ctrl_ft.inference.engine import Engine

    process.keep_freed_memory(False)
    in_litert, compiles = is_for_litert(source, hardware, place, use), place.kind == "GPU" and use is not Use.BRIEF
    precision, engine = "float32" if in_litert else _precision(hardware, place), None
    arguments = source, precision, Quantization(hardware.quantize), place.devices[0], compiles, place.memory
    if _wants_litert(source, hardware, place, use) and not in_litert:
        held = precision if hardware.quantize == Quantization.NONE else "TensorFlow's int8"
        console.say(f"LiteRT's int8 cannot run {source.architecture.family}, so it runs in {held}, which is slower.")
    if in_litert:
        try:
            engine = Engine(*arguments, in_litert=True)
        except (Error, MemoryError):  # TensorFlow would meet these too.
            raise
        except Exception as error:  # The converter and the interpreter raise many kinds.
            held = "float32" if hardware.quantize == Quantization.NONE else "TensorFlow's int8"
            console.warn(
                f"LiteRT failed ({type(error).__name__}: {console.excerpt(str(error), 200)}), so this runs in {held}, "
                "which is slower. Install ctrl-ft again for the releases of TensorFlow and LiteRT that it supports."
            )
    if in_litert and not engine:
        gc.collect()  # What was converted is in reference cycles.
    engine = engine or Engine(*arguments)
    process.return_freed_memory()
    process.keep_freed_memory(True)
    return engine


def load_exact(source: Pretrained, hardware: config.Hardware, writer: "Engine | None") -> "Engine | None":
    """A float32 engine for log-probabilities, where a CPU would round them though no flag asks it to. Otherwise None.

    `writer` is the engine that writes, if it is loaded.
    """
    place = placement.place(hardware)
    if place.kind != "CPU" or hardware.precision != "auto" or hardware.quantize != Quantization.NONE:
        return None
    rounds = is_for_litert(source, hardware, place, Use.WRITING) or _precision(hardware, place) != "float32"
    if writer.is_exact if writer else not rounds:
        return None
    needed = 4 * source.architecture.parameters + _RUNTIME_BYTES
    if (free := place.memory - (writer.model.bytes_held if writer else 0)) < needed:
        raise InputError(
            f"Exact log-probabilities need {needed / 1e9:.1f} GB for the model in float32, and {free / 1e9:.1f} GB are "
            "left. Free some memory, or load the model with --quantize int8 for rounded ones."
        )
    place = dataclasses.replace(place, precision="float32", memory=(free + needed) // 2)  # The writer has a cache too.
    return load_engine(source, hardware, Use.MEASURING, place)
