"""Everyday requests to a chat model, some with a tool. Training replays most of them, and the report asks the rest."""

import importlib.resources
import itertools
import json
from typing import Any

from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers import conversation
from ctrl_ft.tokenizers.calls import CALL_ID
from ctrl_ft.tokenizers.conversation import Conversation
from ctrl_ft.tokenizers.layout import Layout

_HELD_OUT_EVERY = 8  # One plain prompt in so many is kept for the report.
_TOOL_HELD_OUT_EVERY = 5  # The same for tools.
_PLAIN_PER_TOOL_CHAT = 3  # In replay.


def _lines(file: str, every: int, held_out: bool) -> list[str]:
    """Return the held-out lines of a packaged file, which are one in `every`, or else all its other lines."""
    lines = importlib.resources.files(__package__).joinpath(file).read_text("utf-8").splitlines()
    return [line for number, line in enumerate(lines) if (number % every == 0) == held_out]


def _cycled(chats: list[Conversation], count: int) -> list[Conversation]:
    return list(itertools.islice(itertools.cycle(chats), count))


def plain(held_out: bool) -> list[Conversation]:
    """Return the general prompts that offer no tool: those held out for the report, or else those for replay."""
    return [conversation.of(line) for line in _lines("general_prompts.txt", _HELD_OUT_EVERY, held_out)]


def _chats_about_a_tool(
    name: str, description: str, requests: list[str], arguments: dict[str, Any], result: Any
) -> list[Conversation]:
    """Build three chats that offer one tool: its two requests, and the first again with its call and the result.

    In the last, a model must stop calling and answer. Chats that begin alike stand together, so that a window holds
    their beginning once.
    """
    properties = {key: {"type": "string" if isinstance(value, str) else "integer"} for key, value in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    tool = {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
    first, second = ({"role": "user", "content": request} for request in requests)
    call = {"role": "assistant", "tool_calls": [{"id": CALL_ID, "name": name, "arguments": arguments}]}
    returned = {"role": "tool", "tool_call_id": CALL_ID, "name": name, "content": result}
    chats: list[list[Any]] = [[second], [first], [first, call, returned]]
    return [conversation.read(chat, variables={"tools": [tool]}) for chat in chats]


def with_a_tool(layout: Layout, held_out: bool) -> list[Conversation]:
    """Return the general chats that offer a tool: those held out for the report, or else those for replay.

    There are none if the model's template has no place for tools, their calls or their results.
    """
    chats = []
    for line in _lines("general_tools.jsonl", _TOOL_HELD_OUT_EVERY, held_out):
        chats += _chats_about_a_tool(**json.loads(line))
    try:
        if not layout.calls:
            return []
        layout.prompt(chats[-1])  # This one has a call and a result, at which a template may raise.
    except InputError:
        return []
    return chats


def for_replay(layout: Layout, count: int) -> list[Conversation]:
    """Return `count` plain prompts to replay, and a third as many that offer a tool, repeating them as needed.

    A model that is tuned without the latter makes up what a tool would say.
    """
    plain_chats = _cycled(plain(held_out=False), count)
    tool_chats = _cycled(with_a_tool(layout, held_out=False), count // _PLAIN_PER_TOOL_CHAT)
    return plain_chats + tool_chats
