"""A chat model's text, parted into its thought, its answer and its calls of tools."""

from typing import NamedTuple

from ctrl_ft.inference.constraints.tools import Call, Tools
from ctrl_ft.tokenizers.template import THOUGHTS


class Reply(NamedTuple):
    thought: str
    content: str
    calls: list[Call]


def open_thought(prompt: str) -> str:
    """The mark with which the prompt has begun a thought, if it has."""
    return next((opening for opening, _ in THOUGHTS if prompt.rstrip().endswith(opening)), "")


def _before_the_start_of(mark: str, text: str) -> str:
    return text[: len(text) - max(length for length in range(len(mark)) if text.endswith(mark[:length]))]


def parted(prompt: str, text: str, finish_reason: str | None, tools: Tools | None) -> Reply:
    """Of an unfinished text, each part holds only what is certain to stay in it. Calls come when it has ended."""
    calls = tools.read(text) if tools and finish_reason == "stop" else []
    if tools and (start := tools.start(text)) is not None:
        text = text[:start].rstrip()
    elif tools and not finish_reason:
        text = _before_the_start_of(tools.form.tag or tools.form.opening, text).rstrip()
    begun = (open_thought(prompt) + text).lstrip()
    for opening, closing in THOUGHTS:
        if begun.startswith(opening):
            thought, is_closed, content = begun.removeprefix(opening).partition(closing)
            thought = thought if is_closed or finish_reason else _before_the_start_of(closing, thought)
            return Reply(thought.strip(), content.lstrip(), calls)
        if opening.startswith(begun) and not finish_reason:
            return Reply("", "", [])
    return Reply("", text.lstrip(" "), calls)  # The space after "Assistant:" is the template's.
