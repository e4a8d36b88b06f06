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

_MOST_PARAMETERS = 64  # The grammar keeps a bit for each, which says whether it has been written.
_PYTHON_STRING = re.compile(r"""'([^'\\\r\n\x00]|\\[\\'"nrt])*'""")


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def _alternatives(schema: Any) -> list[Schema]:
    return schema.get("anyOf", [schema]) if isinstance(schema, dict) else []


def _takes_text(schema: Any) -> bool:
    return any("string" in each.get("type", ()) for each in _alternatives(schema))


@dataclass(frozen=True)
class Tools:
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
        """The required ones come first."""
        schema = self.parameters[name]
        return {key: {} for key in schema.get("required", ())} | dict(schema.get("properties", {}))

    def _value_rules(self, rule: str, schema: Any, root: Schema) -> Iterator[str]:
        quote, end = self.form.quote, self.form.value_end
        if quote is None or not _takes_text(schema):
            shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
            own = shared | (schema if isinstance(schema, dict) else {})
            yield f"{rule}: {schemas.as_lark(own, is_lenient=True)} {literal(end) if end else ''}"
        elif options := [
            text for each in _alternatives(schema) for text in each.get("enum", ()) if isinstance(text, str)
        ]:
            yield f"{rule}: " + " | ".join(literal(quote + text + quote + end) for text in options)
        elif quote == "'":
            yield f"{rule}: /{_PYTHON_STRING.pattern}/ {literal(end) if end else ''}"
        else:
            yield f"{rule}: {literal(quote) if quote else ''} {rule}_text"
            yield f"{rule}_text[lazy]: TEXT {literal(quote + end)}"

    def _endings(self, before: str, onward: Onward) -> list[str]:
        again = [f"{literal(before + onward.call)} call"] if onward.call is not None and self.is_parallel else []
        return [literal(before + onward.end), *again]

    def _call_rules(self, rule: str, name: str) -> Iterator[str]:
        """The arguments come in any order, and each of them once."""
        form, properties = self.form, self._properties(name)
        required = len(set(self.parameters[name].get("required", ())))
        first, later = [] if required else self._endings(name, form.after_name), []
        for at, (key, schema) in enumerate(properties.items()):
            yield from self._value_rules(value := f"{rule}_{at}", schema, self.parameters[name])
            first.append(
                f"{literal(name + form.after_name.key + key + form.before_value)} {value} {rule}_rest::{1 << at}"
            )
            then = f"{value} {rule}_rest::set_bit({at}) %if bit_clear({at})"
            later.append(f"{literal(form.after_value.key + key + form.before_value)} {then}")
        yield f"{rule}: {' | '.join(first)}"
        if properties:
            has_required = f" %if is_ones([0:{required}])" if required else ""
            later += [ending + has_required for ending in self._endings("", form.after_value)]
            yield f"{rule}_rest::_ : {' | '.join(later)}"

    def rules(self) -> Iterator[str]:
        """Those of `body`, in llguidance's Lark."""
        tag, opening = self.form.tag, self.form.opening
        yield "TEXT: /(?s:.*)/"
        if self.is_required or self.answer:
            other = "" if self.is_required else f" | {schemas.as_lark(json.loads(self.answer or ''))}"
            yield f"answer: {literal(opening)} call{other}"
            if self.thought:
                begins, ends = self.thought
                yield f"thought[lazy]: {literal(begins) if begins else ''} TEXT {literal(ends)}"
                yield rf"body: (thought /\n{{1,2}}/?){'?' if begins else ''} answer"
            else:
                yield "body: answer"
        else:
            rest = opening.removeprefix(tag or opening)
            yield f"before_a_call[lazy]: {'TEXT' if tag else ''} {literal(tag or opening)}"
            yield f"body: TEXT | before_a_call {literal(rest) if rest else ''} call"
        yield "call: " + " | ".join(f"tool_{at}" for at in range(len(self.parameters)))
        for at, name in enumerate(self.parameters):
            yield from self._call_rules(f"tool_{at}", name)

    def start(self, text: str) -> int | None:
        """Where the calls in a text begin."""
        if self.form.tag:
            return text.index(self.form.tag) if self.form.tag in text else None
        before = self._after_the_thought(text)
        return len(text) - len(before) if before.startswith(self.form.opening) else None

    def _after_the_thought(self, text: str) -> str:
        return text.partition(self.thought[1])[2].lstrip() if self.thought and self.thought[1] in text else text

    def _value_at_the_start_of(self, text: str, schema: Any) -> tuple[Any, int]:
        """With its length."""
        if (quote := self.form.quote) is None or not _takes_text(schema):
            return json.JSONDecoder().raw_decode(text)
        if quote == "'" and (found := _PYTHON_STRING.match(text)):
            return ast.literal_eval(found[0]), found.end()
        end = text.index(quote + self.form.value_end, len(quote))
        return text[len(quote) : end], end + len(quote)

    def read(self, text: str) -> list[Call]:
        """Raises ValueError if they are cut short."""
        if (start := self.start(text)) is None:
            return []
        form, calls, rest = self.form, [], text[start:]

        def take(*options: str | None) -> str:
            nonlocal rest
            found = max((each for each in options if each is not None and rest.startswith(each)), key=len)
            rest = rest.removeprefix(found)
            return found

        take(form.opening)
        while True:
            calls.append(call := Call(take(*self.parameters), {}))
            properties, onward = self._properties(call.name), form.after_name
            while True:
                keys = {onward.key + key + form.before_value: key for key in properties}
                if (found := take(onward.end, onward.call, *keys)) not in keys:
                    break
                value, length = self._value_at_the_start_of(rest, properties[keys[found]])
                rest = rest[length:]
                take(form.value_end)
                call.arguments[keys[found]], onward = value, form.after_value
            if found == onward.end:
                return calls

    def fault(self, text: str) -> str | None:
        try:
            calls = self.read(text)
        except ValueError:
            return "its call of a tool is cut short"
        if self.is_required and not calls:
            return "it calls no tool"
        checked = [(json.dumps(self.parameters[name]), json.dumps(arguments)) for name, arguments in calls]
        if self.answer and not calls:
            checked = [(self.answer, self._after_the_thought(text))]
        return next(filter(None, (checking.schema_check(schema)(value) for schema, value in checked)), None)
