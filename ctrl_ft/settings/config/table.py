"""The options of every command that adds columns to a table."""

from dataclasses import dataclass

from ctrl_ft.settings.config.text import Reading
from ctrl_ft.settings.inputs import InMemory, listed
from ctrl_ft.settings.options import option

TABLE_SUFFIXES = ".jsonl", ".csv", ".tsv", ".parquet", ".xlsx"  # Of the tables that we write.


@dataclass(frozen=True, kw_only=True)
class Table(Reading):
    """For the commands that add columns to a table. A flag that is not given is as it was in training."""

    input: tuple[str | InMemory, ...] = option((), "A table to work through, row by row.")
    output: str | None = option(None, "With --input, the table to write: .jsonl, .csv, .tsv, .parquet or .xlsx.")
    text_column: str | None = option(None, "The column that holds the text. Default: as in training.")
    template: str | None = option(None, "The text, joined from columns. Default: as in training.")
    prompt_column: str | None = option(None, "The column that holds the prompt. Default: as in training.")
    prompt_template: str | None = option(None, "The prompt, joined from columns. Default: as in training.")
    code_column: tuple[str, ...] = option((), "A column that holds a row's own code. Default: as in training.")
    columns: str | None = option(None, "The names of the columns of a table that has no header.")
    delimiter: str | None = option(None, "What parts the cells of a row, if it is unusual.")
    quote_char: str | None = option(None, "What a CSV file puts around a cell. '' is nothing.")

    def __post_init__(self) -> None:
        if self.input is not None:
            object.__setattr__(self, "input", listed(self.input))
        super().__post_init__()
