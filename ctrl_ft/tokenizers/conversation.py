"""Conversations as people store them (OpenAI's form, ShareGPT's and their kin), in the form that templates take."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ctrl_ft.storage import json_text

Message = dict[str, Any]
_ROLES = {"human": "user", "developer": "system"}
_ROLES |= dict.fromkeys(["gpt", "chatgpt", "bot", "model", "function_call"], "assistant")
_ROLES |= dict.fromkeys(["observation", "function", "function_response"], "tool")
_THOUGHTS = "reasoning_content", "reasoning", "thinking"
_WEIGHTS = "weight", "train", "loss_weight"


@dataclass(frozen=True, eq=False)
class Conversation:
    messages: list[Message]
    learned: tuple[int, ...] = ()  # The places of the messages that count in the loss.
    variables: Mapping[str, Any] = field(default_factory=dict)  # For the template, such as `tools`.
    continues: bool = False  # Whether a reply goes on from the last message, and does not follow it.

    @property
    def text(self) -> str:
        """All that is said in it, without any layout."""
        said = (message.get(key) for message in self.messages for key in ("reasoning_content", "content", "tool_calls"))
        return "\n".join(part if isinstance(part, str) else json_text.dumps(part) for part in said if part)

    def exchange(self) -> tuple[str, str]:
        """All that is said in the messages that are only read, and all that is said in those that are learned."""
        read = [message for place, message in enumerate(self.messages) if place not in self.learned]
        learned = [self.messages[place] for place in self.learned]
        return Conversation(read).text, Conversation(learned).text

    def mapped(self, function: Callable[[str], str]) -> Self:
        """With `function` applied to each of its strings."""
        messages, variables = json_text.map_strings(function, [self.messages, self.variables])
        return dataclasses.replace(self, messages=messages, variables=variables)


def of(message: str, answer: str | None = None) -> Conversation:
    """A user's message, and the answer that is to be learned."""
    asked = [{"role": "user", "content": message}]
    return (
        Conversation(asked)
        if answer is None
        else Conversation([*asked, {"role": "assistant", "content": answer}], (1,))
    )


def is_conversation(value: Any) -> bool:
    keys = (turn.keys() for turn in value[:2] if isinstance(turn, Mapping)) if isinstance(value, list) else ()
    return any({"from", "value"} <= names or ("role" in names and names & {"content", "tool_calls"}) for names in keys)


def parsed(value: Any, what: str) -> Any:
    """A value that may have been stored as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json_text.DECODER.decode(value) if value.strip() else None
    except (ValueError, RecursionError):
        raise ValueError(f"has {what} that is not valid JSON. Fix it") from None


def _first(fields: Mapping[str, Any], *keys: str) -> Any:
    """Parquet gives every message every key, so a null is the same as none."""
    return next((fields[key] for key in keys if fields.get(key) is not None), None)


def _content(value: Any) -> tuple[str, str]:
    """What a message says, and the thought among its parts."""
    if value is None or isinstance(value, str):
        return value or "", ""
    if not isinstance(value, list) or not all(isinstance(p, Mapping) and p.keys() & {"type", "text"} for p in value):
        return json_text.dumps(value), ""
    said, thought = "", ""
    for part in value:
        kind, text = part.get("type") or "text", _first(part, "text", "value", "content", *_THOUGHTS)
        if kind not in ("text", "input_text", "output_text", *_THOUGHTS) or not isinstance(text, str):
            raise ValueError(f"has a part of the type {kind!r:.40}, which is not text. Remove it")
        said, thought = (said, thought + text) if kind in _THOUGHTS else (said + text, thought)
    return said, thought


def _calls(value: Any) -> list[Message]:
    """Templates take a call's arguments as an object, and OpenAI's form has them as JSON text."""
    value, calls = parsed(value, "a tool call"), []
    for call in value if isinstance(value, list) else [value]:
        function = (call.get("function") or call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise ValueError('has a tool call without a name. Write {"name": "...", "arguments": {...}}')
        arguments = parsed(_first(function, "arguments", "parameters"), "a tool call") or {}
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _message(fields: Any) -> Message:
    role = _first(fields, "role", "from") if isinstance(fields, Mapping) else None
    if not isinstance(role, str):
        raise ValueError('has a turn without a role. Write {"role": "user", "content": "..."}')
    value, calls = _first(fields, "content", "value"), _first(fields, "tool_calls", "function_call")
    if role.lower() == "function_call":
        value, calls = None, value
    content, thought = _content(value)
    thought = _content(_first(fields, *_THOUGHTS))[0] or thought
    optional = {"reasoning_content": thought, "thinking": thought, "tool_calls": calls and _calls(calls)}
    optional |= {key: fields.get(key) for key in ("name", "tool_call_id")}
    message = {"role": _ROLES.get(role.lower(), role.lower()), "content": content}
    return message | {key: item for key, item in optional.items() if item}


def _is_learned(fields: Mapping[str, Any], message: Message) -> bool:
    is_answer = message["role"] == "assistant" and (message["content"].strip() or "tool_calls" in message)
    return bool(is_answer) and not any(str(fields.get(key)).lower() in ("0", "0.0", "false") for key in _WEIGHTS)


def read(
    messages: Sequence[Any], prompt: Sequence[Any] = (), system: str = "", variables: Mapping[str, Any] | None = None
) -> Conversation:
    """The messages of `prompt` come first, and are never learned. Raises ValueError with what is wrong.

    `system` is the system message of a conversation that has none of its own.
    """
    before, after = list(map(_message, prompt)), list(map(_message, messages))
    if system.strip() and not any(message["role"] == "system" for message in before + after):
        before.insert(0, {"role": "system", "content": system})
    learned = (len(before) + at for at, pair in enumerate(zip(messages, after, strict=True)) if _is_learned(*pair))
    return Conversation(before + after, tuple(learned), variables or {})
