"""A schema applied to one header: which cells of a row are its text, its prompt, its turns and its codes."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ctrl_ft.control import codes
from ctrl_ft.data.reading.labels import Cell
from ctrl_ft.data.reading.schema import CONVERSATIONS, REJECTED, Schema
from ctrl_ft.data.reading.tables.cells import Formatted, as_text, plain, truth
from ctrl_ft.data.reading.tables.headers import fold
from ctrl_ft.data.reading.templates import parse_template
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.privacy import excerpts
from ctrl_ft.tokenizers import conversation
from ctrl_ft.tokenizers.conversation import Conversation, is_conversation

_BESIDE_A_CONVERSATION = {
    "system": ["system", "systemprompt"],
    "tools": ["tools", "functions"],
    "variables": ["chattemplatekwargs"],
}
_OPENS_A_LIST = re.compile(r"\s*\[\s*\{")
_OPENS_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content)":.*\}\s*\]\s*$', re.S)


class Missing(NamedTuple):
    """A column that a header lacks, with the flag that names it."""

    column: str
    flag: str


class Document(NamedTuple):
    labels: list[Cell]  # One for each of the schema's attributes.
    text: str
    prompt: str = ""
    conversation: Conversation | None = None


class _Field(NamedTuple):
    """Where a value is in a row: in a column, or under some keys of the object in that column."""

    title: str
    column: int | None  # None if the header lacks it.
    keys: tuple[str, ...] = ()

    def of(self, cells: Sequence[Any]) -> Any:
        if self.column is None or self.column >= len(cells):
            return None
        value = cells[self.column]
        if self.keys and isinstance(value, str) and value.lstrip().startswith("{"):
            with contextlib.suppress(ValueError):
                value = conversation.parsed(value, "an object")
        for key in self.keys:
            value = value.get(key) if isinstance(value, Mapping) else None
        return value


_Parts = Sequence[str | _Field]  # Literal text and fields, which are joined into one text.


def _true_ones(cells: Mapping[str, Any]) -> list[str]:
    """Return the names of the labels that are true, among cells that each hold a 0 or a 1."""
    truths = {name: truth(cell) for name, cell in cells.items()}
    if unclear := [name for name in truths if truths[name] is None]:
        value = excerpts.masked(as_text(cells[unclear[0]]), 30)
        raise ValueError(f'has "{value}" as its "{unclear[0]}", which is neither 0 nor 1. Fix it')
    return [name for name in truths if truths[name]]


def _codes_in(cell: Any) -> Cell:
    if isinstance(cell, dict):
        return _true_ones(cell)
    return list(map(as_text, cell)) if isinstance(cell, list) else as_text(cell)


def _number_in(cell: Any) -> str:
    """Return a cell of a number column as text. A float gets an exponent, so that 1.234 cannot be read as 1234."""
    if isinstance(cell, Formatted):
        cell = plain(cell.value)
    return f"{cell:.16e}" if isinstance(cell, float) else as_text(cell)


class Layout:
    """Makes documents of the rows that have one header. The columns in `missing` read as empty."""

    def __init__(
        self, name: str, header: Sequence[str], schema: Schema, code: str | None, needs_answers: bool = True
    ) -> None:
        self._name = name
        self._header = header
        self._titles = list(map(fold, header))
        self._needs_answers = needs_answers
        self.missing: list[Missing] = []
        self._width = 0  # The cells that a row must have.

        is_pair = schema.is_for_rated_pairs(self._titles)
        schema = schema.with_usual_names(self._titles)
        self._text = self._parts(schema.template, "template", schema.text_column, "text_column")
        self._rejected = [self._field(REJECTED, "text_column")] if is_pair else []
        self._prompt = self._parts(schema.prompt_template, "prompt_template", schema.prompt_column, "prompt_column")
        self._is_chat = fold(schema.text_column) in CONVERSATIONS and not schema.template and not self._prompt
        self.is_prompted = bool(self._prompt) or self._is_chat or is_pair
        self._beside = {
            role: _Field(header[column], column)
            for role, spellings in _BESIDE_A_CONVERSATION.items()
            for column, title in enumerate(self._titles)
            if title in spellings
        }

        # The code of CODE=PATH stands in for the first column of codes. Prompted text can do without any.
        code_columns = () if schema.has_only_labels else schema.code_column
        lacks_codes = not code and code_columns == Schema.code_column and "code" not in self._titles
        self._has_no_code = lacks_codes and self.is_prompted and not schema.number_column
        self._given: list[Cell] = []
        if code or self._has_no_code:
            self._given = [[code or codes.DEFAULT_CODE]]
        elif lacks_codes and schema.number_column:
            self._given = [[]]
        self._numbers = [self._field(column, "number_column") for column in schema.number_column]
        self._codes = [self._field(column, "code_column") for column in code_columns[len(self._given) :]]
        self._labels = {label: self._field(label, "label_columns") for label in schema.labels}
        self._has_only_labels = schema.has_only_labels
        self._rating = self._rating_field() if self.is_prompted and not is_pair else None

    def documents(self, cells: Sequence[Any]) -> list[Document]:
        """Return a row's document, or two for a chosen and a rejected answer. Raises ValueError for a bad row."""
        if len(cells) < self._width:
            raise ValueError(
                f"is malformed: it has {len(cells)} cells, and the header has {len(self._header)}. Fill it, name the "
                f"{flag('delimiter')}"
            )
        labels = self._labels_in(cells)
        if self._rejected:
            return [
                self._rated(labels, codes.PREFERRED, self._text, cells),
                self._rated(labels, codes.REJECTED, self._rejected, cells),
            ]
        rating = as_text(self._rating.of(cells)).strip().lower() if self._rating else ""
        if rating in ("true", "false"):
            return [self._rated(labels, codes.PREFERRED if rating == "true" else codes.REJECTED, self._text, cells)]
        if rating and self._has_no_code and truth(rating) is not None:
            raise ValueError(
                f'has the label "{excerpts.masked(rating, 30)}". Make it true or false to rate the answer, pass '
                f"{flag('code_column', 'label')} to make it a code, "
                f"or name one code for all the rows: {flag('input', 'CODE=PATH')}"
            )
        return [self._document(labels, self._text, cells)]

    def _column(self, title: str, option: str) -> int | None:
        """Return the index of the column with this title, in any case and spacing unless one has it exactly."""
        exact = [column for column, own in enumerate(self._header) if own == title]
        found = exact or [column for column, own in enumerate(self._titles) if own == fold(title)]
        if len(found) > 1:
            raise InputError(
                f'{self._name} has {len(found)} columns called "{title}". Rename one, or pass {flag(option)}.'
            )
        return found[0] if found else None

    def _field(self, title: str, option: str) -> _Field:
        """Find the field that a flag names, or note that it is missing. `a.b` is the key b of the column a."""
        field = _Field(title, self._column(title, option))
        if field.column is None and "." in title:
            outer, *keys = title.split(".")
            field = _Field(title, self._column(outer, option), tuple(keys))
        if field.column is None:
            self.missing.append(Missing(title, option))
        else:
            self._width = max(self._width, field.column + 1)
        return field

    def _parts(self, template: str | None, template_flag: str, column: str | None, column_flag: str) -> _Parts:
        if template:
            return [self._field(name, template_flag) if name else text for text, name in parse_template(template)]
        return [self._field(column, column_flag)] if column else []

    def _rating_field(self) -> _Field | None:
        """Find the column `label` that rates an answer, unless a flag has given it another use."""
        taken = {field.column for field in (*self._codes, *self._numbers)}
        for column, title in enumerate(self._titles):
            if title == "label" and column not in taken:
                self._width = max(self._width, column + 1)
                return _Field(self._header[column], column)
        return None

    def _labels_in(self, cells: Sequence[Any]) -> list[Cell]:
        labels = self._given + [_codes_in(field.of(cells)) for field in self._codes]
        if self._labels:
            marked = _true_ones({name: field.of(cells) for name, field in self._labels.items()})
            labels = [[*itertools.chain(*labels), *marked]] if self._has_only_labels else [*labels, marked]
        return labels + [_number_in(field.of(cells)) for field in self._numbers]

    def _text_in(self, field: _Field, cells: Sequence[Any]) -> str:
        """Return a field as text. A list or an object is JSON to learn in a prompt or an answer, and else a mistake."""
        value = field.of(cells)
        if isinstance(value, list | dict) and not self._prompt:
            raise ValueError(f'has a {type(value).__name__} as its "{field.title}". Make it text')
        return as_text(value)

    def _joined(self, parts: _Parts, cells: Sequence[Any]) -> str:
        """Return the text that a column or a template gives. A template gives none if all of its cells are blank."""
        if len(parts) == 1 and isinstance(parts[0], _Field):
            return self._text_in(parts[0], cells)
        texts = {part: self._text_in(part, cells) for part in parts if isinstance(part, _Field)}
        if not "".join(texts.values()).strip():
            return ""
        return "".join(texts[part] if isinstance(part, _Field) else part for part in parts)

    def _messages(self, parts: _Parts, cells: Sequence[Any]) -> list[Any] | None:
        """Return the messages of a cell that holds a conversation, as a list or as JSON text."""
        if len(parts) != 1 or not isinstance(parts[0], _Field):
            return None
        cell = parts[0].of(cells)
        if isinstance(cell, str) and self.is_prompted and _OPENS_A_LIST.match(cell):
            if not self._is_chat and not _OPENS_MESSAGES.match(cell):
                return None
            cell = conversation.parsed(cell, "a conversation")
        if not isinstance(cell, list) or not cell:
            return None
        return cell if is_conversation(cell) or (isinstance(cell[0], dict) and not self._prompt) else None

    def _beside_value(self, role: str, cells: Sequence[Any]) -> Any:
        return self._beside[role].of(cells) if role in self._beside else None

    def _warn_of_an_unused_system(self, cells: Sequence[Any]) -> None:
        """Warn once if a row that is no conversation has a system message, which nothing will read."""
        if not self._prompt or not as_text(self._beside_value("system", cells)):
            return
        system = self._beside["system"]
        used = {part.column for part in (*self._prompt, *self._text, *self._codes) if isinstance(part, _Field)}
        if system.column in used:
            return
        del self._beside["system"]
        console.warn(
            f'In {self._name}, the column "{system.title}" is left out, since the rows are not conversations. To put '
            f"it before each prompt, pass --prompt_template '{{{system.title}}}\\n{{prompt}}'."
        )

    def _variables(self, cells: Sequence[Any]) -> dict[str, Any]:
        """Return what a row passes to the chat template beside its messages, such as its tools."""
        variables = conversation.parsed(self._beside_value("variables", cells), "a chat_template_kwargs") or {}
        if not isinstance(variables, dict):
            raise ValueError("has a chat_template_kwargs that is not an object. Fix it")
        if tools := conversation.parsed(self._beside_value("tools", cells), "a list of tools"):
            return variables | {"tools": tools if isinstance(tools, list) else [tools]}
        return variables

    def _conversation(self, text: _Parts, cells: Sequence[Any]) -> Conversation | None:
        """Return a row as a conversation, if its prompt or its text is given as messages."""
        before = self._messages(self._prompt, cells) or []
        messages = self._messages(text, cells) or []
        if not before and not messages:
            self._warn_of_an_unused_system(cells)
            return None
        if not before:
            prompt = self._joined(self._prompt, cells)
            is_repeated = any(prompt in message.values() for message in messages if isinstance(message, dict))
            if prompt and not is_repeated:
                before = [{"role": "user", "content": prompt}]
        variables = self._variables(cells)
        messages = messages or [{"role": "assistant", "content": self._joined(text, cells)}]
        system = as_text(self._beside_value("system", cells))
        found = conversation.read(messages, before, system, variables).mapped(as_text)
        if not found.learned and self._needs_answers:
            raise ValueError("has a conversation in which the assistant says nothing to learn. Add its answer")
        return found

    def _document(self, labels: list[Cell], text: _Parts, cells: Sequence[Any]) -> Document:
        if not self.is_prompted and self._messages(text, cells) is None:
            return Document(labels, self._joined(text, cells))
        if found := self._conversation(text, cells):
            return Document(labels, found.text, conversation=found)
        return Document(labels, self._joined(text, cells), self._joined(self._prompt, cells))

    def _rated(self, labels: list[Cell], rating: str, text: _Parts, cells: Sequence[Any]) -> Document:
        """Return a document with its rating as a code. Of a conversation, only the last answer is rated and learned."""
        document = self._document([[rating]] if self._has_no_code else [*labels, [rating]], text, cells)
        if found := document.conversation:
            return document._replace(conversation=dataclasses.replace(found, learned=found.learned[-1:]))
        return document
