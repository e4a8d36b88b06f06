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

_HELD_OUT_EVERY, _TOOL_HELD_OUT_EVERY = 8, 5
_PLAIN_FOR_ONE_WITH_A_TOOL = 3


def _lines(file: str, every: int, held_out: bool) -> list[str]:
    lines = importlib.resources.files(__package__).joinpath(file).read_text("utf-8").splitlines()
    return [line for number, line in enumerate(lines) if (number % every == 0) == held_out]


def plain(held_out: bool) -> list[Conversation]:
    return list(map(conversation.of, _lines("general_prompts.txt", _HELD_OUT_EVERY, held_out)))


def _about(
    name: str, description: str, requests: list[str], arguments: dict[str, Any], result: Any
) -> list[Conversation]:
    """Each request, and the first again with its call and the result, to which a model must stop calling and answer.

    Chats that begin alike stand together, so that a window holds their beginning once.
    """
    properties = {key: {"type": "string" if isinstance(value, str) else "integer"} for key, value in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    tool = {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
    first, second = ([{"role": "user", "content": request}] for request in requests)
    call = {"role": "assistant", "tool_calls": [{"id": CALL_ID, "name": name, "arguments": arguments}]}
    returned = {"role": "tool", "tool_call_id": CALL_ID, "name": name, "content": result}
    return [conversation.read(chat, variables={"tools": [tool]}) for chat in (second, first, [*first, call, returned])]


def with_a_tool(layout: Layout, held_out: bool) -> list[Conversation]:
    """There are none if the model's template has no place for tools, their calls or their results."""
    tools = map(json.loads, _lines("general_tools.jsonl", _TOOL_HELD_OUT_EVERY, held_out))
    chats = [chat for tool in tools for chat in _about(**tool)]
    try:
        return chats if layout.calls and layout.prompt(chats[-1]) else []
    except InputError:
        return []


def for_replay(layout: Layout, count: int) -> list[Conversation]:
    """`count` plain ones, and more with a tool: a model that is tuned without those makes up what a tool would say."""
    parts = (plain(held_out=False), count), (with_a_tool(layout, held_out=False), count // _PLAIN_FOR_ONE_WITH_A_TOOL)
    return [chat for chats, some in parts for chat in itertools.islice(itertools.cycle(chats), some)]
