"""The options of `export`."""

from dataclasses import dataclass

from ctrl_ft.settings.config.loading import Loading
from ctrl_ft.settings.options import option


@dataclass(frozen=True, kw_only=True)
class Export(Loading):
    output: str | None = option(None, "The folder to create.")
    format: str = option(
        "saved_model",
        "What to write.",
        choices=("saved_model", "huggingface", "ctrl_ft", "adapter", "peft", "gguf", "litert"),
    )
    control_code: str | None = option(
        None, "For huggingface, peft and gguf: the code that the chat template uses unless it is given another."
    )
    precision: str = option(
        "auto",
        "The type of the weights. auto is float32.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
