"""Everyday requests to a chat model, some with a tool. Training replays most of them, and the report asks the rest."""

import dataclasses
import importlib.resources
import itertools
import json

from ctrl_ft.tokenizers import conversation
from ctrl_ft.tokenizers.conversation import Conversation

_HELD_OUT_EVERY, _TOOL_HELD_OUT_EVERY = 8, 5
_PLAIN_FOR_ONE_WITH_A_TOOL = 4


def _lines(file: str, every: int, held_out: bool) -> list[str]:
    lines = importlib.resources.files(__package__).joinpath(file).read_text("utf-8").splitlines()
    return [line for number, line in enumerate(lines) if (number % every == 0) == held_out]


def plain(held_out: bool) -> list[Conversation]:
    return list(map(conversation.of, _lines("general_prompts.txt", _HELD_OUT_EVERY, held_out)))


def with_a_tool(held_out: bool) -> list[Conversation]:
    """Those for one tool stand together, so that a window holds its definition once."""
    chats = []
    for tool in map(json.loads, _lines("general_tools.jsonl", _TOOL_HELD_OUT_EVERY, held_out)):
        requests, properties = tool.pop("requests"), {key: {"type": kind} for key, kind in tool["parameters"].items()}
        tool["parameters"] = {"type": "object", "properties": properties, "required": list(properties)}
        offer = {"tools": [{"type": "function", "function": tool}]}
        chats += [dataclasses.replace(conversation.of(request), variables=offer) for request in requests]
    return chats


def for_replay(count: int, calls_tools: bool) -> list[Conversation]:
    """`count` plain ones, and more with a tool: a model that is tuned without those makes up what a tool would say."""
    parts = (plain, count), (with_a_tool, count // _PLAIN_FOR_ONE_WITH_A_TOOL if calls_tools else 0)
    return [chat for chats, some in parts for chat in itertools.islice(itertools.cycle(chats(held_out=False)), some)]
