"""The body of /v1/responses, which is translated into that of a chat completion."""

from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from ctrl_ft.inference.requests import Request
from ctrl_ft.serving.refusals import Refusal
from ctrl_ft.serving.schemas import ChatCompletion, Effort, Generation, Length
from ctrl_ft.serving.tools import MAX_TOOLS, Function
from ctrl_ft.tokenizers.conversation import Message
from ctrl_ft.weights.pretrained import Pretrained

_NEEDS_STATE = ("previous_response_id", "conversation", "prompt", "background")
_SEND_THE_HISTORY = "Send the whole conversation in input, with the output items of the earlier responses."
# The field of this body that each field of a chat completion comes from.
_ORIGINS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text", "json_schema": "text"}
_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "tools",
    "top_p",
}


class _FunctionTool(Function):
    type: Literal["function"]

    def for_a_chat(self) -> dict[str, Any]:
        return {"type": "function", "function": self.model_dump(exclude={"type"})}

    @model_validator(mode="before")
    @classmethod
    def _is_a_function(cls, tool: Any) -> Any:
        if isinstance(tool, dict) and tool.get("type") != "function":
            raise ValueError(f"this server runs no tool of the type {tool.get('type')!r:.60}. Offer only functions")
        return tool


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "answer"
    body: dict[str, Any] = Field(default_factory=dict, alias="schema")


class _Text(BaseModel):
    format: _Format | None = None


class _Reasoning(BaseModel):
    effort: Effort | None = None


def _required(item: dict[str, Any], key: str) -> Any:
    """Return a field of an input item, or refuse the item if it lacks that field."""
    if item.get(key) is None:
        raise Refusal(f"An input item of the type {item.get('type') or 'message'} has no {key}. Add it.", "input")
    return item[key]


def _thought(item: dict[str, Any]) -> str:
    """Return the text of a reasoning item, or else its summary."""
    parts = item.get("content") or item.get("summary")
    if not isinstance(parts, list):
        return ""
    return "\n\n".join(str(part.get("text") or "") for part in parts if isinstance(part, dict))


def _message(item: dict[str, Any]) -> Message:
    """Translate one input item into a chat message."""
    kind = item.get("type") or "message"
    if kind == "message":
        return {"role": _required(item, "role"), "content": _required(item, "content")}
    if kind == "reasoning":
        return {"role": "assistant", "reasoning_content": _thought(item)}
    if kind == "function_call":
        function = {"name": _required(item, "name"), "arguments": item.get("arguments")}
        return {"role": "assistant", "tool_calls": [{"id": _required(item, "call_id"), "function": function}]}
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": _required(item, "call_id"), "content": _required(item, "output")}
    if kind == "item_reference":
        raise Refusal(f"This server keeps no state, so it has no item to refer to. {_SEND_THE_HISTORY}", "input")
    raise Refusal(f"An input item has the type {kind!r:.60}. Send only messages, function calls and outputs.", "input")


def _messages(items: list[dict[str, Any]]) -> list[Message]:
    """Translate input items into chat messages. The thought, text and calls of one turn become one message."""
    messages: list[Message] = []
    for message in map(_message, items):
        is_same_turn = bool(messages) and messages[-1]["role"] == message["role"] == "assistant"
        if not is_same_turn:
            messages.append(message)
        elif "tool_calls" in message:
            messages[-1].setdefault("tool_calls", []).extend(message["tool_calls"])
        elif messages[-1].keys() & message.keys() == {"role"}:
            messages[-1] |= message
        else:
            messages.append(message)
    return [message for message in messages if message.keys() & {"content", "tool_calls"}]


class ResponseRequest(Generation):
    """The body of /v1/responses. It also takes the sampling fields of the other routes."""

    input: str | list[dict[str, Any]] = Field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: Length | None = None
    tools: list[_FunctionTool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | _FunctionTool = "auto"
    parallel_tool_calls: bool = True
    text: _Text = Field(default_factory=_Text)
    reasoning: _Reasoning = Field(default_factory=_Reasoning)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    # Clients send these by habit. Any value that would change the answer is refused.
    n: Literal[1] = 1
    background: Literal[False] | None = None
    include: list[str] = Field(default_factory=list)
    top_logprobs: Literal[0] | None = None
    truncation: Literal["disabled"] | None = None
    store: bool | None = None  # It is true by default at OpenAI, and nothing is stored either way.
    metadata: dict[str, str] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_state(cls, body: Any) -> Any:
        """Refuse the fields that refer to something stored on the server."""
        for name in _NEEDS_STATE:
            if isinstance(body, dict) and body.get(name):
                raise Refusal(f"This server keeps no state, so it cannot take {name}. {_SEND_THE_HISTORY}", name)
        return body

    def _chat_messages(self) -> list[Message]:
        messages = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else _messages(self.input)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        if not messages:
            raise Refusal("The input has no message. Send a text, or a list of messages.", "input")
        return messages

    def _as_a_chat(self) -> ChatCompletion:
        """Return the chat completion that asks for the same answer."""
        fields = self.model_dump(include=set(Generation.model_fields), exclude_none=True, by_alias=True)
        fields |= {
            "messages": self._chat_messages(),
            "max_completion_tokens": self.max_output_tokens,
            "tools": [tool.for_a_chat() for tool in self.tools],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.for_a_chat(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        if self.text.format:
            fields["response_format"] = {
                "type": self.text.format.type,
                "json_schema": {"schema": self.text.format.body},
            }
        return ChatCompletion.model_validate(fields)

    def requests(self, model: Pretrained) -> list[Request]:
        if "message.output_text.logprobs" in self.include:
            raise Refusal("This route gives no log-probabilities. Ask /v1/chat/completions for them.", "include")
        try:
            return self._as_a_chat().requests(model)
        except Refusal as refusal:
            refusal.param = _ORIGINS.get(refusal.param or "", refusal.param)
            raise

    def echoed(self) -> dict[str, Any]:
        """Return the fields of the request that its response repeats."""
        fields = self.model_dump(include=_ECHOED)
        text_format = self.text.format or _Format()
        shown = None if text_format.type == "json_schema" else {"type"}
        fields["text"] = {"format": text_format.model_dump(include=shown, by_alias=True)}
        if isinstance(self.tool_choice, str):
            return fields | {"tool_choice": self.tool_choice}
        return fields | {"tool_choice": {"type": "function", "name": self.tool_choice.name}}
