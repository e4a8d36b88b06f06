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
from ctrl_ft.serving.worker import Piece
from ctrl_ft.tokenizers.base import Tokenizer

Json = dict[str, Any]


class Token(NamedTuple):
    spelling: bytes
    logprob: float | None  # None for the first of a prompt.
    likeliest: list[tuple[bytes, float]]
    offset: int  # In characters, from the start of the prompt.


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class _Choice:
    """What has been sent of one sample."""

    def __init__(
        self, tokenizer: Tokenizer, request: Request, echoes: bool, of_prompt: Sequence[Logprob] | None
    ) -> None:
        self._tokenizer, self._request, self._of_prompt = tokenizer, request, of_prompt
        self._characters, self._tokens, self._echoes = collections.Counter[str](), 0, echoes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._previous = request.prompt_ids[-1:] if request.prompt and of_prompt is None else []
        self._offset = len(request.prompt) - request.is_healed if of_prompt is None else 0

    def new_text(self, text: str, part: str = "text") -> str:
        new, self._characters[part] = text[self._characters[part] :], len(text)
        return new

    def new_tokens(self, piece: Piece) -> list[Token]:
        """Those of text that is held back wait with it, since a stop string may yet take them.

        An echo lists every position that was drawn, the end token too, since harnesses count back from the last.
        """
        request, tokens = self._request, list[Token]()
        if self._of_prompt is not None:
            tokens += map(self._token, request.prompt_ids, [None, *self._of_prompt])
            self._offset, self._of_prompt = len(request.prompt) - request.is_healed, None
        end = len(request.prompt) + len(piece.text)
        count = len(request.drawn) if self._echoes and piece.finish_reason else piece.tokens
        for index, logprob in list(zip(request.drawn, request.logprobs, strict=False))[self._tokens : count]:
            if self._offset >= end and not piece.finish_reason:
                break
            tokens.append(self._token(index, logprob))
            self._tokens += 1
        return tokens

    def _token(self, index: int, logprob: Logprob | None) -> Token:
        value, likeliest = logprob or (None, {})
        spelling, *others = (self._tokenizer.token_bytes(each, self._previous) for each in (index, *likeliest))
        token = Token(spelling, value, list(zip(others, likeliest.values(), strict=True)), self._offset)
        self._previous, self._offset = [index], self._offset + len(self._decoder.decode(spelling))
        return token


class Answer(abc.ABC):
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # Whole, and in chunks.

    def __init__(
        self,
        model: str,
        tokenizer: Tokenizer,
        requests: Sequence[Request],
        n: int,
        echo: Mapping[Request, Sequence[Logprob]] | None = None,
    ) -> None:
        """With `echo`, each prompt comes first. It holds the log-probabilities of those that need them."""
        self.requests, self._n, self._echoes = requests, n, echo is not None
        self._choices = {
            request: _Choice(tokenizer, request, self._echoes, (echo or {}).get(request)) for request in requests
        }
        self._head = {"id": f"{self.id_prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    @abc.abstractmethod
    def _content(self, piece: Piece, is_chunk: bool) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, tokens: Sequence[Token]) -> Json: ...

    def _choice(self, piece: Piece, is_chunk: bool) -> Json:
        request, sent = piece.request, self._choices[piece.request]
        return {
            "index": self.requests.index(request),
            "logprobs": None if request.top_logprobs is None else self._logprobs(sent.new_tokens(piece)),
            "finish_reason": piece.finish_reason,
        } | self._content(piece, is_chunk)

    def _usage(self) -> Json:
        prompt = sum(len(request.prompt_ids) for request in self.requests) // self._n
        written = sum(len(request.token_ids) for request in self.requests)
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}

    def whole(self) -> Json:
        choices = [self._choice(Piece.of(request), is_chunk=False) for request in self.requests]
        return {**self._head, "object": self.objects[0], "choices": choices, "usage": self._usage()}

    def _chunk(self, *choices: Json) -> Json:
        return {**self._head, "object": self.objects[1], "choices": choices}

    def first_chunks(self) -> Iterator[Json]:
        return iter(())

    def chunks(self, piece: Piece) -> Iterator[Json]:
        yield self._chunk(self._choice(piece, is_chunk=True))

    def usage_chunk(self) -> Json:
        return self._chunk() | {"usage": self._usage()}


class TextAnswer(Answer):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def _content(self, piece: Piece, is_chunk: bool) -> Json:
        return {"text": self._choices[piece.request].new_text(piece.request.prompt * self._echoes + piece.text)}

    def _logprobs(self, tokens: Sequence[Token]) -> Json:
        def likeliest(token: Token) -> Json | None:
            pairs = [*token.likeliest, (token.spelling, token.logprob)]
            return None if token.logprob is None else {_name(spelling): value for spelling, value in pairs}

        return {
            "tokens": [_name(token.spelling) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(likeliest, tokens)),
            "text_offset": [token.offset for token in tokens],
        }


def _tool_call(call: Call) -> Json:
    """Mistral's templates refuse an id that is not nine letters or digits."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}


class ChatAnswer(Answer):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    continues = False  # Whether it goes on from the final message.

    def _reply(self, piece: Piece) -> replies.Reply:
        request, constraint = piece.request, piece.request.constraint
        if self.continues:
            return replies.Reply("", piece.text, [])
        prompt = "" if request.settings.json_schema or request.settings.regex else request.prompt  # No room to think.
        return replies.parted(prompt, piece.text, piece.finish_reason, constraint.tools if constraint else None)

    def _content(self, piece: Piece, is_chunk: bool) -> Json:
        reply, sent = self._reply(piece), self._choices[piece.request]
        message: Json = {"content": sent.new_text(reply.content)}
        if thought := sent.new_text(reply.thought, "thought"):
            message["reasoning_content"] = thought
        if reply.calls:
            calls = [_tool_call(call) | ({"index": at} if is_chunk else {}) for at, call in enumerate(reply.calls)]
            message |= {"content": message["content"] or None, "tool_calls": calls}
        content = {"delta": message} if is_chunk else {"message": {"role": "assistant", **message, "refusal": None}}
        return content | {"finish_reason": "tool_calls" if reply.calls else piece.finish_reason}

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
