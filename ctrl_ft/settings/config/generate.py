"""The options of `generate`."""

from dataclasses import dataclass

from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings.config.loading import Loading
from ctrl_ft.settings.config.sampling import Sampling
from ctrl_ft.settings.config.table import Table
from ctrl_ft.settings.options import option


@dataclass(frozen=True, kw_only=True)
class Generate(Sampling, Table, Loading):
    control_code: str | None = option(
        None, "A code, several such as yelp+negative, or a blend such as Moby:0.7,Austen:0.3."
    )
    prompt: str | None = option(None, "The text to continue. Default: ask on a terminal, or read stdin's lines.")
    prompts_file: str | None = option(None, "A file with one prompt on each line.")
    whole_prompt: bool = option(False, "Take all of stdin, or of --prompts_file, as one prompt.")
    chat: bool = option(False, "Take the prompt as a user's message, and write the assistant's answer.")
    system: str | None = option(None, "With --chat, the system message. Default: that of the model's template.")
    samples: int = option(1, "Samples for each prompt.", low=1, high=100_000)
    topn: int = option(0, "Also show this many likeliest tokens at each step.", low=0, high=1000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.system is not None and not self.chat:
            raise InputError(
                f"{flag('system')} is the system message of a conversation, so it needs {flag('chat', True)}."
            )
