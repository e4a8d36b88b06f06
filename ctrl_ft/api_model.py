"""The model that `api.load` returns, and the samples that it generates."""

import functools
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ctrl_ft.control.codes import Blend
from ctrl_ft.inference.loading import Use, is_for_litert, load_engine, load_exact
from ctrl_ft.inference.requests import Given, Request, make_requests
from ctrl_ft.labelling import attribution, opening
from ctrl_ft.labelling.attribution import Attribution
from ctrl_ft.labelling.labeller import Labeller
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error, InputError
from ctrl_ft.rewriting import rewriter
from ctrl_ft.runtime import placement
from ctrl_ft.settings import config
from ctrl_ft.settings.keywords import errors_for_python, takes
from ctrl_ft.tokenizers import conversation
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    import keras

    from ctrl_ft.inference.engine import Engine

Messages = Sequence[Mapping[str, Any]]

_STREAM_STEPS = 4  # Tokens between two pieces of a stream.


@dataclass(frozen=True)
class Sample:
    """One generated text, with its code and prompt. `text` and `token_ids` hold the continuation alone."""

    control_code: Blend
    prompt: str
    text: str
    token_ids: list[int]
    finish_reason: str | None
    likeliest: list[list[str]]  # With `topn`, the likeliest tokens at each step.
    is_valid: bool = True  # Whether the finished text meets its constraints.
    fault: str | None = None  # If it does not, why.


class Model:
    """A model to generate, rewrite and attribute with, as `load` returns it.

    The weights are read when they are first needed.
    """

    def __init__(self, source: Pretrained, hardware: config.Hardware) -> None:
        self._source = source
        self._hardware = hardware

    @functools.cached_property
    def _engine(self) -> "Engine":
        return load_engine(self._source, self._hardware, Use.GENERATING)

    @functools.cached_property
    def _exact_engine(self) -> "Engine | None":
        """The float32 engine for log-probabilities, or None if no separate one is needed."""
        generator = vars(self).get("_engine")  # Only if it is loaded already.
        return load_exact(self._source, self._hardware, generator)

    @functools.cached_property
    def _keras_engine(self) -> "Engine":
        """An engine that holds a Keras model. It is the one that generates, unless that runs in LiteRT."""
        if is_for_litert(self._source, self._hardware, placement.place(self._hardware), Use.GENERATING):
            return self._exact_engine or load_engine(self._source, self._hardware, Use.BRIEF)
        return self._engine

    @property
    def keras(self) -> "keras.Model":
        """The Keras model, frozen. It maps `[batch, length]` ids, such as `encode` gives, to logits."""
        return self._keras_engine.keras

    @property
    def codes(self) -> list[str]:
        """The names of the model's control codes."""
        return list(self._source.codes.prefixes)

    @property
    def columns(self) -> dict[str, list[str]]:
        """The codes that `+` can join, by the column that they came from. Empty if each text had one code."""
        return {name: list(column.codes) for name, column in self._source.codes.columns.items()}

    def check_code(self, control_code: Blend) -> None:
        """Raise `InputError`, with the nearest names, unless the model has this code or every code of this blend."""
        self._source.codes.weights(control_code)

    def encode(self, text: str) -> list[int]:
        """Return the token ids of a text, without any code."""
        return list(map(int, self._source.tokenizer.encode(_text(text, "text"))))

    def code_ids(self, control_code: str | None = None) -> list[int]:
        """Return the token ids that go before a text's own under this code. Without one, those of "no code"."""
        return self._source.codes.window(control_code)

    def _requests(
        self, asked: Sequence[tuple[Given, Blend]], settings: config.Sampling, topn: int = 0
    ) -> list[Request]:
        """Build a request for each (prompt, code) pair, and warn if a prompt is too long for the model."""
        source = self._source
        requests = make_requests(source, asked, settings, topn or None)
        for request, (given, _) in zip(requests, asked, strict=True):
            if isinstance(given, conversation.Conversation):
                request.prompt = given.messages[-1]["content"]
        room = source.architecture.context - source.codes.longest
        longest = max((len(request.prompt_ids) for request in requests), default=0)
        if longest > room:
            console.warn(f"A prompt of {longest:,} tokens is cut: the model holds {room:,}, and sees only its end.")
        return requests

    def _sample(self, request: Request) -> Sample:
        steps = [logprob.likeliest for logprob in request.logprobs[: len(request.token_ids)]]
        likeliest = [[self._source.tokenizer.decode([index]) for index in ids] for ids in steps]
        return Sample(
            control_code=request.control_code,
            prompt=request.prompt,
            text=request.text,
            token_ids=request.token_ids,
            finish_reason=request.finish_reason,
            likeliest=likeliest,
            is_valid=request.is_valid,
            fault=request.fault,
        )

    @takes(config.Sampling)
    def generate(
        self,
        prompts: str | Sequence[str] | Sequence[Messages] = "",
        control_code: Blend | Sequence[Blend] = None,
        *,
        samples: int = 1,
        topn: int = 0,
        chat: bool = False,
        system: str | None = None,
        **sampling: Any,
    ) -> list[Sample]:
        """Continue each prompt `samples` times, under one code or blend, or under a list with one for each prompt.

        With `chat`, each prompt is a user's message or a list of messages, and the sample is the assistant's answer.
        """
        settings = config.Sampling.of(**sampling)
        config.Generate.check(samples=samples, topn=topn, chat=chat, system=system)
        given: Sequence[Given] = _conversations(prompts, system or "") if chat else _texts(prompts, "prompts")
        codes = _one_for_each(control_code, len(given))
        asked = [pair for pair in zip(given, codes, strict=True) for _ in range(samples)]
        requests = self._requests(asked, settings, topn)
        engine = (self._exact_engine or self._engine) if topn else self._engine
        engine.finish(requests)
        return list(map(self._sample, requests))

    @takes(config.Sampling)
    def stream(self, prompt: str = "", control_code: Blend = None, **sampling: Any) -> Iterator[str]:
        """Yield the text of one sample in pieces, as it is generated. At the end, raise if it is not valid."""
        with errors_for_python():  # A generator runs after `takes` has returned it.
            asked = [(_text(prompt, "prompt"), control_code)]
            (request,) = self._requests(asked, config.Sampling.of(**sampling))
        sent = 0
        for _ in self._engine.generate([request], decode_steps=_STREAM_STEPS):
            piece = request.text[sent:]
            if piece:
                sent += len(piece)
                yield piece
        if not request.is_valid:
            raise Error(f"The sample is not valid: {request.fault}.")

    def _score(self, asked: Any) -> Any:
        """Return the exact log-probability of each text under its condition."""
        return (self._exact_engine or self._keras_engine).score(asked)

    @functools.cached_property
    def _labeller(self) -> Labeller:
        return opening.labeller_of(self._source, self._hardware, self._score)

    @functools.cached_property
    def _rewriter(self) -> rewriter.Rewriter:
        return rewriter.Rewriter(self._source, self._labeller, self._engine.finish)

    @takes(config.Rewording)
    def rewrite(self, texts: str | Iterable[str], control_code: str | Sequence[str], **sampling: Any) -> list[Sample]:
        """Rewrite each text so that it has a control code: one for all, or a list with one for each.

        A rewrite that misses its code or loses content is not valid.
        """
        settings = config.Rewording.of(**sampling)
        given = _texts(texts, "texts")
        codes = _one_for_each(control_code, len(given))
        asked = [(text, rewriter.condition_for(self._source, code)) for text, code in zip(given, codes, strict=True)]
        rewrites = console.in_batches("Rewriting", lambda some: self._rewriter(some, settings), asked)
        return [
            Sample(
                control_code=code,
                prompt=source,
                text=rewrite.text,
                token_ids=self.encode(rewrite.text),
                finish_reason="content_filter" if rewrite.fault else "stop",
                likeliest=[],
                is_valid=not rewrite.fault,
                fault=rewrite.fault,
            )
            for code, source, rewrite in zip(codes, given, rewrites, strict=True)
        ]

    def attribute(self, text: str | Iterable[str], prior: Blend = None) -> list[Attribution] | list[list[Attribution]]:
        """Rank the codes by how likely a text is to have each, likeliest first within each column.

        For several texts, return such a list for each.
        """
        texts = _texts(text, "text")
        odds = attribution.prior_odds(self._source.codes, prior)
        attribution.require_text(self._source, texts)
        rank = functools.partial(attribution.rank, self._source, self._labeller, self._score, odds)
        ranked = console.in_batches("Attributing", rank, texts)
        return ranked[0] if isinstance(text, str) else ranked


def _one_for_each(control_code: Any, count: int) -> Sequence[Any]:
    """Return a code for each of `count` prompts, from one code or from a list of that length."""
    codes = control_code if isinstance(control_code, list | tuple) else [control_code] * count
    if len(codes) != count:
        raise InputError(f"There are {count} prompts and {len(codes)} codes. Pass one code, or one for each.")
    return codes


def _text(given: object, name: str) -> str:
    """Return `given` as a plain string, or raise `InputError`, naming the argument, if it is no text."""
    if not isinstance(given, str):
        raise InputError(f"{name} takes text, not {reprlib.repr(given)}.")
    return str(given)


def _texts(given: object, name: str) -> list[str]:
    """Return one text, or an iterable of them, as a list of plain strings."""
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
        return [_text(each, name) for each in given]
    return [_text(given, name)]


def _messages(prompt: Any) -> Any:
    """Return a list of messages as it is, and a text as one message from the user."""
    if conversation.is_conversation(prompt):
        return prompt
    return [{"role": "user", "content": _text(prompt, "prompts")}]


def _conversations(given: Any, system: str) -> list[conversation.Conversation]:
    """Read one chat prompt, or an iterable of them, as conversations. Each is a user's text or a list of messages."""
    is_one = not isinstance(given, Iterable) or isinstance(given, str) or conversation.is_conversation(given)
    prompts = [given] if is_one else given
    try:
        return [conversation.read(_messages(prompt), system=system) for prompt in prompts]
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"A conversation {error}.") from None
