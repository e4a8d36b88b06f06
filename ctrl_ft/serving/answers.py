"""Completions and chat completions, whole and in chunks, as OpenAI's API describes them."""

import abc
import codecs
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ctrl_ft.inference.requests import Logprob, Request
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
        self._characters, self._tokens, self._echoes = 0, 0, echoes
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._previous = request.prompt_ids[-1:] if request.prompt and of_prompt is None else []
        self._offset = len(request.prompt) - request.is_healed if of_prompt is None else 0

    def new_text(self, text: str) -> str:
        new, self._characters = text[self._characters :], len(text)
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
    def _shown(self, request: Request, text: str) -> str: ...

    @abc.abstractmethod
    def _content(self, text: str, is_chunk: bool) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, tokens: Sequence[Token]) -> Json: ...

    def _choice(self, piece: Piece, is_chunk: bool) -> Json:
        request, sent = piece.request, self._choices[piece.request]
        return {
            "index": self.requests.index(request),
            **self._content(sent.new_text(self._shown(request, piece.text)), is_chunk),
            "logprobs": None if request.top_logprobs is None else self._logprobs(sent.new_tokens(piece)),
            "finish_reason": piece.finish_reason,
        }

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

    def _shown(self, request: Request, text: str) -> str:
        return request.prompt + text if self._echoes else text

    def _content(self, text: str, is_chunk: bool) -> Json:
        return {"text": text}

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


class ChatAnswer(Answer):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    continues = False  # Whether it goes on from the final message.

    def _shown(self, request: Request, text: str) -> str:
        return text if self.continues else text.lstrip(" ")  # The space after "Assistant:" is the template's.

    def _content(self, text: str, is_chunk: bool) -> Json:
        if is_chunk:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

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
        yield self._chunk(self._choice(piece, is_chunk=True) | {"finish_reason": None})
        if piece.finish_reason:
            yield self._bare_chunk(piece.request, {}, piece.finish_reason)
