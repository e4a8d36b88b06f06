"""The tools that an answer may call, and the reader of such calls. `call_grammar.py` holds an answer to them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ctrl_ft.inference.constraints import checking, notation, shapes
from ctrl_ft.inference.constraints.notation import Cursor
from ctrl_ft.inference.constraints.references import Schema
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers.calls import CallForm, Onward

MOST_PARAMETERS = 64  # The grammar keeps a bit for each, which says whether it has been generated.


class Call(NamedTuple):
    """One call of a tool."""

    name: str
    arguments: dict[str, Any]


def _argument_shapes(name: str, schema: Schema) -> list[Schema]:
    """Check a tool's schema, and return the shapes that the object of its arguments can have."""
    checking.schema_check(json.dumps(schema), f"The schema of the tool {name}")
    objects = [shape for shape in shapes.of(schema, schema) if shape["type"] == "object"]
    if not objects:
        raise InputError(f"The schema of the tool {name} allows no object. Put its parameters under properties.")
    if any(len(shapes.properties(shape)) > MOST_PARAMETERS for shape in objects):
        raise InputError(f"The tool {name} has over {MOST_PARAMETERS} parameters. Nest some in an object.")
    return objects


def _typed(texts: Mapping[str, str], shape: Schema, root: Schema) -> dict[str, Any]:
    """Give arguments that were written without quotes the types of a shape.

    A text that spells a value of another type, such as `None` or `5`, is that value if the shape allows it.
    """
    listed = shapes.properties(shape)
    arguments = {}
    for key, text in texts.items():
        schema = listed[key] if key in listed else shapes.unlisted(shape, key)
        value = notation.spelled_by(text)
        is_allowed = any(shapes.could_be(value, each) for each in shapes.of(schema, root))
        arguments[key] = value if is_allowed else text
    return arguments


def _is_at_an_ending(cursor: Cursor, onward: Onward) -> bool:
    """Whether a call ends at the cursor, and does not go on with an argument."""
    if onward.call is not None and cursor.rest.startswith(onward.call):
        return True
    return cursor.rest.startswith(onward.end) if onward.end else not cursor.rest


@dataclass(frozen=True)
class Tools:
    """The tools that one request offers. `read` parses the calls in its answer, and `fault` checks them."""

    form: CallForm
    parameters: Mapping[str, Schema]  # By the tool's name.
    is_required: bool = False
    is_parallel: bool = True  # Whether an answer may hold several calls.
    thought: tuple[str, str] | None = None  # The marks around one that may come first. The first is "" if it is open.
    answer: str | None = None  # The schema of an answer that is no call.
    argument_shapes: dict[str, list[Schema]] = field(init=False, default_factory=dict)  # By the tool's name.

    def __post_init__(self) -> None:
        for name, schema in self.parameters.items():
            self.argument_shapes[name] = _argument_shapes(name, schema)

    def start(self, text: str) -> int | None:
        """Return the index at which the calls in a text begin, or None if it has none."""
        if self.form.tag:
            return text.index(self.form.tag) if self.form.tag in text else None
        answer = self._after_the_thought(text)
        return len(text) - len(answer) if answer.startswith(self.form.opening) else None

    def _after_the_thought(self, text: str) -> str:
        if not self.thought:
            return text
        _, is_closed, answer = text.partition(self.thought[1])
        return answer.lstrip() if is_closed else text

    def _read_key(self, cursor: Cursor, onward: Onward, name: str) -> str:
        """Parse the name of an argument of the tool `name`, with the markup around it."""
        form = self.form
        cursor.take(onward.key)
        listed = [key for shape in self.argument_shapes[name] for key in shapes.properties(shape)]
        spelled = {form.spelled_key(key) + form.before_value: key for key in listed}
        if cursor.rest.startswith(tuple(spelled)):
            return spelled[cursor.take(*spelled)]
        key = cursor.take_match(f"{form.key_pattern}(?={re.escape(form.before_value)})")
        cursor.take(form.before_value)
        return notation.unescaped(key) if form.quote is None else key

    def _read_value(self, cursor: Cursor) -> Any:
        """Parse an argument's value. In a form that has no quotes, return its text."""
        form = self.form
        if form.quote is None:
            value = notation.read_json(cursor)
        elif form.quote:
            value = notation.read_quoted(cursor, form.quote)
        else:
            value = cursor.take_until(form.value_end)
        cursor.take(form.value_end)
        return value

    def _with_types(self, name: str, texts: Mapping[str, str]) -> dict[str, Any]:
        """Read arguments that were written without quotes by the first of the tool's shapes that makes them valid."""
        readings = [_typed(texts, shape, self.parameters[name]) for shape in self.argument_shapes[name]]
        readings.append(dict(texts))
        valid = (arguments for arguments in readings if not self._fault_of(Call(name, arguments)))
        return next(valid, readings[0])

    def _read_call(self, cursor: Cursor) -> tuple[Call, bool]:
        """Parse one call, from its tool's name on. Return it, and whether it is the last."""
        name = cursor.take(*self.parameters)
        arguments = {}
        onward = self.form.after_name
        while not _is_at_an_ending(cursor, onward):
            key = self._read_key(cursor, onward, name)
            arguments[key] = self._read_value(cursor)
            onward = self.form.after_value
        ending = cursor.take(onward.end, onward.call)
        if self.form.quote == "":
            arguments = self._with_types(name, arguments)
        return Call(name, arguments), ending == onward.end

    def read(self, text: str) -> list[Call]:
        """Parse the tool calls in a generated text. Raises ValueError if they are cut short."""
        start = self.start(text)
        if start is None:
            return []
        cursor = Cursor(text[start:])
        cursor.take(self.form.opening)
        calls = []
        is_last = False
        while not is_last:
            call, is_last = self._read_call(cursor)
            calls.append(call)
        return calls

    def _fault_of(self, call: Call) -> str | None:
        """Return how a call's arguments fail its tool's schema, or None if they fit it."""
        text = json.dumps(call.arguments, ensure_ascii=False)
        if re.search("[\ud800-\udfff]", text):
            return "an escape in its call of a tool is only half of a character"
        return checking.schema_check(json.dumps(self.parameters[call.name]))(text)

    def fault(self, text: str) -> str | None:
        """Return what is wrong with a finished text's calls, or with its answer if it has none. None if it is valid."""
        try:
            calls = self.read(text)
        except (ValueError, RecursionError):
            return "its call of a tool is cut short"
        if self.is_required and not calls:
            return "it calls no tool"
        if self.answer and not calls:
            return checking.schema_check(self.answer)(self._after_the_thought(text))
        faults = filter(None, map(self._fault_of, calls))
        return next(faults, None)
