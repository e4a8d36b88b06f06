"""The options of `attribute`."""

from dataclasses import dataclass

from ctrl_ft.settings.config.loading import Loading
from ctrl_ft.settings.config.table import Table
from ctrl_ft.settings.options import option


@dataclass(frozen=True, kw_only=True)
class Attribute(Table, Loading):
    text: str | None = option(None, "The text to attribute, in place of a table.")
    text_file: str | None = option(None, "A file that holds it.")
    prior: str | None = option(
        None,
        "Relative odds before seeing the text, such as Moby:3,Austen:1. Others get 1. "
        "Default: the shares that the codes had in training.",
    )
    label_all: bool = option(False, "Give its likeliest code even to a row that is unlike all the training text.")
