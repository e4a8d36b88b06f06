"""The syntax of a model's tool calls. Its chat template renders some probe calls, and the syntax is read off them."""

import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers.conversation import Conversation
from ctrl_ft.tokenizers.template import THOUGHTS, ChatTemplate

CALL_ID = "a1b2c3d4e"  # Mistral's templates take only nine letters and digits.
PYTHON_QUOTE = "'"
_NAME = "PROBE"
_ARGUMENTS = {"KEY_A": "VALUE", "KEY_B": 101, "KEY_C": 202}
_PROBES = re.compile("|".join(map(str, [_NAME, *_ARGUMENTS, *_ARGUMENTS.values()])))
_PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": "-"} for key in _ARGUMENTS}}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "-", "parameters": _PARAMETERS}}


class Onward(NamedTuple):
    """The markup that follows a tool's name or an argument's value, for each thing that can come next."""

    key: str  # Before the name of an argument.
    end: str  # At the end of the answer.
    call: str | None  # Before the name of another tool. None if an answer holds only one call.


def _markup_around_probes(template: ChatTemplate, ends: Iterable[str], arguments: Any, count: int) -> list[str] | None:
    """Render an answer of `count` probe calls, and return the texts around their names, keys and values.

    Returns None if the template refuses the calls, or leaves out the tool or a part of a call.
    """
    call = {"id": CALL_ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
    messages: Any = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call] * count},
    ]
    try:
        prompt, answer = template.exchange(Conversation(messages, variables={"tools": [_TOOL]}), 1)
    except InputError:
        return None
    for _, closing in THOUGHTS:
        answer = answer.rpartition(closing)[2]
    for end in ends:
        answer = answer.partition(end)[0]
    pieces = _PROBES.split(answer.strip())
    probes = count * (1 + 2 * len(arguments))
    return pieces if _NAME in prompt and len(pieces) == probes + 1 else None


@dataclass(frozen=True)
class CallForm:
    """The markup that a model puts around the names, keys and values of its tool calls."""

    opening: str  # Before the name of the first tool.
    after_name: Onward
    before_value: str
    # Around a string, which then has no escapes unless it is Python's. None if a string is written as JSON.
    quote: str | None
    value_end: str
    after_value: Onward

    @classmethod
    def of(cls, template: ChatTemplate, ends: list[str]) -> Self | None:
        """Read the markup off a chat template. Returns None if the template has no place for tools or for calls.

        `ends` are the texts of the tokens that end an answer.
        """
        full = _markup_around_probes(template, ends, _ARGUMENTS, count=1)
        bare = _markup_around_probes(template, ends, {}, count=1)
        two_full = _markup_around_probes(template, ends, _ARGUMENTS, count=2)
        two_bare = _markup_around_probes(template, ends, {}, count=2)
        if not (full and bare and full[0]):
            return None
        opening, first_key, before_string, _, before_value, next_key, _, end = full
        if not before_value:
            return None
        quote = before_string.removeprefix(before_value)
        value_end = os.path.commonprefix([next_key, end])  # noqa: RUF071 (these are not paths)
        is_json = quote == '"' or not (quote or value_end)
        cut = len(value_end)
        call_after_name = two_bare[1] if two_bare else None
        call_after_value = two_full[len(full) - 1][cut:] if two_full else None
        return cls(
            opening=opening,
            after_name=Onward(key=first_key, end=bare[1], call=call_after_name),
            before_value=before_value,
            quote=None if is_json else quote,
            value_end=value_end,
            after_value=Onward(key=next_key[cut:], end=end[cut:], call=call_after_value),
        )

    @property
    def tag(self) -> str | None:
        """The tag, such as `<tool_call>`, that starts the calls anywhere in an answer.

        None if there is no such tag. The calls are then the whole answer.
        """
        found = re.match(r"<.+?>|\[[A-Z_]+\]", self.opening)
        return found[0] if found else None

    def spelled_key(self, key: str) -> str:
        """The name of an argument as a call writes it, without the markup around it."""
        return json.dumps(key, ensure_ascii=False)[1:-1] if self.quote is None else key

    @property
    def key_pattern(self) -> str:
        """A regex for the name of an argument that a model makes up, in a syntax that Python and llguidance share."""
        if self.quote is None:
            return r"(?:[^\x00-\x1f\x22\\]|\\[\x22\\bfnrt]|\\u[0-9a-fA-F]{4})+"
        separator = rf"\u{ord(self.before_value[0]):04x}"
        return rf"[^\x00-\x1f<>(){{}}\[\]{separator}]+"

    @property
    def markup(self) -> str:
        """All the markup as one string, in which to look for special tokens."""
        parts = self.opening, *self.after_name, self.before_value, self.quote, self.value_end, *self.after_value
        return " ".join(filter(None, parts))
