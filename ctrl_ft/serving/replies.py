"""A chat model's text, split into its thought, its answer and its calls of tools."""

from typing import NamedTuple

from ctrl_ft.inference.constraints.tools import Call, Tools
from ctrl_ft.tokenizers.template import THOUGHTS


class Reply(NamedTuple):
    """The parts of an assistant's message."""

    thought: str
    content: str
    calls: list[Call]


def open_thought(prompt: str) -> str:
    """Return the mark that opens a thought, such as <think>, if the prompt ends with one, or else an empty string."""
    return next((opening for opening, _ in THOUGHTS if prompt.rstrip().endswith(opening)), "")


def _without_a_partial(mark: str, text: str) -> str:
    """Remove the longest ending of `text` that could still grow into `mark`."""
    held_back = max(length for length in range(len(mark)) if text.endswith(mark[:length]))
    return text[: len(text) - held_back]


def _before_the_calls(text: str, is_finished: bool, tools: Tools) -> str:
    """Cut a text where its tool calls begin, or, if it is unfinished, where they may be about to."""
    start = tools.start(text)
    if start is not None:
        return text[:start].rstrip()
    if is_finished:
        return text
    return _without_a_partial(tools.form.tag or tools.form.opening, text).rstrip()


def parse(prompt: str, text: str, finish_reason: str | None, tools: Tools | None) -> Reply:
    """Split a chat model's generated text into its thought, its answer and its tool calls.

    If the text is unfinished, each part holds only what is certain to stay in it. Calls come when it has ended.
    """
    is_finished = bool(finish_reason)
    calls = []
    if tools:
        if finish_reason == "stop":
            calls = tools.read(text)
        text = _before_the_calls(text, is_finished, tools)

    marked = (open_thought(prompt) + text).lstrip()
    for opening, closing in THOUGHTS:
        if marked.startswith(opening):
            thought, is_closed, content = marked.removeprefix(opening).partition(closing)
            if not is_closed and not is_finished:
                thought = _without_a_partial(closing, thought)
            return Reply(thought.strip(), content.lstrip(), calls)
        if opening.startswith(marked) and not is_finished:  # It may yet open a thought.
            return Reply("", "", [])
    return Reply("", text.lstrip(" "), calls)  # The space after "Assistant:" is the template's.
