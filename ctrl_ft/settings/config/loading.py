"""The options that say which model to load, and on what hardware."""

import re
from dataclasses import dataclass

from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings.options import Options, option, parse_bytes
from ctrl_ft.settings.quantization import Quantization

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"  # Of the demo, and whose tokenizer build_records takes.
AUTO = "auto"
SCRATCH = "scratch"
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
NO_ENCODER = "none"
MODEL_HELP = "A hub name (NAME[@REVISION]), a Hugging Face or PEFT folder, a CTRL checkpoint, or our own export or run."
BASE_MODEL_HELP = "For an adapter or a checkpoint: where its base model is, if not where it was."


@dataclass(frozen=True, kw_only=True)
class Hardware(Options):
    """The options that choose the devices, their memory and the precision."""

    device: str = option("auto", "Where to compute. auto takes a GPU if there is one.", choices=("auto", "cpu", "gpu"))
    gpus: str | None = option(None, "The GPUs to use, such as 0,1. Default: all.")
    cpu_replicas: int = option(1, "Split the CPU into this many logical devices.", low=1, high=64)
    memory_growth: bool = option(True, "Take GPU memory as it is needed, not all at the start.")
    memory_limit: str | None = option(None, "Memory to use on each device, such as 8GB or 7.5GiB.")
    precision: str = option(
        "auto",
        "The type to compute in. auto takes the fastest that the hardware does natively, and a CPU writes in int8 and "
        "gives log-probabilities in float32.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    quantize: str = option(
        "none", "Hold frozen weights in 8 or 4 bits.", choices=tuple(each.value for each in Quantization)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.memory_limit is not None:
            parse_bytes(self.memory_limit)
        if self.gpus is not None and not re.fullmatch(r"\d+(, ?\d+)*", self.gpus):
            raise InputError(f"{flag('gpus')} takes numbers with commas between them, such as 0,1, not {self.gpus!r}.")
        asks_for_a_gpu = self.gpus or self.device == "gpu"
        asks_for_the_cpu = self.device == "cpu" or self.cpu_replicas > 1
        if asks_for_a_gpu and asks_for_the_cpu:
            raise InputError(
                "These options ask for both the CPU and a GPU. "
                f"Drop one of {flag('device')}, {flag('gpus')}, {flag('cpu_replicas')}."
            )


@dataclass(frozen=True, kw_only=True)
class Loading(Hardware):
    """The options of every command that loads a model to use it."""

    model: str | None = option(None, MODEL_HELP)
    base_model: str | None = option(None, BASE_MODEL_HELP)
