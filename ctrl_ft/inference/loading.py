"""Choose how a model is held and run, from the flags and the machine."""

import enum
import os
from typing import TYPE_CHECKING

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


def is_for_litert(source: Pretrained, hardware: config.Hardware, place: Placement, use: Use) -> bool:
    """Where memory is too short for LiteRT's copies, --quantize int8 is left to TensorFlow, which is slower."""
    size = source.architecture.parameters
    if place.kind != "CPU" or use is Use.BRIEF or _LITERT_BYTES * size + _RUNTIME_BYTES > place.memory:
        return False
    if hardware.quantize == Quantization.NONE:
        return use is Use.WRITING and hardware.precision == "auto" and size >= _WORTH_ROUNDING
    return hardware.quantize == Quantization.INT8 and hardware.precision in ("auto", "float32")


def load_engine(source: Pretrained, hardware: config.Hardware, use: Use) -> "Engine":
    place = placement.place(hardware)
    from ctrl_ft.inference.engine import Engine

    process.keep_freed_memory(False)
    in_litert, precision = is_for_litert(source, hardware, place, use), place.precision
    # Outside XLA, only oneDNN uses a CPU's bfloat16.
    lacks_bfloat16 = place.kind == "CPU" and hardware.precision == "auto" and os.getenv("TF_ENABLE_ONEDNN_OPTS") == "0"
    engine = Engine(
        source,
        "float32" if in_litert or lacks_bfloat16 else precision,
        Quantization(hardware.quantize),
        device=place.devices[0],
        compiles=place.kind == "GPU" and use is not Use.BRIEF,
        memory=place.memory,
        in_litert=in_litert,
    )
    process.return_freed_memory()
    process.keep_freed_memory(True)
    return engine
