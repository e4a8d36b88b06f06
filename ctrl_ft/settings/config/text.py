"""The options that say how to read training text, and those of `build_records`."""

from dataclasses import dataclass

from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings.config.loading import DEFAULT_MODEL, MODEL_HELP
from ctrl_ft.settings.inputs import InMemory, listed
from ctrl_ft.settings.options import Options, option


@dataclass(frozen=True, kw_only=True)
class Encoding(Options):
    encoding: str | None = option(None, "The encoding of text files that are not Unicode. Default: chardet's guess.")


@dataclass(frozen=True, kw_only=True)
class Reading(Encoding):
    """For every command that reads a table: which of its rows to read."""

    split: str | None = option(None, "The part to read of a data set that has several, such as train.")
    sheet: str | None = option(None, "The sheet to read of a workbook. Default: the visible ones with the columns.")
    skip_bad_rows: bool = option(False, "List the rows of a table that cannot be read, and go on without them.")


@dataclass(frozen=True, kw_only=True)
class Text(Reading):
    input: tuple[str | InMemory, ...] = option(
        (), "CODE=PATH (a file, folder, glob, or - for stdin), or a table. Repeatable."
    )
    documents: str = option("file", "What a document is in plain text.", choices=("file", "lines", "paragraphs"))
    document_separator: str | None = option(
        None, "What stands between documents in plain text. Default: <|endoftext|>. '' is nothing."
    )
    columns: str | None = option(None, "The names of the columns of a table that has no header, such as code,text.")
    delimiter: str | None = option(None, "What parts the cells of a row, such as ####. Default: , ; | or a tab.")
    quote_char: str | None = option(None, "What a CSV file puts around a cell. Default: a double quote. '' is nothing.")
    template: str | None = option(None, r"The text, joined from columns, as in '{title}\n{body}'.")
    prompt_template: str | None = option(None, "The prompt, joined from columns in the same way.")
    keep_names: bool = option(
        False, "Learn rare names, street addresses and references, as for fiction or source code, and not their shape."
    )
    keep_identifiers: bool = option(
        False, "Learn everything as it is: those, and e-mail addresses, phone numbers, card numbers and IBANs too."
    )
    special_tokens: bool = option(False, "Read text that spells one of the model's special tokens as that token.")
    text_column: str = option("text", "The column of a table that holds the text.")
    code_column: tuple[str, ...] = option(("code",), "The column of a table that holds a control code. Repeatable.")
    number_column: tuple[str, ...] = option((), "A column of numbers to steer by, as in stars=4.5. Repeatable.")
    numbers_as_codes: bool = option(False, "Let a code column hold many different numbers, each a code of its own.")
    label_columns: str | None = option(None, "Columns of 0 and 1, such as anger,joy. A 1 gives a row that code.")
    label_names: str | None = option(None, "For a code column of lists such as [1, 0, 0]: the name of each place.")
    code_separator: str | None = option(None, "What stands between several codes in one cell, such as a comma.")
    prompt_column: str | None = option(None, "A column to put before the text, which does not count in the loss.")
    code_case: str = option(
        "refuse", "What to do with codes that differ only in case or punctuation.", choices=("refuse", "merge", "keep")
    )
    validation_fraction: float = option(0.05, "The share of each code's text to hold out.", low=0, high=0.9)
    validation_input: tuple[str | InMemory, ...] = option(
        (), "Your own held-out text, as --input. It is used whole. Repeatable."
    )

    def __post_init__(self) -> None:
        for name in ("input", "validation_input"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, listed(given))
        for name in ("columns", "label_columns", "label_names"):
            if isinstance(given := getattr(self, name), list | tuple):
                object.__setattr__(self, name, ",".join(map(str, given)))
        super().__post_init__()
        if self.keep_identifiers:
            object.__setattr__(self, "keep_names", True)
        codes = tuple(name for name in dict.fromkeys(self.code_column) if name not in self.number_column)
        object.__setattr__(self, "code_column", codes or ("code",))
        object.__setattr__(self, "number_column", tuple(dict.fromkeys(self.number_column)))
        if "code" in self.number_column and not codes:
            raise InputError('A column of numbers cannot be called "code". Rename it.')
        if self.prompt_column and self.prompt_template:
            raise InputError(f"Pass {flag('prompt_column')} or {flag('prompt_template')}, not both.")
        if self.delimiter is not None and (not self.delimiter or {*self.delimiter} & {*"\r\n", self.quote_char or '"'}):
            raise InputError(
                f"{flag('delimiter')} takes text with no line break and no quote mark, not {self.delimiter!r}."
            )
        if len(self.quote_char or "") > 1:
            raise InputError(f"{flag('quote_char')} takes one character, not {self.quote_char!r}.")

    @property
    def asks_for_rewriting(self) -> bool:
        """Whether the text is read for a run that learns to rewrite. Only `train` has options that say so."""
        return False


@dataclass(frozen=True, kw_only=True)
class BuildRecords(Text):
    model: str = option(DEFAULT_MODEL, f"The model whose tokenizer to use. {MODEL_HELP}")
    output: str | None = option(None, "The folder to create.")
