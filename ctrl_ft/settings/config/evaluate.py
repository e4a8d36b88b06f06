"""The options of `evaluate`."""

from dataclasses import dataclass

from ctrl_ft.settings.config.loading import BASE_MODEL_HELP, MODEL_HELP, Hardware
from ctrl_ft.settings.config.text import Text
from ctrl_ft.settings.inputs import InMemory
from ctrl_ft.settings.options import option


@dataclass(frozen=True, kw_only=True)
class Evaluate(Text, Hardware):
    model: tuple[str, ...] = option((), f"{MODEL_HELP} Several are set side by side.")
    base_model: str | None = option(None, BASE_MODEL_HELP)
    input: tuple[str | InMemory, ...] = option(
        (), "Held-out text to score, all of it. With --validation_input, the training text."
    )
    records: tuple[str, ...] = option((), "The records that the model was trained on. Default: those of its run.")
    output: str | None = option(None, "The report to write. Default: report.html in the run folder.")
    samples: int = option(24, "Samples for each code, with guidance and without.", low=1, high=10_000)
    max_tokens: int = option(48, "Tokens in a sample of long documents. Rows are generated whole.", low=4)
    guidance: float | None = option(None, "The guidance to judge. Default: that of generate.", low=0, high=100)
    seed: int = option(0, "Fixes the samples.", low=0)
    max_codes: int = option(12, "Judge at most this many codes of each column, taking those with the most text.", low=1)
    reference_model: str | None = option(None, "The model that judges fluency. Default: the one that was tuned.")
