"""Which cells of a row are its text, its prompt, its turns and its codes."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ctrl_ft.control.codes import DEFAULT_CODE, FEEDBACK, PREFERRED, REJECTED
from ctrl_ft.data.reading.labels import Cell
from ctrl_ft.data.reading.tables.rows import as_text, fold, truth
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.privacy import excerpts
from ctrl_ft.settings import config
from ctrl_ft.tokenizers import conversation
from ctrl_ft.tokenizers.conversation import Conversation, is_conversation

_CONVERSATIONS = "messages", "conversations", "conversation"
_PAIR, _QUESTIONS = ("chosen", "rejected"), ("prompt", "question", "instruction", "input")
_BESIDE_A_CONVERSATION = {
    "system": ["system", "systemprompt"],
    "tools": ["tools", "functions"],
    "variables": ["chattemplatekwargs"],
}
_OPENS_A_LIST = re.compile(r"\s*\[\s*\{")
_OPENS_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content)":.*\}\s*\]\s*$', re.S)
_PART = re.compile(r"\{\{|\}\}|\\[nt\\]|\{([^{}]+)\}|[{}]|\\|[^{}\\]+")
_ESCAPES = {"{{": "{", "}}": "}", r"\n": "\n", r"\t": "\t", "\\\\": "\\"}


class Missing(Exception):
    """A header lacks a column."""

    def __init__(self, column: str, flag: str) -> None:
        self.column, self.flag = column, flag


class Document(NamedTuple):
    labels: list[Cell]
    text: str
    prompt: str = ""
    conversation: Conversation | None = None


def parse_template(template: str) -> list[tuple[str, str | None]]:
    """Its parts: each is literal text, or else names a column."""
    parts = [(_ESCAPES.get(part[0], part[0]), part[1]) for part in _PART.finditer(template)]
    if any(part[0] in ("{", "}") for part in _PART.finditer(template)) or not any(column for _, column in parts):
        raise InputError(f"The template {template!r} must name columns as {{title}}, and write a plain brace twice.")
    return parts


def text_columns(settings: config.Text) -> list[str]:
    """Those that may hold a row's text or prompt."""
    templates = map(parse_template, filter(None, (settings.template, settings.prompt_template)))
    named = [*(column for parts in templates for _, column in parts), settings.prompt_column]
    if not settings.template:
        is_default = settings.text_column == config.Text.text_column
        named += [settings.text_column, *(("prompt", "completion", *_PAIR, *_CONVERSATIONS) if is_default else ())]
    return list(filter(None, named))


def _text_and_prompt(titles: set[str], settings: config.Text) -> tuple[str, str | None, bool]:
    """Their columns, and whether the text is the chosen one of a pair. Without a text column, usual names are tried."""
    text, prompt, is_default = (
        settings.text_column,
        settings.prompt_column,
        settings.text_column == config.Text.text_column,
    )
    if settings.template or text in titles or not (is_default or text in ("content", "value")):
        return text, prompt, False
    if is_default and titles.issuperset(_PAIR):
        return _PAIR[0], prompt or next((title for title in _QUESTIONS if title in titles), None), True
    if chats := [title for title in _CONVERSATIONS if title in titles]:
        return chats[0], prompt, False
    if is_default and titles >= {"prompt", "completion"}:
        return "completion", prompt or "prompt", False
    return text, prompt, False


class Layout:
    """For the rows that have one header."""

    def __init__(
        self, name: str, header: Sequence[str], settings: config.Text, code: str | None, needs_answers: bool = True
    ) -> None:
        self._needs_answers = needs_answers
        self._name, self._header, titles = name, header, set(map(fold, header))
        text, prompt, is_pair = _text_and_prompt(titles, settings)
        self._text = self._parts(settings.template, "template", text, "text_column")
        self._rejected = self._parts(None, "", _PAIR[1], "text_column") if is_pair else []
        self._prompt = self._parts(settings.prompt_template, "prompt_template", prompt, "prompt_column")
        self._is_chat = fold(text) in _CONVERSATIONS and not settings.template and not self._prompt
        self.is_prompted = bool(self._prompt or self._is_chat or is_pair)
        self._beside = {
            name: at
            for name, spellings in _BESIDE_A_CONVERSATION.items()
            for at, title in enumerate(header)
            if fold(title) in spellings
        }

        # The code of CODE=PATH stands in for the first column of codes. Prompted text can do without any.
        columns = () if settings.has_only_labels else settings.code_column
        lacks_codes = not code and columns == ("code",) and "code" not in titles
        self._has_no_code = lacks_codes and self.is_prompted and not settings.number_column
        self._given: list[Cell] = [[code or DEFAULT_CODE]] if code or self._has_no_code else []
        if lacks_codes and settings.number_column:
            self._given = [[]]
        self._numbers = [self._place(column, "number_column") for column in settings.number_column]
        self._codes = [self._place(column, "code_column") for column in columns[len(self._given) :]]
        self._labels = {label: self._place(label, "label_columns") for label in settings.labels}
        self._has_only_labels = not columns
        rating = [
            at for at, title in enumerate(header) if fold(title) == "label" and at not in (*self._codes, *self._numbers)
        ]
        self._rating = rating[0] if rating and self.is_prompted and not is_pair else None
        used = *self._text, *self._rejected, *self._prompt, *self._codes, *self._numbers, self._rating
        self._width = 1 + max(part for part in (*used, *self._labels.values()) if isinstance(part, int))

    def _place(self, column: str, flag: str) -> int:
        places = [at for at, title in enumerate(self._header) if title == column]
        places = places or [at for at, title in enumerate(self._header) if fold(title) == fold(column)]
        if len(places) > 1:
            raise InputError(f'{self._name} has {len(places)} columns called "{column}". Rename one, or pass --{flag}.')
        if not places:
            raise Missing(column, flag)
        return places[0]

    def _parts(self, template: str | None, template_flag: str, column: str | None, flag: str) -> list[str | int]:
        if template:
            return [self._place(name, template_flag) if name else text for text, name in parse_template(template)]
        return [self._place(column, flag)] if column else []

    def _cell(self, cells: Sequence[Any], place: int) -> str:
        """In a prompt or an answer, a list or an object is JSON to learn. In plain text it is a mistake."""
        if isinstance(cell := cells[place], list | dict) and not self._prompt:
            raise ValueError(f'has a {type(cell).__name__} as its "{self._header[place]}". Make it text')
        return as_text(cell)

    def _filled(self, parts: Sequence[str | int], cells: Sequence[Any]) -> str:
        """Empty if all of its cells are."""
        if len(parts) == 1:
            return self._cell(cells, int(parts[0]))
        texts = [part if isinstance(part, str) else self._cell(cells, part) for part in parts]
        return "".join(texts) if any(t.strip() for t, p in zip(texts, parts, strict=True) if isinstance(p, int)) else ""

    def _messages(self, parts: Sequence[str | int], cells: Sequence[Any]) -> list[Any] | None:
        """Those of a cell that holds a conversation, as a list or as JSON text."""
        cell = cells[int(parts[0])] if len(parts) == 1 else None
        if isinstance(cell, str) and self.is_prompted and _OPENS_A_LIST.match(cell):
            if not self._is_chat and not _OPENS_MESSAGES.match(cell):
                return None
            cell = conversation.parsed(cell, "a conversation")
        is_list_of_objects = isinstance(cell, list) and bool(cell) and isinstance(cell[0], dict)
        return cell if is_conversation(cell) or (is_list_of_objects and not self._prompt) else None

    def _conversation(self, text: Sequence[str | int], cells: Sequence[Any]) -> Conversation | None:
        """None for a row of text. A prompt and its answer are a conversation if either is given as messages."""
        before, messages = self._messages(self._prompt, cells), self._messages(text, cells)
        beside = {name: cells[at] for name, at in self._beside.items() if at < len(cells)}
        system = as_text(beside.get("system"))
        if not (before or messages):
            if system and self._prompt and self._beside["system"] not in (*self._prompt, *self._text, *self._codes):
                column = self._header[self._beside.pop("system")]
                console.warn(
                    f'In {self._name}, the column "{column}" is left out, since the rows are not conversations. To put '
                    f"it before each prompt, pass --prompt_template '{{{column}}}\\n{{prompt}}'."
                )
            return None
        if not before and (prompt := self._filled(self._prompt, cells)):
            is_repeated = messages and any(prompt in message.values() for message in messages if type(message) is dict)
            before = [] if is_repeated else [{"role": "user", "content": prompt}]
        variables = conversation.parsed(beside.get("variables"), "a chat_template_kwargs") or {}
        if not isinstance(variables, dict):
            raise ValueError("has a chat_template_kwargs that is not an object. Fix it")
        if tools := conversation.parsed(beside.get("tools"), "a list of tools"):
            variables = variables | {"tools": tools if isinstance(tools, list) else [tools]}
        messages = messages or [{"role": "assistant", "content": self._filled(text, cells)}]
        found = conversation.read(messages, before or (), system, variables).mapped(as_text)
        if not found.learned and self._needs_answers:
            raise ValueError("has a conversation in which the assistant says nothing to learn. Add its answer")
        return found

    def _document(self, labels: list[Cell], text: Sequence[str | int], cells: Sequence[Any]) -> Document:
        may_be_one = self.is_prompted or (isinstance(text[0], int) and isinstance(cells[text[0]], list))
        if may_be_one and (found := self._conversation(text, cells)):
            return Document(labels, found.text, conversation=found)
        return Document(labels, self._filled(text, cells), self._filled(self._prompt, cells) if self._prompt else "")

    def _rated(self, labels: list[Cell], rating: str, text: Sequence[str | int], cells: Sequence[Any]) -> Document:
        """The rating of a conversation is that of its last answer."""
        document = self._document([[rating]] if self._has_no_code else [*labels, [rating]], text, cells)
        if found := document.conversation:
            return document._replace(conversation=dataclasses.replace(found, learned=found.learned[-1:]))
        return document

    def _true_ones(self, cells: Mapping[str, Any]) -> list[str]:
        """Of labels that each have a 0 or a 1."""
        truths = {name: truth(cell) for name, cell in cells.items()}
        if unclear := [name for name in truths if truths[name] is None]:
            value = excerpts.masked(as_text(cells[unclear[0]]), 30)
            raise ValueError(f'has "{value}" as its "{unclear[0]}", which is neither 0 nor 1. Fix it')
        return [name for name in truths if truths[name]]

    def _codes_in(self, cell: Any) -> Cell:
        if isinstance(cell, dict):
            return self._true_ones(cell)
        return list(map(as_text, cell)) if isinstance(cell, list) else as_text(cell)

    def documents(self, cells: Sequence[Any]) -> list[Document]:
        """One, or two for a chosen and a rejected answer. Raises ValueError with the error of a bad row."""
        if len(cells) < self._width:
            raise ValueError(
                f"is malformed: it has {len(cells)} cells, and the header has {len(self._header)}. Fill it, name the "
                "--delimiter"
            )
        labels = self._given + [self._codes_in(cells[at]) for at in self._codes]
        if self._labels:
            marked = self._true_ones({name: cells[at] for name, at in self._labels.items()})
            labels = [[*itertools.chain(*labels), *marked]] if self._has_only_labels else [*labels, marked]
        # With an exponent, a cell that is stored as a number cannot be taken for a text such as 1.200.
        labels += [f"{cells[at]:.16e}" if isinstance(cells[at], float) else as_text(cells[at]) for at in self._numbers]
        if self._rejected:
            return [
                self._rated(labels, *pair, cells) for pair in zip(FEEDBACK, (self._text, self._rejected), strict=True)
            ]
        rating = "" if self._rating is None else as_text(cells[self._rating]).strip().lower()
        if rating in ("true", "false"):
            return [self._rated(labels, PREFERRED if rating == "true" else REJECTED, self._text, cells)]
        if rating and self._has_no_code and truth(rating) is not None:
            raise ValueError(
                f'has the label "{excerpts.masked(rating, 30)}". Make it true or false to rate the answer, pass '
                "--code_column label to make it a code, or name one code for all the rows: --input CODE=PATH"
            )
        return [self._document(labels, self._text, cells)]
