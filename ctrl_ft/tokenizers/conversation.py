"""Read conversations as people store them (OpenAI's form, ShareGPT's and their kin) into the form of chat templates."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ctrl_ft.storage import json_text

Message = dict[str, Any]
# Other names for the roles that templates know.
_ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(["gpt", "chatgpt", "bot", "model", "function_call"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response"], "tool"),
}
_THOUGHTS = "reasoning_content", "reasoning", "thinking"  # The keys under which a message holds its thought.
_WEIGHTS = "weight", "train", "loss_weight"  # A zero or false under one of these keeps a message out of the loss.


@dataclass(frozen=True, eq=False)
class Conversation:
    """A list of chat messages, with which of them are trained on and the variables for the chat template."""

    messages: list[Message]
    learned: tuple[int, ...] = ()  # The indices of the messages that count in the loss.
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template, such as `tools`.
    continues: bool = False  # Whether a reply goes on from the last message, and does not follow it.

    @property
    def text(self) -> str:
        """The thoughts, contents and tool calls of all messages, joined by line breaks, without roles or markup."""
        parts = []
        for message in self.messages:
            for key in ("reasoning_content", "content", "tool_calls"):
                part = message.get(key)
                if part:
                    parts.append(part if isinstance(part, str) else json_text.dumps(part))
        return "\n".join(parts)

    def exchange(self) -> tuple[str, str]:
        """The text of the messages that are left out of the loss, and the text of those that count in it."""
        read = [message for index, message in enumerate(self.messages) if index not in self.learned]
        learned = [self.messages[index] for index in self.learned]
        return Conversation(read).text, Conversation(learned).text

    def mapped(self, function: Callable[[str], str]) -> Self:
        """A copy in which `function` has been applied to each string of the messages and the variables."""
        messages, variables = json_text.map_strings(function, [self.messages, self.variables])
        return dataclasses.replace(self, messages=messages, variables=variables)


def of(message: str, answer: str | None = None) -> Conversation:
    """A conversation of one user message and, if it is given, the answer to train on."""
    question = {"role": "user", "content": message}
    if answer is None:
        return Conversation([question])
    return Conversation([question, {"role": "assistant", "content": answer}], learned=(1,))


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    is_sharegpt = "from" in value and "value" in value
    is_openai = "role" in value and ("content" in value or "tool_calls" in value)
    return is_sharegpt or is_openai


def is_conversation(value: Any) -> bool:
    """Whether a value is a list of chat messages, judging by its first two items."""
    return isinstance(value, list) and any(_is_message(turn) for turn in value[:2])


def parsed(value: Any, what: str) -> Any:
    """Decode a string as JSON, and return any other value as it is. A blank string gives None.

    Raises ValueError for invalid JSON, with `what` as the name of the value.
    """
    if not isinstance(value, str):
        return value
    try:
        return json_text.DECODER.decode(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise ValueError(f"has {what} that is not valid JSON. Fix it") from None


def _first(fields: Mapping[str, Any], *keys: str) -> Any:
    """The value of the first of `keys` that is present and not null. Parquet gives every message every key."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _is_list_of_parts(value: Any) -> bool:
    if not isinstance(value, list):
        return False
    return all(isinstance(part, Mapping) and part.keys() & {"type", "text"} for part in value)


def _content(value: Any) -> tuple[str, str]:
    """Split a message's content into its text and its thought. Content that is other data becomes JSON text."""
    if value is None:
        return "", ""
    if isinstance(value, str):
        return value, ""
    if not _is_list_of_parts(value):
        return json_text.dumps(value), ""
    content = ""
    thought = ""
    for part in value:
        kind = part.get("type") or "text"
        text = _first(part, "text", "value", "content", *_THOUGHTS)
        if kind not in ("text", "input_text", "output_text", *_THOUGHTS) or not isinstance(text, str):
            raise ValueError(f"has a part of the type {kind!r:.40}, which is not text. Remove it")
        if kind in _THOUGHTS:
            thought += text
        else:
            content += text
    return content, thought


def _arguments(stored: Any, keeps_broken_calls: bool) -> Any:
    """A call's arguments, parsed if they are JSON text. With `keeps_broken_calls`, what is no object stays text."""
    if not keeps_broken_calls:
        return parsed(stored, "a tool call") or {}
    try:
        arguments = parsed(stored, "a tool call") or {}
    except ValueError:
        return stored
    return arguments if isinstance(arguments, Mapping | str) else json_text.dumps(arguments)


def _call(stored: Any, keeps_broken_calls: bool) -> Message:
    """One tool call as templates take it: with its arguments as an object, where OpenAI's form has JSON text."""
    function = None
    if isinstance(stored, Mapping):
        function = stored.get("function") or stored
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError('has a tool call without a name. Write {"name": "...", "arguments": {...}}')
    arguments = _arguments(_first(function, "arguments", "parameters"), keeps_broken_calls)
    identity = {"id": stored["id"]} if stored.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _calls(value: Any, keeps_broken_calls: bool) -> list[Message]:
    """The tool calls in a value, which is one call or a list of them, perhaps as JSON text."""
    value = parsed(value, "a tool call")
    stored = value if isinstance(value, list) else [value]
    return [_call(call, keeps_broken_calls) for call in stored]


def _message(fields: Any, keeps_broken_calls: bool) -> Message:
    """One stored turn as a message that templates take."""
    role = _first(fields, "role", "from") if isinstance(fields, Mapping) else None
    if not isinstance(role, str):
        raise ValueError('has a turn without a role. Write {"role": "user", "content": "..."}')
    role = role.lower()
    value = _first(fields, "content", "value")
    calls = _first(fields, "tool_calls", "function_call")
    if role == "function_call":  # ShareGPT's form, in which the call is the turn's value.
        calls = value
        value = None
    content, thought_in_content = _content(value)
    own_thought, _ = _content(_first(fields, *_THOUGHTS))
    thought = own_thought or thought_in_content
    optional = {
        "reasoning_content": thought,
        "thinking": thought,
        "tool_calls": _calls(calls, keeps_broken_calls) if calls else None,
        "name": fields.get("name"),
        "tool_call_id": fields.get("tool_call_id"),
    }
    message = {"role": _ROLES.get(role, role), "content": content}
    return message | {key: item for key, item in optional.items() if item}


def _is_learned(fields: Mapping[str, Any], message: Message) -> bool:
    """Whether a message counts in the loss: it is an answer that is not empty, and its stored weight is not zero."""
    if message["role"] != "assistant":
        return False
    if not message["content"].strip() and "tool_calls" not in message:
        return False
    return not any(str(fields.get(key)).lower() in ("0", "0.0", "false") for key in _WEIGHTS)


def read(
    messages: Sequence[Any],
    prompt: Sequence[Any] = (),
    system: str = "",
    variables: Mapping[str, Any] | None = None,
    keeps_broken_calls: bool = False,
) -> Conversation:
    """Build a `Conversation` from stored turns in any known form. Raises ValueError with what is wrong.

    The turns of `prompt` come first, and are never trained on. `system` is the system message of a conversation
    that has none of its own. With `keeps_broken_calls`, arguments that are cut off are kept as text, and not refused.
    """
    before = [_message(turn, keeps_broken_calls) for turn in prompt]
    after = [_message(turn, keeps_broken_calls) for turn in messages]
    if system.strip() and not any(message["role"] == "system" for message in before + after):
        before.insert(0, {"role": "system", "content": system})
    turns = enumerate(zip(messages, after, strict=True), start=len(before))
    learned = tuple(index for index, (fields, message) in turns if _is_learned(fields, message))
    return Conversation(before + after, learned, variables or {})
