"""The response of /v1/responses, whole and as events. Both are rendered from the chunks of a chat completion."""

import itertools
import json
import secrets
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ctrl_ft.inference.requests import Request
from ctrl_ft.serving.answers import ChatAnswer, Json
from ctrl_ft.serving.refusals import FAILURE
from ctrl_ft.serving.worker import Piece
from ctrl_ft.tokenizers.base import Tokenizer

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}  # By a chat's finish_reason.


class _TextKind(NamedTuple):
    """A kind of output item that holds a text, and the fields that its item, its part and its events always have."""

    id_prefix: str
    item: Json
    part: Json
    event: Json


_THOUGHT = _TextKind("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {})
_MESSAGE = _TextKind(
    "msg",
    {"type": "message", "role": "assistant"},
    {"type": "output_text", "annotations": [], "logprobs": []},
    {"logprobs": []},
)


class ResponseAnswer(ChatAnswer):
    """The response of /v1/responses. Its output is a thought, a message and function calls, each only if it has one."""

    id_prefix = "resp"

    def __init__(self, model: str, tokenizer: Tokenizer, requests: Sequence[Request], echoed: Json) -> None:
        """`requests` holds one sample. `echoed` are the fields of the request that the response repeats."""
        super().__init__(model, tokenizer, requests, n=1)
        self._tokenizer = tokenizer
        self._echoed = echoed
        self._sequence_numbers = itertools.count()
        self._output: list[Json] = []  # The items that are done.
        self._open: _TextKind | None = None  # The kind of the item whose text is being sent.
        self._open_id = ""
        self._open_text = ""
        self._thought = ""

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}

    def _response(self, status: str) -> Json:
        return self._echoed | {
            "id": self._head["id"],
            "object": "response",
            "created_at": self._head["created"],
            "model": self._head["model"],
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": list(self._output),
            "previous_response_id": None,
            "store": False,
            "usage": None,
        }

    def _token_counts(self) -> Json:
        """Return the field "usage". The tokens of the thought are counted by encoding its text again."""
        usage = self._usage()
        thought_tokens = len(self._tokenizer.encode(self._thought, continues=True))
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": min(thought_tokens, usage["completion_tokens"])},
            "total_tokens": usage["total_tokens"],
        }

    def _place(self) -> Json:
        """Return the fields by which an event names the open text."""
        return {"item_id": self._open_id, "output_index": len(self._output), "content_index": 0}

    def _item_done(self, item: Json) -> Json:
        event = self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)
        return event

    def _open_a_text(self, kind: _TextKind) -> Iterator[Json]:
        """Yield the events that begin an item of this kind, unless one is open, after those that end any other."""
        if self._open is kind:
            return
        yield from self._close_the_text("completed")
        self._open = kind
        self._open_id = f"{kind.id_prefix}_{secrets.token_hex(12)}"
        self._open_text = ""
        item = kind.item | {"id": self._open_id, "status": "in_progress", "content": []}
        yield self._event("output_item.added", output_index=len(self._output), item=item)
        yield self._event("content_part.added", **self._place(), part=kind.part | {"text": ""})

    def _add_text(self, kind: _TextKind, delta: str) -> Iterator[Json]:
        if not delta:
            return
        yield from self._open_a_text(kind)
        self._open_text += delta
        yield self._event(f"{kind.part['type']}.delta", **self._place(), **kind.event, delta=delta)

    def _close_the_text(self, status: str) -> Iterator[Json]:
        kind = self._open
        if kind is None:
            return
        part = kind.part | {"text": self._open_text}
        yield self._event(f"{part['type']}.done", **self._place(), **kind.event, text=self._open_text)
        yield self._event("content_part.done", **self._place(), part=part)
        yield self._item_done(kind.item | {"id": self._open_id, "status": status, "content": [part]})
        self._open = None

    def _add_call(self, call: Json) -> Iterator[Json]:
        """Yield the events of one of a chat's `tool_calls`, whose arguments come in one delta."""
        name = call["function"]["name"]
        arguments = call["function"]["arguments"]
        item = {"type": "function_call", "id": f"fc_{secrets.token_hex(12)}", "call_id": call["id"], "name": name}
        place = {"item_id": item["id"], "output_index": len(self._output)}
        begun = item | {"arguments": "", "status": "in_progress"}
        yield self._event("output_item.added", output_index=len(self._output), item=begun)
        yield self._event("function_call_arguments.delta", **place, delta=arguments)
        yield self._event("function_call_arguments.done", **place, name=name, arguments=arguments)
        yield self._item_done(item | {"arguments": arguments, "status": "completed"})

    def _finish(self, finish_reason: str, calls: list[Json]) -> Iterator[Json]:
        """Yield the last events, of which the very last holds the whole response."""
        reason = _INCOMPLETE.get(finish_reason)
        status = "incomplete" if reason else "completed"
        if finish_reason == "stop":  # Clients expect a message, even an empty one.
            yield from self._open_a_text(_MESSAGE)
        yield from self._close_the_text(status)
        for call in calls:
            yield from self._add_call(call)
        response = self._response(status) | {"usage": self._token_counts()}
        if reason:
            response["incomplete_details"] = {"reason": reason}
        yield self._event(status, response=response)

    def first_chunks(self) -> Iterator[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def chunks(self, piece: Piece) -> Iterator[Json]:
        choice = self._choice(piece, is_chunk=True)
        delta = choice["delta"]
        thought = delta.get("reasoning_content", "")
        self._thought += thought
        yield from self._add_text(_THOUGHT, thought)
        yield from self._add_text(_MESSAGE, delta["content"])
        if choice["finish_reason"]:
            yield from self._finish(choice["finish_reason"], delta.get("tool_calls", []))

    def whole(self) -> Json:
        *_, last = self.chunks(Piece.of(self.requests[0]))
        response: Json = last["response"]
        return response

    def failure_chunk(self) -> Json:
        error = {"code": "server_error", "message": str(FAILURE)}
        return self._event("failed", response=self._response("failed") | {"error": error})

    def as_event(self, chunk: Json) -> str:
        return f"event: {chunk['type']}\ndata: {json.dumps(chunk)}\n\n"

    def stream_ending(self) -> str:
        return ""
