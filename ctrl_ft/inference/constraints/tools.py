"""The tools that an answer may call: a grammar that holds a call to its tool's schema, and the reader of such calls."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ctrl_ft.inference.constraints import checking, schemas
from ctrl_ft.inference.constraints.schemas import Schema
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers.calls import CallForm, Onward
from ctrl_ft.tokenizers.template import literal

_MOST_PARAMETERS = 64  # The grammar keeps a bit for each, which says whether it has been generated.
_PYTHON_STRING = re.compile(r"""'([^'\\\r\n\x00]|\\[\\'"nrt])*'""")


class Call(NamedTuple):
    """One call of a tool."""

    name: str
    arguments: dict[str, Any]


def _alternatives(schema: Any) -> list[Schema]:
    """Return the schemas of an `anyOf`, or else the schema itself."""
    if not isinstance(schema, dict):
        return []
    return list(schema.get("anyOf", [schema]))


def _takes_text(schema: Any) -> bool:
    return any("string" in each.get("type", ()) for each in _alternatives(schema))


def _enumerated_strings(schema: Any) -> list[str]:
    values = [value for each in _alternatives(schema) for value in each.get("enum", ())]
    return [value for value in values if isinstance(value, str)]


def _literal_or_nothing(text: str) -> str:
    return literal(text) if text else ""


class _Cursor:
    """The part of a text that is still to be parsed."""

    def __init__(self, text: str) -> None:
        self.rest = text

    def take(self, *options: str | None) -> str:
        """Consume and return the longest of the options that comes next. Raises ValueError if none does."""
        matching = [option for option in options if option is not None and self.rest.startswith(option)]
        longest = max(matching, key=len)
        self.skip(len(longest))
        return longest

    def skip(self, length: int) -> None:
        self.rest = self.rest[length:]


@dataclass(frozen=True)
class Tools:
    """The tools that one request offers. `rules` gives the grammar of its answer, and `read` parses the calls in it."""

    form: CallForm
    parameters: Mapping[str, Schema]  # By the tool's name.
    is_required: bool = False
    is_parallel: bool = True  # Whether an answer may hold several calls.
    thought: tuple[str, str] | None = None  # The marks around one that may come first. The first is "" if it is open.
    answer: str | None = None  # The schema of an answer that is no call.

    def __post_init__(self) -> None:
        for name, schema in self.parameters.items():
            checking.schema_check(json.dumps(schema), f"The schema of the tool {name}")
            if len(self._properties(name)) > _MOST_PARAMETERS:
                raise InputError(f"The tool {name} has over {_MOST_PARAMETERS} parameters. Nest some in an object.")

    def _properties(self, name: str) -> dict[str, Any]:
        """Return the schema of each parameter of a tool, with the required ones first."""
        schema = self.parameters[name]
        return {key: {} for key in schema.get("required", ())} | dict(schema.get("properties", {}))

    def _value_rules(self, rule: str, schema: Any, root: Schema) -> Iterator[str]:
        """Yield the rules for one argument's value. A string is quoted as in the template, and the rest is JSON."""
        quote = self.form.quote
        end = self.form.value_end
        if quote is None or not _takes_text(schema):
            definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
            standalone = definitions | (schema if isinstance(schema, dict) else {})
            yield f"{rule}: {schemas.as_lark(standalone, is_lenient=True)} {_literal_or_nothing(end)}"
        elif options := _enumerated_strings(schema):
            yield f"{rule}: " + " | ".join(literal(quote + text + quote + end) for text in options)
        elif quote == "'":
            yield f"{rule}: /{_PYTHON_STRING.pattern}/ {_literal_or_nothing(end)}"
        else:
            yield f"{rule}: {_literal_or_nothing(quote)} {rule}_text"
            yield f"{rule}_text[lazy]: TEXT {literal(quote + end)}"

    def _endings(self, before: str, onward: Onward) -> list[str]:
        """Return the ways in which a call can end after the text `before`: as the last one, or before another."""
        endings = [literal(before + onward.end)]
        if onward.call is not None and self.is_parallel:
            endings.append(f"{literal(before + onward.call)} call")
        return endings

    def _call_rules(self, rule: str, name: str) -> Iterator[str]:
        """Yield the rules for a call of one tool, whose arguments come in any order, and each of them once.

        The rule for the rest of a call takes a bit set, which says which arguments have come.
        """
        form = self.form
        properties = self._properties(name)
        required = len(set(self.parameters[name].get("required", ())))
        openings = [] if required else self._endings(name, form.after_name)
        continuations = []
        for at, (key, schema) in enumerate(properties.items()):
            value = f"{rule}_{at}"
            yield from self._value_rules(value, schema, self.parameters[name])
            as_the_first = literal(name + form.after_name.key + key + form.before_value)
            openings.append(f"{as_the_first} {value} {rule}_rest::{1 << at}")
            as_a_later = literal(form.after_value.key + key + form.before_value)
            continuations.append(f"{as_a_later} {value} {rule}_rest::set_bit({at}) %if bit_clear({at})")
        yield f"{rule}: {' | '.join(openings)}"
        if properties:
            has_required = f" %if is_ones([0:{required}])" if required else ""
            continuations += [ending + has_required for ending in self._endings("", form.after_value)]
            yield f"{rule}_rest::_ : {' | '.join(continuations)}"

    def _strict_body_rules(self) -> Iterator[str]:
        """Yield the rules for a body that, after any thought, is calls or else JSON that fits the answer's schema."""
        answers = [f"{literal(self.form.opening)} call"]
        if self.answer and not self.is_required:
            answers.append(schemas.as_lark(json.loads(self.answer)))
        yield f"answer: {' | '.join(answers)}"
        if not self.thought:
            yield "body: answer"
            return
        begins, ends = self.thought
        optional = "?" if begins else ""  # A thought that the prompt has opened must be closed.
        yield f"thought[lazy]: {_literal_or_nothing(begins)} TEXT {literal(ends)}"
        yield rf"body: (thought /\n{{1,2}}/?){optional} answer"

    def _free_body_rules(self) -> Iterator[str]:
        """Yield the rules for a body of free text, which may turn into calls: anywhere if they have a tag."""
        trigger = self.form.tag or self.form.opening
        text_before = "TEXT" if self.form.tag else ""
        rest_of_the_opening = self.form.opening.removeprefix(trigger)
        yield f"before_a_call[lazy]: {text_before} {literal(trigger)}"
        yield f"body: TEXT | before_a_call {_literal_or_nothing(rest_of_the_opening)} call"

    def rules(self) -> Iterator[str]:
        """Yield the grammar of a whole answer in llguidance's Lark syntax. Its top rule is `body`."""
        yield "TEXT: /(?s:.*)/"
        if self.is_required or self.answer:
            yield from self._strict_body_rules()
        else:
            yield from self._free_body_rules()
        yield "call: " + " | ".join(f"tool_{at}" for at in range(len(self.parameters)))
        for at, name in enumerate(self.parameters):
            yield from self._call_rules(f"tool_{at}", name)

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

    def _value_at_the_start_of(self, text: str, schema: Any) -> tuple[Any, int]:
        """Parse the argument's value that a text begins with. Return it, and how many characters it takes."""
        quote = self.form.quote
        if quote is None or not _takes_text(schema):
            return json.JSONDecoder().raw_decode(text)
        python_string = _PYTHON_STRING.match(text) if quote == "'" else None
        if python_string:
            return ast.literal_eval(python_string[0]), python_string.end()
        end = text.index(quote + self.form.value_end, len(quote))
        return text[len(quote) : end], end + len(quote)

    def _read_call(self, cursor: _Cursor) -> tuple[Call, bool]:
        """Parse one call, from its tool's name on. Return it, and whether it is the last."""
        form = self.form
        call = Call(cursor.take(*self.parameters), {})
        properties = self._properties(call.name)
        onward = form.after_name
        while True:
            keys = {onward.key + key + form.before_value: key for key in properties}
            found = cursor.take(onward.end, onward.call, *keys)
            if found not in keys:
                return call, found == onward.end
            key = keys[found]
            value, length = self._value_at_the_start_of(cursor.rest, properties[key])
            call.arguments[key] = value
            cursor.skip(length)
            cursor.take(form.value_end)
            onward = form.after_value

    def read(self, text: str) -> list[Call]:
        """Parse the tool calls in a generated text. Raises ValueError if they are cut short."""
        start = self.start(text)
        if start is None:
            return []
        cursor = _Cursor(text[start:])
        cursor.take(self.form.opening)
        calls = []
        is_last = False
        while not is_last:
            call, is_last = self._read_call(cursor)
            calls.append(call)
        return calls

    def fault(self, text: str) -> str | None:
        """Return what is wrong with a finished text's calls, or with its answer if it has none. None if it is valid."""
        try:
            calls = self.read(text)
        except ValueError:
            return "its call of a tool is cut short"
        if self.is_required and not calls:
            return "it calls no tool"
        if self.answer and not calls:
            return checking.schema_check(self.answer)(self._after_the_thought(text))
        for name, arguments in calls:
            check = checking.schema_check(json.dumps(self.parameters[name]))
            fault = check(json.dumps(arguments))
            if fault:
                return fault
        return None
