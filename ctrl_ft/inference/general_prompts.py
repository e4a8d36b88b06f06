"""Everyday requests to a chat model. Most are replayed in training, and the report asks the others."""

import importlib.resources

from ctrl_ft.tokenizers import conversation
from ctrl_ft.tokenizers.conversation import Conversation

_HELD_OUT_EVERY = 8


def _chats(held_out: bool) -> list[Conversation]:
    lines = importlib.resources.files(__package__).joinpath("general_prompts.txt").read_text("utf-8").splitlines()
    chosen = (line for number, line in enumerate(lines) if (number % _HELD_OUT_EVERY == 0) == held_out)
    return [conversation.of(line) for line in chosen]


def for_replay() -> list[Conversation]:
    return _chats(held_out=False)


def held_out() -> list[Conversation]:
    return _chats(held_out=True)
