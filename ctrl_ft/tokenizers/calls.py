"""How a model writes a call of a tool. Its chat template is given calls to render, and the form is read off them."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers.conversation import Conversation
from ctrl_ft.tokenizers.template import THOUGHTS, ChatTemplate

CALL_ID = "a1b2c3d4e"  # Mistral's templates take only nine letters and digits.
_NAME, _ARGUMENTS = "PROBE", {"KEY_A": "VALUE", "KEY_B": 101, "KEY_C": 202}
_PROBES = re.compile("|".join(map(str, [_NAME, *_ARGUMENTS, *_ARGUMENTS.values()])))
_PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": "-"} for key in _ARGUMENTS}}
_TOOL = {"type": "function", "function": {"name": _NAME, "description": "-", "parameters": _PARAMETERS}}


class Onward(NamedTuple):
    """What stands between a tool's name, or a value, and each thing that can follow it."""

    key: str
    end: str
    call: str | None  # None if an answer holds only one.


def _around_the_probes(template: ChatTemplate, ends: Iterable[str], arguments: Any, count: int) -> list[str] | None:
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
    return pieces if _NAME in prompt and len(pieces) == 1 + count * (1 + 2 * len(arguments)) else None


@dataclass(frozen=True)
class CallForm:
    opening: str  # Before the name of the first tool.
    after_name: Onward
    before_value: str
    quote: (
        str | None
    )  # Around a string, which then has no escapes unless it is Python's. None if it is written as JSON.
    value_end: str
    after_value: Onward

    @classmethod
    def of(cls, template: ChatTemplate, ends: list[str]) -> Self | None:
        """None if the template has no place for tools or for calls. `ends` are the tokens that end an answer."""
        full, bare, two_full, two_bare = (
            _around_the_probes(template, ends, arguments, count) for count in (1, 2) for arguments in (_ARGUMENTS, {})
        )
        if not (full and bare and full[0]):
            return None
        opening, first_key, before_string, _, before_value, next_key, _, end = full
        quote, value_end = before_string.removeprefix(before_value), os.path.commonprefix([next_key, end])  # noqa: RUF071
        cut = len(value_end)
        return cls(
            opening,
            Onward(first_key, bare[1], two_bare[1] if two_bare else None),
            before_value,
            None if quote == '"' or not quote + value_end else quote,
            value_end,
            Onward(next_key[cut:], end[cut:], two_full[len(full) - 1][cut:] if two_full else None),
        )

    @property
    def tag(self) -> str | None:
        """What shows that calls begin, wherever it stands. Without one, they are the whole answer."""
        found = re.match(r"<.+?>|\[[A-Z_]+\]", self.opening)
        return found[0] if found else None

    @property
    def markup(self) -> str:
        parts = self.opening, *self.after_name, self.before_value, self.quote, self.value_end, *self.after_value
        return " ".join(filter(None, parts))
