"""Which columns of a table are its text, its prompt and its codes. Every command asks the `Schema`."""

import dataclasses
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from ctrl_ft.control.codes import Codes
from ctrl_ft.data.reading.templates import columns_in
from ctrl_ft.data.records.store import FEEDBACK_COLUMN
from ctrl_ft.settings import config
from ctrl_ft.settings.options import Options

TEXT_FLAGS = "text_column", "template"
PROMPT_FLAGS = "prompt_column", "prompt_template"
CODE_FLAGS = "code_column", "label_columns"
FILE_FLAGS = "columns", "delimiter", "quote_char"

# The usual names, which are tried where a table has no text column.
CONVERSATIONS = "messages", "conversations", "conversation"
CHOSEN = "chosen"
REJECTED = "rejected"
_QUESTIONS = "prompt", "question", "instruction", "input"
_MESSAGE_FIELDS = "content", "value"  # Users pass these as --text_column, to mean the whole conversation.


@dataclass(frozen=True)
class Schema:
    """Each field is the flag of the same name. A model stores them among its settings."""

    text_column: str = config.Text.text_column
    template: str | None = None
    prompt_column: str | None = None
    prompt_template: str | None = None
    code_column: tuple[str, ...] = config.Text.code_column
    number_column: tuple[str, ...] = ()
    label_columns: str | None = None
    label_names: str | None = None
    code_separator: str | None = None
    columns: str | None = None
    delimiter: str | None = None
    quote_char: str | None = None

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Build a schema from the reading flags among `options`. Absent ones take their defaults."""
        names = [field.name for field in dataclasses.fields(cls)]
        checked = config.Text.of(**{name: options.get(name) for name in names})
        return cls(**{name: getattr(checked, name) for name in names})

    @classmethod
    def of_model(cls, history: Mapping[str, Any], codes: Codes) -> Self:
        """Return the schema that a model was trained with.

        A model that was trained from records has no flags that name its code columns, so its codes name them.
        """
        stored = cls.of(history.get("settings", {}))
        options = vars(stored) | {"number_column": stored.number_column or tuple(codes.numbers)}
        if stored.code_column == cls.code_column and not stored.labels:
            options["code_column"] = [name for name in codes.columns if name != FEEDBACK_COLUMN]
        return cls.of(options)

    def overridden_by(self, settings: Options) -> Self:
        """Return this schema with the flags that the user has passed. Each also replaces its alternative."""
        defaults = type(settings)
        given = {
            name: value
            for name, value in vars(settings).items()
            if name in vars(self) and value != getattr(defaults, name)
        }
        replaced = [name for group in (TEXT_FLAGS, PROMPT_FLAGS, CODE_FLAGS) if given.keys() & group for name in group]
        return self.of(vars(self.without(*replaced)) | given)

    def without(self, *flags: str) -> Self:
        """Return this schema with these flags at their defaults."""
        return dataclasses.replace(self, **{flag: getattr(Schema, flag) for flag in flags})

    def with_usual_names(self, titles: Collection[str]) -> Self:
        """Return the schema for a header that may hold rated pairs, conversations or completions in place of a text."""
        is_default = self.text_column == Schema.text_column
        if self.template or self.text_column in titles:
            return self
        if self.is_for_rated_pairs(titles):
            question = next((title for title in _QUESTIONS if title in titles), None)
            return dataclasses.replace(self, text_column=CHOSEN, prompt_column=self.prompt_column or question)
        chats = [title for title in CONVERSATIONS if title in titles]
        if chats and (is_default or self.text_column in _MESSAGE_FIELDS):
            return dataclasses.replace(self, text_column=chats[0])
        if is_default and "prompt" in titles and "completion" in titles:
            return dataclasses.replace(self, text_column="completion", prompt_column=self.prompt_column or "prompt")
        return self

    def is_for_rated_pairs(self, titles: Collection[str]) -> bool:
        """Return whether each row under this header has a chosen and a rejected answer in place of a text."""
        names_a_text = bool(self.template) or self.text_column != Schema.text_column or self.text_column in titles
        return not names_a_text and CHOSEN in titles and REJECTED in titles

    @property
    def header(self) -> tuple[str, ...]:
        """The titles that --columns gives to a table without a header."""
        return tuple(title.strip() for title in self.columns.split(",")) if self.columns else ()

    @property
    def labels(self) -> list[str]:
        """The columns that hold a 0 or a 1 for one label each."""
        return [name.strip() for name in (self.label_columns or "").split(",") if name.strip()]

    @property
    def has_only_labels(self) -> bool:
        """Whether the columns of 0 and 1 stand in for the code column."""
        return bool(self.labels) and self.code_column == Schema.code_column

    @property
    def attributes(self) -> tuple[str, ...]:
        """The groups of codes that a row can have: its code columns, its label columns as one, and its numbers."""
        groups = [] if self.has_only_labels else list(self.code_column)
        if self.labels:
            groups.append("labels")
        return *groups, *self.number_column

    @property
    def text_columns(self) -> list[str]:
        """Every column that may hold a row's text or its prompt."""
        names = columns_in(self.template) + columns_in(self.prompt_template)
        if self.prompt_column:
            names.append(self.prompt_column)
        if not self.template:
            names.append(self.text_column)
        if not self.template and self.text_column == Schema.text_column:
            names += ["prompt", "completion", CHOSEN, REJECTED, *CONVERSATIONS]
        return names

    @property
    def code_columns(self) -> list[str]:
        """Every column that may hold a row's codes, with --code_column's first."""
        return [*self.code_column, *self.labels, *self.number_column]
