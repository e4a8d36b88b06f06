"""Completions and chat completions, whole and in chunks, as OpenAI's API describes them."""

import abc
import codecs
import collections
import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ctrl_ft.inference.constraints.tools import Call
from ctrl_ft.inference.requests import Logprob, Request
from ctrl_ft.serving import replies
from ctrl_ft.serving.refusals import FAILURE
from ctrl_ft.serving.worker import Piece
from ctrl_ft.tokenizers.base import Tokenizer

Json = dict[str, Any]


class Token(NamedTuple):
    """One token as the log-probabilities of a response list it."""

    spelling: bytes
    logprob: float | None  # None for the first of a prompt.
    likeliest: list[tuple[bytes, float]]
    offset: int  # In characters, from the start of the prompt.


def _name(spelling: bytes) -> str:
    """Return a token's text, or its bytes as escapes if it is only part of a character."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class _Choice:
    """Tracks what has been sent of one sample, so that each chunk holds only what is new."""

    def __init__(
        self, tokenizer: Tokenizer, request: Request, echoes: bool, prompt_logprobs: Sequence[Logprob] | None
    ) -> None:
        self._tokenizer = tokenizer
        self._request = request
        self._echoes = echoes
        self._prompt_logprobs = prompt_logprobs  # Until they have been sent.
        self._characters_sent = collections.Counter[str]()  # Of each part of the message.
        self._tokens_sent = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._previous: list[int] = []  # The token before the next, on which the next one's bytes can depend.
        self._offset = 0
        if prompt_logprobs is None:
            self._offset = self._end_of_the_prompt()
            if request.prompt:
                self._previous = request.prompt_ids[-1:]

    def _end_of_the_prompt(self) -> int:
        """Return the offset of the first generated token. After token healing, it takes the prompt's last space."""
        length = len(self._request.prompt)
        return length - 1 if self._request.is_healed else length

    def new_text(self, text: str, part: str = "text") -> str:
        """Return the end of `text` that has not been sent yet as this part of the message, and count it as sent."""
        new = text[self._characters_sent[part] :]
        self._characters_sent[part] = len(text)
        return new

    def new_tokens(self, piece: Piece) -> list[Token]:
        """Return the tokens that have not been sent yet, with their log-probabilities, and count them as sent.

        Those of text that is held back wait with it, since a stop string may yet take them. An echo lists every
        position that was sampled, the end token too, since harnesses count back from the last.
        """
        request = self._request
        tokens: list[Token] = []
        if self._prompt_logprobs is not None:
            tokens += map(self._next_token, request.prompt_ids, [None, *self._prompt_logprobs])
            self._offset = self._end_of_the_prompt()
            self._prompt_logprobs = None
        end = len(request.prompt) + len(piece.text)
        count = len(request.sampled_ids) if self._echoes and piece.finish_reason else piece.tokens
        sampled = list(zip(request.sampled_ids, request.logprobs, strict=False))
        for index, logprob in sampled[self._tokens_sent : count]:
            if self._offset >= end and not piece.finish_reason:
                break
            tokens.append(self._next_token(index, logprob))
            self._tokens_sent += 1
        return tokens

    def _next_token(self, index: int, logprob: Logprob | None) -> Token:
        """Describe the token with the id `index` at the current offset, and move past it."""
        value, likeliest = (None, {}) if logprob is None else logprob
        spelling = self._tokenizer.token_bytes(index, self._previous)
        others = [(self._tokenizer.token_bytes(other, self._previous), score) for other, score in likeliest.items()]
        token = Token(spelling, value, others, self._offset)
        self._previous = [index]
        self._offset += len(self._decoder.decode(spelling))
        return token


class Answer(abc.ABC):
    """Builds the response to one HTTP request from its samples, either whole or as a stream of chunks."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]  # The field "object" of a whole response.
    chunk_object: ClassVar[str]
    streams_usage = False  # Whether a stream ends with a chunk that counts the tokens.

    def __init__(
        self,
        model: str,
        tokenizer: Tokenizer,
        requests: Sequence[Request],
        n: int,
        echo: Mapping[Request, Sequence[Logprob]] | None = None,
    ) -> None:
        """`requests` holds `n` samples of each prompt.

        With `echo`, each text starts with its prompt. It maps the requests that need them to their prompts' logprobs.
        """
        self.requests = requests
        self._n = n
        self._echoes = echo is not None
        prompt_logprobs = echo or {}
        self._choices = {
            request: _Choice(tokenizer, request, self._echoes, prompt_logprobs.get(request)) for request in requests
        }
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    @abc.abstractmethod
    def _content(self, piece: Piece, is_chunk: bool) -> Json:
        """Return the fields of a choice that hold its unsent text."""

    @abc.abstractmethod
    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        """Return the field "logprobs" of a choice."""

    def _choice(self, piece: Piece, is_chunk: bool) -> Json:
        request = piece.request
        sent = self._choices[request]
        return {
            "index": self.requests.index(request),
            "logprobs": None if request.top_logprobs is None else self._logprobs(sent.new_tokens(piece)),
            "finish_reason": piece.finish_reason,
        } | self._content(piece, is_chunk)

    def _usage(self) -> Json:
        prompt = sum(len(request.prompt_ids) for request in self.requests) // self._n
        generated = sum(len(request.token_ids) for request in self.requests)
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    def whole(self) -> Json:
        """Return the unstreamed response, once every sample has finished."""
        choices = [self._choice(Piece.of(request), is_chunk=False) for request in self.requests]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _chunk(self, *choices: Json) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": choices}

    def first_chunks(self) -> Iterator[Json]:
        """Yield the chunks that open a stream, before anything is generated."""
        return iter(())

    def chunks(self, piece: Piece) -> Iterator[Json]:
        """Yield the chunks that send what is new in a sample."""
        yield self._chunk(self._choice(piece, is_chunk=True))

    def failure_chunk(self) -> Json:
        """Return the chunk that ends a stream when the server has failed."""
        return FAILURE.body

    def as_event(self, chunk: Json) -> str:
        """Write a chunk as a server-sent event."""
        if self.streams_usage:
            chunk = {"usage": None} | chunk
        return f"data: {json.dumps(chunk)}\n\n"

    def stream_ending(self) -> str:
        """Return the events that close a stream, once every sample has finished."""
        usage = self.as_event(self._chunk() | {"usage": self._usage()}) if self.streams_usage else ""
        return f"{usage}data: [DONE]\n\n"


class TextAnswer(Answer):
    """The response of /v1/completions."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def _content(self, piece: Piece, is_chunk: bool) -> Json:
        text = piece.request.prompt + piece.text if self._echoes else piece.text
        return {"text": self._choices[piece.request].new_text(text)}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        def likeliest(token: Token) -> Json | None:
            if token.logprob is None:
                return None
            pairs = [*token.likeliest, (token.spelling, token.logprob)]
            return {_name(spelling): value for spelling, value in pairs}

        return {
            "tokens": [_name(token.spelling) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(likeliest, tokens)),
            "text_offset": [token.offset for token in tokens],
        }


def _tool_call(call: Call, index: int | None) -> Json:
    """Return a tool call in OpenAI's form, with a new id. Only a streamed call has an `index`."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    call_id = secrets.token_hex(5)[:9]  # Mistral's templates refuse an id that is not nine letters or digits.
    entry: Json = {"id": call_id, "type": "function", "function": function}
    if index is not None:
        entry["index"] = index
    return entry


class ChatAnswer(Answer):
    """The response of /v1/chat/completions."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    continues = False  # Whether it goes on from the final message.

    def _reply(self, piece: Piece) -> replies.Reply:
        if self.continues:
            return replies.Reply("", piece.text, [])
        request = piece.request
        # A schema or a regex leaves no room to think, even if the prompt has opened a thought.
        prompt = "" if request.settings.json_schema or request.settings.regex else request.prompt
        tools = request.constraint.tools if request.constraint else None
        return replies.parse(prompt, piece.text, piece.finish_reason, tools)

    def _content(self, piece: Piece, is_chunk: bool) -> Json:
        reply = self._reply(piece)
        sent = self._choices[piece.request]
        message: Json = {"content": sent.new_text(reply.content)}
        thought = sent.new_text(reply.thought, "thought")
        if thought:
            message["reasoning_content"] = thought
        finish_reason = piece.finish_reason
        if reply.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [_tool_call(call, at if is_chunk else None) for at, call in enumerate(reply.calls)]
            finish_reason = "tool_calls"
        if is_chunk:
            return {"delta": message, "finish_reason": finish_reason}
        return {"message": {"role": "assistant", **message, "refusal": None}, "finish_reason": finish_reason}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        def entry(spelling: bytes, logprob: float | None) -> Json:
            return {"token": _name(spelling), "logprob": logprob, "bytes": list(spelling)}

        content = [
            entry(token.spelling, token.logprob) | {"top_logprobs": [entry(*pair) for pair in token.likeliest]}
            for token in tokens
        ]
        return {"content": content, "refusal": None}

    def _bare_chunk(self, request: Request, delta: Json, finish_reason: str | None = None) -> Json:
        index = self.requests.index(request)
        return self._chunk({"index": index, "delta": delta, "logprobs": None, "finish_reason": finish_reason})

    def first_chunks(self) -> Iterator[Json]:
        return (self._bare_chunk(request, {"role": "assistant", "content": ""}) for request in self.requests)

    def chunks(self, piece: Piece) -> Iterator[Json]:
        choice = self._choice(piece, is_chunk=True)
        yield self._chunk(choice | {"finish_reason": None})
        if piece.finish_reason:
            yield self._bare_chunk(piece.request, {}, choice["finish_reason"])
